"""Runs a layer's module, runs it again, and checks that it did the same.

A rerun must find what the first run found: the random state, autocast and the module's own state. Its result
is then compared with the first run's:

    a branch that is inverted     by the stream, which has to come out as it went in
    a rerun that stops early      by the one saved tensor that depends on all the others
    any other                     by its outputs

A layer that differs is refused, and not stored instead. The fault shows only when the first run's activations
are gone, and storing it from then on would break a memory budget.

First runs have gradients enabled even where the graph is dropped at once. Some modules, and
torch.compile, take other kernels under `no_grad`, and a rerun must give the same bits.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from itertools import zip_longest
from typing import Any, ClassVar, Protocol, Self, TypeVar

import torch
from torch import Tensor, nn

from revpipe import tree
from revpipe._torch import next_node_number
from revpipe.errors import note_layer
from revpipe.fingerprints import is_dense, projection
from revpipe.layers import extras
from revpipe.layers.activation import Activation
from revpipe.layers.comparison import Fingerprint, excess
from revpipe.layers.contents import Contents, Held
from revpipe.layers.context import StepContext
from revpipe.layers.graph import Graph
from revpipe.layers.observations import Observations
from revpipe.layers.saved_tensors import SavedTensors
from revpipe.layers.side import Caller, Unchanged, call
from revpipe.layers.state import State
from revpipe.spans import span
from revpipe.streams.checks import Fault, Record, RerunRecord, other_result
from revpipe.streams.grid import position_of

T = TypeVar("T")
_RESULT, _WEIGHTS = -1, -2  # in a record's key, where the streams' records have their chunk


class Runnable(Protocol):
    """What a run needs of its layer."""

    index: int
    name: str
    observations: Observations
    tiled: tuple[str, ...]
    module: nn.Module

    @property
    def call(self) -> Caller: ...
    def compute(self, x: Activation, graph: Graph, ctx: StepContext, side: dict[str, Any]) -> Activation: ...
    def contents(self, ctx: StepContext) -> Contents: ...
    def side_inputs(self, ctx: StepContext, chunk: int) -> dict[str, Any]: ...
    def tiling(self) -> AbstractContextManager[Any]: ...


def run_plainly(layer: Runnable, value: Tensor, seed: int, generators: list[torch.Generator]) -> object:
    """Call the module on one tensor, for a loop that knows it to need nothing but its own random numbers."""
    for generator in generators:
        generator.manual_seed(seed)
    try:
        return layer.module(value) if layer.call is call else layer.call(layer.module, value, {})
    except Exception as error:
        note_layer(error, layer.name)
        raise


class LayerRun:
    """A layer's work on one microbatch in a pipeline, or on the chunk that is that `fraction` of it.

    The first run is recorded in `graph`, if one is given.
    """

    stops_early: ClassVar[bool] = True  # a rerun for saved tensors may stop at the last of them

    def __init__(
        self,
        layer: Runnable,
        ctx: StepContext,
        chunk: int = 0,
        fraction: float = 1.0,
        graph: Graph | None = None,
    ) -> None:
        self.layer, self.ctx = layer, ctx
        self._chunk, self._fraction = chunk, fraction
        self._graph = graph
        self._has_run = False
        self.expected: list[Fingerprint] | None = None  # the first result, if reruns are compared with it

    @classmethod
    def after_stateless_run(cls, layer: Runnable, ctx: StepContext, contents: Contents) -> Self:
        """Return one that can repeat a run which found those contents, and nothing in them to copy."""
        run = cls(layer, ctx)
        run._has_run, run._state = True, State(contents, layer.observations, examine=False)
        return run

    def once(self, x: Activation, repeated: bool = False) -> tuple[Graph, Activation]:
        """Run the module with no precautions. The caller has applied the context's autocast."""
        ctx = self.ctx
        graph = self._graph or Graph(self.layer.name)
        for generator in ctx.generators:
            generator.manual_seed(ctx.seed(self.layer.index, self._chunk))
        outer = extras.current.site
        extras.current.site = ctx.site(graph, self._fraction, rerun=self._has_run)
        self._graph = None
        self._has_run = True
        try:
            return graph, self._compute(x, graph, repeated)
        finally:
            extras.current.site = outer

    def _call_layer(self, x: Activation, graph: Graph, side: dict[str, Any]) -> Activation:
        try:
            if not self.layer.tiled:
                return self.layer.compute(x, graph, self.ctx, side)
            with self.layer.tiling():
                return self.layer.compute(x, graph, self.ctx, side)
        except Exception as error:
            note_layer(error, self.layer.name)
            raise

    def _compute(self, x: Activation, graph: Graph, repeated: bool) -> Activation:
        ctx, layer = self.ctx, self.layer
        side = layer.side_inputs(ctx, self._chunk)
        if not (side or ctx.audit):
            return self._call_layer(x, graph, side)
        given, first_node = Unchanged(side), next_node_number()
        output = self._call_layer(x, graph, side)
        given.check(layer.name, lambda name: not repeated and self._is_shared_in_place(name))
        if ctx.audit:
            ctx.audit.note(layer.name, graph, first_node)
        return output

    def _is_shared_in_place(self, name: str) -> bool:
        """Say whether all layers that take this side input get the very same memory."""
        tensors = tree.tensors_in(self.ctx.side[name])
        return name in self.ctx.local_side and all(tensor.device == self.ctx.device for tensor in tensors)

    def first(
        self, x: Activation, saved: SavedTensors | None = None, compare: bool = True
    ) -> tuple[Graph, Activation]:
        """Make a run that `in_new_graph` can repeat, or with `saved`, one for `into_old_graph`.

        Reruns need not `compare` their result if it is taken off a stream, since that checks it.
        """
        observations, contents = self.layer.observations, self.layer.contents(self.ctx)
        versions = contents.versions()
        self._state = State(contents, observations, examine=contents.modes not in observations.examined)
        if saved is None:
            graph, output = self.once(x, repeated=True)
        else:
            with saved.dropped(observations.checked, search=self.stops_early and not observations.checked):
                graph, output = self.once(x, repeated=True)
            observations.checked = saved.next_checked(observations.checked)
        observations.note_changes(contents, versions)
        self._state.after_run()
        if contents.computed:
            self._forget_results(contents)
        if compare:
            self.expected = self._fingerprints(output, saved)
        return graph, output

    def _forget_results(self, contents: Contents) -> None:
        contents.forget_replaced_results()

    def in_new_graph(self, x: Activation) -> tuple[Graph, Activation]:
        """Repeat the first run in a new graph, and leave the module and the random state as they are."""
        graph, output = self._repeat(self.once, x, True)
        if self.expected is not None:
            self.compare(self.expected, self._fingerprints(output, None))
        return graph, output

    def into_old_graph(self, x: Activation, saved: SavedTensors, to_the_end: bool) -> Activation | None:
        """Repeat the first run for the tensors that its graph lacks. With `to_the_end`, return its output."""
        if not (to_the_end or saved):
            return None
        rerun = self._repeat(saved.refill, partial(self.once, x, True), to_the_end)
        output = rerun[1] if rerun else None
        if self.expected is not None:
            self.compare(self.expected, self._fingerprints(output, saved))
        return output

    def _repeat(self, rerun: Callable[..., T], *arguments: Any) -> T:
        """Call `rerun` in the circumstances of the first run.

        A stage's backward already has gradients on and autocast off, so most reruns need nothing set.
        """
        if not self._state.is_inert() or self._state.examined or self.layer.observations.written:
            return self._repeat_with_state(rerun, *arguments)
        with span("rebuild"), self.ctx.autocast_of_reruns:
            return rerun(*arguments)

    def _repeat_with_state(self, rerun: Callable[..., T], *arguments: Any) -> T:
        state, written = self._state, self.layer.observations.written
        # A trained parameter cannot be replaced by a copy, so a rerun has to leave it as it is.
        watched = [held for held in state.contents.trained if state.examined or held.place in written]
        before = _projections(watched)
        with span("rebuild"), torch.enable_grad(), self.ctx.autocast.applied(), state.restored():
            result = rerun(*arguments)
        self.compare(before, _projections(watched), _WEIGHTS)
        return result

    def _fingerprints(self, output: Activation | None, saved: SavedTensors | None) -> list[Fingerprint]:
        if saved is not None and saved.fingerprint is not None:
            return [saved.fingerprint]
        assert output is not None
        # Other outputs, such as masks, matter only through a later layer, which is compared too.
        pairs = zip(output.tensors, output.needs_grad, strict=True)
        tensors = [tensor for tensor, needed in pairs if needed] or output.tensors
        return list(map(self.ctx.fingerprint_of, tensors))

    def compare(self, expected: list[Fingerprint], found: list[Fingerprint], what: int = _RESULT) -> None:
        """Note a difference in a record, which is read when the step ends."""
        ctx, key = self.ctx, (position_of(self.layer.index), what)
        for first, second in zip_longest(expected, found, fillvalue=0):
            if (difference := excess(first, second, ctx.autocast.enabled)) is not None:
                if key not in ctx.records:
                    ctx.records[key] = RerunRecord(self._fault(what), ctx.device)
                ctx.records[key].values.clamp_(min=difference.to(ctx.device))

    def _fault(self, what: int) -> Fault:
        name, position = self.layer.name, position_of(self.layer.index)
        if what == _RESULT:
            return other_result(name, position)
        message = (
            f"{name} changes a trained parameter in forward, and its rerun changed it again; make that "
            "change after the optimizer's step, or use activations='store'"
        )
        return Fault("rerun", position + 1, message)  # so it is named in place of the result that it spoils

    def take_records(self) -> list[Record]:
        """Remove and return the records of the comparisons so far, for a caller that reads them at once."""
        keys = ((position_of(self.layer.index), what) for what in (_RESULT, _WEIGHTS))
        return [self.ctx.records.pop(key) for key in keys if key in self.ctx.records]


def _projections(tensors: list[Held]) -> list[Fingerprint]:
    return [projection(held.tensor) for held in tensors if is_dense(held.tensor)]
