"""A list of residual blocks on two streams, within a model whose forward is unchanged.

Forward still calls each block on what the last one returned. But each call now takes a half step, and returns
a placeholder. The last returns the mean of the streams. A Pipeline takes these calls over, so the code here
serves the model on its own.
"""

from collections.abc import Callable, Sequence
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from revpipe import _torch
from revpipe.errors import ConfigError, StreamError
from revpipe.layers import extras
from revpipe.layers.context import Autocast, StepContext
from revpipe.layers.coupling import check_stream_input
from revpipe.layers.snapshot import Snapshot, Snapshots
from revpipe.nests import Nest
from revpipe.own_forward.blocks import FirstResidual, FurtherArguments, Mean, Residual, mean_of
from revpipe.own_forward.placeholder import BETWEEN_REVERSIBLE_BLOCKS, Placeholder
from revpipe.policies.standalone import StandalonePass
from revpipe.streams.formats import StreamFormat
from revpipe.streams.grid import MOST_TRIES, NO_GRID


@dataclass
class _Running:
    streams: StandalonePass
    ctx: StepContext
    hidden: Tensor  # with which the streams began
    snapshot: Snapshot
    retract: Callable[[], None]
    calls: list[FurtherArguments] = field(default_factory=list)  # so far
    returned: Tensor | None = None  # by the latest block
    version: int = 0  # of that
    means: WeakValueDictionary[int, Tensor] = field(default_factory=WeakValueDictionary)  # by number of calls


class ReversedList:
    """It takes over the calls of `blocks`, which are given with their paths."""

    def __init__(
        self, blocks: Sequence[tuple[str, nn.Module]], stream: StreamFormat, activations: str
    ) -> None:
        self.blocks, self.stream, self.activations = list(blocks), stream, activations
        self.drift = 0.0
        self._layers: list[Residual] = []
        self._running: _Running | None = None
        self._snapshots: Snapshots | None = None
        for _, block in blocks:
            vars(block)[_torch.INNER_CALL] = partial(call_reversed, self, block)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_layers": [], "_running": None, "_snapshots": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _snapshots=None)

    @staticmethod
    def of(block: nn.Module) -> "ReversedList | None":
        call = vars(block).get(_torch.INNER_CALL)
        return call.args[0] if isinstance(call, partial) and call.func is call_reversed else None

    def layers(self, paths: Sequence[str], first_index: int = 0) -> list[Residual]:
        kinds = [FirstResidual, *[Residual] * (len(paths) - 1)]
        return [
            kind(first_index + n, path, block, self.stream, 1, 0, decodes_ahead=n < len(paths) - 1)
            for n, (kind, path, (_, block)) in enumerate(zip(kinds, paths, self.blocks, strict=True))
        ]

    @torch.compiler.disable
    def call(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        running, self._running = self._running, None
        nest = Nest()
        variables = {key: value for key, value in copy_context().items() if isinstance(value, dict | list)}
        skeleton = nest.flatten_call(args, kwargs, variables)
        hidden = nest.tensors[0] if nest.tensors else None
        if block is self.blocks[0][1] and not (running and hidden is running.returned):
            running = self._begin(check_stream_input(hidden, self.blocks[0][0]))
        elif not running or block is not self.blocks[len(running.calls)][1] or hidden is not running.returned:
            raise ConfigError(
                "the model's forward has to call its reversible blocks in turn, each on what the last "
                "returned, and outside torch's checkpoint"
            )
        elif hidden is not None and _torch.version(hidden) != running.version:
            raise ConfigError(BETWEEN_REVERSIBLE_BLOCKS)
        further = FurtherArguments(skeleton, nest.tensors[1:])
        with running.ctx.autocast.applied():
            self._advance(running, further)
            made: list[Tensor] = [
                Placeholder.like(*spec, running.ctx.device, BETWEEN_REVERSIBLE_BLOCKS, [False])
                for spec in further.specs
            ]
            if len(running.calls) == len(self.blocks):
                made[0] = Mean()(self._end(running))
            else:
                if further.outcome[1]:  # forward collects the hidden states, or fills a cache
                    made[0] = running.means[len(running.calls)] = self._mean(running)
                running.returned, running.version = made[0], _torch.version(made[0])
                self._running = running
        nest.tensors += [made[0], *(further.made or made[1:])]
        return nest.receive(further.outcome)

    def _begin(self, hidden: Tensor) -> _Running:
        self._layers = self._layers or self.layers([path for path, _ in self.blocks])
        self._snapshots = self._snapshots or Snapshots(nn.ModuleList(block for _, block in self.blocks))
        policy = self.activations if torch.is_grad_enabled() else "store"
        ctx = StepContext(hidden.device, Autocast.for_layers(hidden.device), {}, None)
        streams = StandalonePass(policy, ctx, partial(setattr, self, "drift"))
        running = _Running(streams, ctx, hidden, self._snapshots.take(hidden.device), extras.retraction())
        streams.begin(self._layers[0], hidden)
        return running

    def _advance(self, running: _Running, further: FurtherArguments) -> None:
        further.made = None if torch.is_grad_enabled() else []  # it may then fill a cache, say
        layer = self._layers[len(running.calls)]
        running.streams.advance(layer, replace(running.ctx, side={"arguments": further}))
        running.calls.append(further)

    def _mean(self, running: _Running) -> Tensor:
        return mean_of(running.streams.latest, self._layers[0].stream)

    def _end(self, running: _Running) -> Tensor:
        """Return the streams. If their grid was poor, all calls are first repeated on a better one."""
        for _ in range(MOST_TRIES):
            stream, is_good = running.streams.check()
            if stream != self._layers[0].stream:  # earlier passes keep their layers for backward
                self._layers = [replace(layer, stream=stream) for layer in self._layers]
            if is_good:
                assert self._snapshots
                self._snapshots.learn(running.snapshot)
                return running.streams.end(-1)
            if any(further.made for further in running.calls):
                raise StreamError(
                    "the exact stream's grid did not suit its values, and the blocks have already filled a "
                    "cache or the like; the grid has been moved, so call the model again"
                )
            running.snapshot.restore()
            running.retract()
            calls = running.calls
            running = replace(self._begin(running.hidden), means=running.means)
            for number, further in enumerate(calls, start=1):
                self._advance(running, further)
                if (collected := running.means.get(number)) is not None:
                    collected.copy_(self._mean(running))
        raise StreamError(NO_GRID)


def call_reversed(owner: ReversedList, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return owner.call(block, args, kwargs)


def is_made_reversible(model: nn.Module) -> bool:
    return any(map(ReversedList.of, model.modules()))
