"""A list of residual blocks on two streams, within a model whose forward is unchanged.

Forward still calls each block on what the last one returned. But each call now takes a half step, and returns
a placeholder. The last returns the mean of the streams. A Pipeline takes these calls over, so the code here
serves the model on its own.
"""

from collections.abc import Sequence
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from revpipe.errors import ConfigError
from revpipe.layers.blocks import FirstResidual, FurtherArguments, Mean, Residual
from revpipe.layers.context import Autocast, StepContext
from revpipe.layers.coupling import check_stream_input
from revpipe.layers.nests import Nest
from revpipe.layers.placeholder import BETWEEN_REVERSIBLE_BLOCKS, Placeholder
from revpipe.layers.policies import policy_named
from revpipe.layers.standalone import StandalonePass
from revpipe.streams.formats import Stream


@dataclass
class _Running:
    streams: StandalonePass
    ctx: StepContext
    position: int = 0
    returned: Tensor | None = None


class ReversedList:
    """Takes over the calls of `blocks`, which are given with their paths."""

    def __init__(self, blocks: Sequence[tuple[str, nn.Module]], stream: Stream, activations: str) -> None:
        self.blocks, self.stream, self.activations = list(blocks), stream, activations
        self.drift = 0.0
        self._layers: list[Residual] = []
        self._running: _Running | None = None
        for _, block in blocks:
            vars(block)["_call_impl"] = partial(_call, self, block)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_layers": [], "_running": None}

    @staticmethod
    def of(block: nn.Module) -> "ReversedList | None":
        call = vars(block).get("_call_impl")
        return call.args[0] if isinstance(call, partial) and call.func is _call else None

    def layers(self, paths: Sequence[str], first_index: int = 0) -> list[Residual]:
        kinds = [FirstResidual, *[Residual] * (len(paths) - 1)]
        return [
            kind(first_index + n, path, block, self.stream, 1, 0, decodes_ahead=n < len(paths) - 1)
            for n, (kind, path, (_, block)) in enumerate(zip(kinds, paths, self.blocks, strict=True))
        ]

    @torch.compiler.disable
    def call(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._layers = self._layers or self.layers([path for path, _ in self.blocks])
        running, self._running = self._running, None
        nest = Nest()
        variables = {key: value for key, value in copy_context().items() if isinstance(value, dict | list)}
        skeleton = nest.flatten_call(args, kwargs, variables)
        hidden = nest.tensors[0] if nest.tensors else None
        if block is self.blocks[0][1] and not (running and hidden is running.returned):
            running = self._begin(check_stream_input(hidden, self.blocks[0][0]))
        elif not running or block is not self.blocks[running.position][1] or hidden is not running.returned:
            raise ConfigError(
                "the model's forward has to call its reversible blocks in turn, each on what the last "
                "returned, and outside torch's checkpoint"
            )
        layer, further = self._layers[running.position], FurtherArguments(skeleton, nest.tensors[1:])
        further.made = None if torch.is_grad_enabled() else []  # it may then fill a cache, say
        with running.ctx.autocast.applied():
            running.streams.advance(layer, replace(running.ctx, side={"arguments": further}))
            made: list[Tensor] = [
                Placeholder.like(*spec, running.ctx.device, BETWEEN_REVERSIBLE_BLOCKS, [False])
                for spec in further.specs
            ]
            running.position += 1
            if running.position == len(self.blocks):
                made[0] = Mean()(running.streams.end(-1))
            else:
                running.returned, self._running = made[0], running
        nest.tensors += [made[0], *(further.made or made[1:])]
        return nest.receive(further.outcome)

    def _begin(self, hidden: Tensor) -> _Running:
        policy = policy_named(self.activations if torch.is_grad_enabled() else "store")
        ctx = StepContext(hidden.device, Autocast.for_layers(hidden.device), {}, None)
        streams = StandalonePass(policy, ctx, partial(setattr, self, "drift"))
        streams.begin(self._layers[0], hidden)
        return _Running(streams, ctx)


def _call(owner: ReversedList, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return owner.call(block, args, kwargs)
