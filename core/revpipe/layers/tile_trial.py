"""Tries whether a module treats positions independently, and whether tiles would save memory.

The trial runs on a short random input, and leaves no trace. It must not pass by the accident of today's
values. So weights that are all zero, as a new adapter's are, get random ones. And it also runs on positions
that are all alike, which fills any capacity that a mixture has for an expert.

A module is left whole if it has hooks on its parts, changes its state, reports an extra loss, or draws random
numbers other than by `nn.Dropout`. It is worth tiling if it saves at least as much again as its input.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from revpipe import _torch, tree
from revpipe.errors import is_out_of_memory
from revpipe.fingerprints import distance, is_dense
from revpipe.layers import extras
from revpipe.layers.contents import Contents
from revpipe.layers.random_state import GLOBAL_GENERATORS, RandomState, generators
from revpipe.layers.saved_tensors import is_weight
from revpipe.layers.snapshot import Snapshots

Forward = Callable[..., Any]
_MOST_VALUES, _FEWEST_POSITIONS = 2**17, 16


class TileTrial:
    """`forward` calls the module, whose real input is `like`."""

    def __init__(self, module: nn.Module, forward: Forward, like: Tensor) -> None:
        self._module, self._forward = module, forward
        shape = [min(len(like), 2), *like.shape[1:]]
        others = like[:2, ..., :1, :].numel() if like.dim() > 2 else like.shape[-1]
        shape[-2] = min(like.shape[-2], max(_MOST_VALUES // others, _FEWEST_POSITIONS))
        self._generator = torch.Generator().manual_seed(0)
        with _torch.dispatch_modes_off():
            self._x = self._random(shape, like)

    def _random(self, shape: Any, like: Tensor) -> Tensor:
        return torch.randn(shape, generator=self._generator, device="cpu").to(like.device, like.dtype)

    def is_independent(self) -> bool:
        """Say whether it gives each position the same in a tile as in the whole, and does nothing else."""
        try:
            with self._without_trace() as is_unchanged, torch.no_grad(), self._widened() as x:
                return all(map(self._agrees, (x, x[..., :1, :].expand_as(x)))) and is_unchanged()
        except Exception as error:  # it takes no other shape, say
            if is_out_of_memory(error):
                raise
            return False

    @contextmanager
    def _widened(self) -> Iterator[Tensor]:
        """Switch autocast off, whose rounding would hide a small difference, and yield the input for that."""
        x, kind = self._x, self._x.device.type
        if torch.is_autocast_enabled(kind):
            x = x.to(
                next((own.dtype for own in self._module.parameters() if own.is_floating_point()), x.dtype)
            )
        with torch.autocast(kind, enabled=False):
            yield x

    def _agrees(self, x: Tensor) -> bool:
        given = x.clone(memory_format=torch.contiguous_format)
        whole = self._forward(given)
        if not (isinstance(whole, Tensor) and whole.is_floating_point() and whole.shape[:-1] == x.shape[:-1]):
            return False
        length = x.shape[-2]
        parts = x.split([1, length // 2, length - length // 2 - 1], -2)
        tiled = torch.cat(
            [self._forward(part.clone(memory_format=torch.contiguous_format)) for part in parts], -2
        )
        tolerance = 2e-2 if min(x.itemsize, whole.itemsize) < 4 else 1e-5 if x.is_cpu else 2e-3
        is_telling = bool(whole.any()) and bool(whole.isfinite().all())
        return is_telling and given.equal(x) and bool(distance(whole, tiled) <= tolerance)

    def saves_much(self) -> bool:
        """Say whether autograd saves at least as much again as the input, which a tiled module keeps."""
        saved: dict[int | None, Tensor] = {}

        def note(tensor: Tensor) -> None:
            if not is_weight(tensor):
                saved[tree.storage_id(tensor)] = tensor

        with self._without_trace(), torch.enable_grad(), saved_tensors_hooks(note, lambda _: self._x):
            self._forward(x := self._x.detach().requires_grad_().clone())
        saved.pop(tree.storage_id(x), None)
        positions = x.shape[:-1].numel()
        return sum(own.nbytes for own in saved.values() if own.numel() % positions == 0) >= x.nbytes

    @contextmanager
    def _without_trace(self) -> Iterator[Callable[[], bool]]:
        """Yield a function that says whether the runs have changed, drawn and reported nothing."""
        module, device, site = self._module, self._x.device, extras.current.site
        with ExitStack() as undo:
            undo.enter_context(_torch.dispatch_modes_off())
            undo.enter_context(warnings.catch_warnings(action="ignore"))
            undo.callback((snapshot := Snapshots(module).take(device)).restore)
            undo.callback(setattr, extras.current, "site", site)
            extras.current.site = reports = extras.Site(extras.Collector(), 1.0, None, counts=True)
            for inner in module.modules():
                inner.training &= type(inner) is not nn.Dropout  # which draws for each element by itself
                table = _torch.parameters_of(inner)
                for name, parameter in table.items():
                    if parameter is not None and is_dense(parameter) and not parameter.any():
                        values = (
                            self._random(parameter.shape, parameter) * parameter.shape[-1:].numel() ** -0.5
                        )
                        table[name] = nn.Parameter(values, parameter.requires_grad)
            contents = Contents(module)
            drawn_from = [*generators(device), *GLOBAL_GENERATORS, *contents.generators]
            random, versions = RandomState(drawn_from), contents.versions()

            def is_unchanged() -> bool:
                is_same = contents.unchanged() and contents.versions() == versions and not contents.computed
                is_quiet = not (random.moved(drawn_from) or reports.collector.values)
                return is_same and is_quiet and all(now.equal(copy) for now, copy in snapshot.copies)

            yield is_unchanged
