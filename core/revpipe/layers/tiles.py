"""Runs a module within a layer, such as a block's MLP, on a few positions at a time.

A tiled module keeps only its input. Backward runs each tile again and frees it before the next, so the
module's wide activations never exist for all positions at once. Positions lie along the last dimension but
one. A tile is an eighth of them.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from revpipe import _torch
from revpipe.fingerprints import is_dense
from revpipe.layers.contents import Contents
from revpipe.layers.context import Autocast
from revpipe.layers.observations import Observations
from revpipe.layers.random_state import RandomState, generators, random_state_kept
from revpipe.layers.state import State
from revpipe.layers.tile_trial import Forward, TileTrial

TILES = 8


class Tiling:
    """It tiles the modules at `paths` within `module`, as far as a trial shows that to be right.

    With no `paths` it tiles the outermost modules that would save memory by it, and lists them in `found`.
    """

    def __init__(self, module: nn.Module, paths: tuple[str, ...] | None, verdicts: dict[Any, bool]) -> None:
        self._module, self._paths, self._verdicts = module, paths, verdicts
        self._is_within = False
        self.found: dict[str, None] = {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        paths = self._paths or [path for path, _ in self._module.named_modules()]
        with ExitStack() as undo:
            for path in paths:
                held = vars(inner := nn.Module.get_submodule(self._module, path))
                if "forward" not in held and not isinstance(inner, torch.jit.ScriptModule):
                    held["forward"] = partial(self._call, path, inner, inner.forward)
                    undo.callback(held.pop, "forward")
            yield

    def _call(self, path: str, module: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if len(args) == 1 and not kwargs else None
        is_long = isinstance(x, Tensor) and is_dense(x) and x.dim() > 1 and x.shape[-2] >= 2 * TILES
        if self._is_within or not (is_long and x is not None and x.is_floating_point()):
            return forward(*args, **kwargs)
        tile = partial(self._alone, forward)
        if not self._passes(module, tile, x):
            return forward(x)
        self.found[path] = None
        return _Tiled.apply(module, tile, x, *(own for own in module.parameters() if own.requires_grad))

    def _alone(self, forward: Forward, x: Tensor) -> Any:
        """Call it with none of its own modules tiled."""
        self._is_within = True
        try:
            return forward(x)
        finally:
            self._is_within = False

    def _passes(self, module: nn.Module, forward: Forward, x: Tensor) -> bool:
        inner = list(module.modules())
        if any(map(_torch.has_call_hooks, inner[1:])):  # they would see each tile, and see it twice
            return False
        modes, shape = tuple(own.training for own in inner), (*x.shape[1:-2], x.shape[-1])
        key = (module if self._paths else repr(module), modes, shape)
        if key not in self._verdicts:
            trial = TileTrial(module, forward, x)
            self._verdicts[key] = trial.is_independent() and bool(self._paths or trial.saves_much())
        return self._verdicts[key]


class _Tiled(torch.autograd.Function):
    """The parameters are its inputs so that the graph leads to them. Each tile adds to their `.grad`."""

    @staticmethod
    def forward(
        ctx: Any, module: nn.Module, tile: Callable[[Tensor], Tensor], x: Tensor, *_: Tensor
    ) -> Tensor:
        ctx.tile, ctx.autocast = tile, Autocast.for_layers(x.device)
        ctx.random = RandomState(generators(x.device))
        ctx.state = State(Contents(module), Observations(), examine=False)
        ctx.save_for_backward(x)
        output = None
        for number, part in enumerate(x.chunk(TILES, -2)):
            found = tile(part.clone(memory_format=torch.contiguous_format))
            if output is None:
                output = found.new_empty((*x.shape[:-1], found.shape[-1]))
            output.chunk(TILES, -2)[number].copy_(found)
        assert output is not None
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, is_needed = ctx.saved_tensors[0].detach(), ctx.needs_input_grad[2]
        through = torch.zeros_like(x) if is_needed else None
        # A layer may take a gradient of its own with `autograd.grad`, which must leave `.grad` alone.
        accumulates = all(_torch.is_accumulating(node) for node, _ in ctx.next_functions[1:])
        with random_state_kept(x.device), ctx.state.restored():
            ctx.random.restore()
            for number, (part, own) in enumerate(zip(x.chunk(TILES, -2), grad.chunk(TILES, -2), strict=True)):
                leaf = part.detach().requires_grad_(is_needed)
                with torch.enable_grad(), ctx.autocast.applied():
                    found = ctx.tile(leaf.clone(memory_format=torch.contiguous_format))
                found.backward(own, inputs=None if accumulates else [leaf])
                if through is not None and leaf.grad is not None:
                    through.chunk(TILES, -2)[number].copy_(leaf.grad)
        return None, None, through, *[None] * (len(ctx.needs_input_grad) - 3)
