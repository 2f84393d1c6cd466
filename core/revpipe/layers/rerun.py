"""The one place that runs a layer's module, runs it again, and checks that it did the same.

A rerun must find what the first run found: the random state, autocast and the module's own state. Its result
is then compared with the first run's:

    a branch that is inverted     by the stream, which has to come out as it went in
    a rerun that stops early      by the one saved tensor that depends on all the others
    any other                     by its outputs

First runs have gradients enabled even where the graph is dropped at once. Some modules, and
torch.compile, take other kernels under `no_grad`, and a rerun must give the same bits.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import zip_longest
from typing import Any, TypeVar

import torch

from revpipe import tree
from revpipe.errors import StreamError
from revpipe.fingerprints import is_dense, projection
from revpipe.layers import extras
from revpipe.layers.activation import Activation
from revpipe.layers.contents import Held
from revpipe.layers.context import StepContext
from revpipe.layers.evidence import Evidence, excess
from revpipe.layers.graph import Graph, next_node_number
from revpipe.layers.layer import Layer
from revpipe.layers.random_state import RandomState
from revpipe.layers.saved_tensors import SavedTensors
from revpipe.layers.side import Unchanged
from revpipe.layers.state import State, place
from revpipe.spans import span
from revpipe.streams.checks import Fault, Record, RerunRecord, other_result

T = TypeVar("T")
_RESULT, _WEIGHTS = -1, -2  # in a record's key, where the streams' records have their chunk


class Run:
    """A layer's work on one microbatch, or on one chunk of it. The first run is recorded in `graph`.

    `inverts` says that the rerun's output will be taken off a stream, which checks it. `fraction` is the
    chunk's part of the microbatch.
    """

    __slots__ = (
        "_chunk",
        "_expected",
        "_fraction",
        "_graph",
        "_ran",
        "_random",
        "_state",
        "_versions",
        "ctx",
        "inverts",
        "layer",
    )

    def __init__(
        self,
        layer: Layer,
        ctx: StepContext,
        chunk: int = 0,
        graph: Graph | None = None,
        inverts: bool = False,
        fraction: float = 1.0,
    ) -> None:
        self.layer, self.ctx, self._chunk, self._graph, self.inverts = layer, ctx, chunk, graph, inverts
        self._fraction, self._ran = fraction, False

    def once(self, x: Activation, repeated: bool = False) -> tuple[Graph, Activation]:
        """A run with no precautions. The caller has applied the context's autocast."""
        ctx, layer = self.ctx, self.layer
        graph, self._graph = self._graph or Graph(layer.name), None
        if ctx.key is None:  # it may be within a pipeline's layer, and then reports with that
            with extras.part(self._fraction):
                return graph, self._compute(x, graph, repeated)
        for generator in ctx.generators:
            generator.manual_seed(ctx.seed(layer.index, self._chunk))
        outer, extras.current.site = extras.current.site, ctx.site(graph, self._fraction, rerun=self._ran)
        self._ran = True
        try:
            return graph, self._compute(x, graph, repeated)
        finally:
            extras.current.site = outer

    def _compute(self, x: Activation, graph: Graph, repeated: bool) -> Activation:
        ctx, layer = self.ctx, self.layer
        side = layer.side_inputs(ctx, self._chunk)
        if not (side or ctx.audit):
            return layer.compute(x, graph, ctx, side)
        given, first_node = Unchanged(side), next_node_number()
        output = layer.compute(x, graph, ctx, side)
        given.check(layer.name, lambda name: not repeated and self._is_shared_in_place(name))
        if ctx.audit:
            ctx.audit.note(layer.name, graph, first_node)
        return output

    def _is_shared_in_place(self, name: str) -> bool:
        """Whether all layers that take this side input get the very same memory."""
        tensors = tree.flatten(self.ctx.side[name])[0]
        return name in self.ctx.local_side and all(tensor.device == self.ctx.device for tensor in tensors)

    def first(self, x: Activation, saved: SavedTensors | None = None) -> tuple[Graph, Activation]:
        """A run that `again` can repeat, or with `saved`, one whose graph `refill` has to fill."""
        ctx, habits, contents = self.ctx, self.layer.habits, self.layer.contents(self.ctx)
        standalone, versions = ctx.standalone, contents.versions()
        self._state = State(contents, habits, examine=contents.modes not in habits.examined)
        if standalone:
            self._random = RandomState(ctx.generators)
        if saved is None:
            graph, output = self.once(x, repeated=True)
        else:
            # A sequence on its own never stops a rerun early, so it needs no witness.
            with saved.dropped(habits.witness, search=not (habits.witness or standalone)):
                graph, output = self.once(x, repeated=True)
            habits.witness = saved.settle(habits.witness)
        self._state.after_run()
        self._versions = contents.versions()
        if self._versions != versions:
            habits.written.update(map(place, self._written_since(versions)))
        if contents.computed and not standalone:
            contents.forget_replaced_results()
        if not self.inverts:
            self._expected = self._evidence(output, saved)
        return graph, output

    def again(self, x: Activation) -> tuple[Graph, Activation]:
        """Repeat the first run in a new graph, and leave the module and the random state as they are."""
        graph, output = self._replay(self.once, x, True)
        if not self.inverts:
            self.compare(self._expected, self._evidence(output, None))
        return graph, output

    def refill(self, x: Activation, saved: SavedTensors, to_the_end: bool) -> Activation | None:
        """Repeat the first run for the tensors that its graph lacks. With `to_the_end`, return its output."""
        if not (to_the_end or saved):
            return None
        rerun = self._replay(saved.refill, partial(self.once, x, True), to_the_end)
        output = rerun[1] if rerun else None
        if not self.inverts:
            self.compare(self._expected, self._evidence(output, saved))
        return output

    def _replay(self, rerun: Callable[..., T], *arguments: Any) -> T:
        """A stage's backward already has gradients on and autocast off, so most reruns need nothing set."""
        ctx, state, written = self.ctx, self._state, self.layer.habits.written
        if state.is_inert() and not (state.examined or written or ctx.standalone):
            with span("rebuild"):
                if not ctx.autocast.enabled:
                    return rerun(*arguments)
                with ctx.autocast.applied():
                    return rerun(*arguments)
        if ctx.standalone:
            self._refuse_changed_weights()
        # A trained parameter cannot be replaced by a copy, so a rerun has to leave it as it is.
        watched = [held for held in state.contents.trained if state.examined or place(held) in written]
        before = _projections(watched)
        with (
            span("rebuild"),
            torch.enable_grad(),
            ctx.autocast.applied(),
            state.replayed(),
            ExitStack() as undo,
        ):
            if ctx.standalone:
                undo.callback(self._random.now().restore)
                self._random.restore()
            result = rerun(*arguments)
        self.compare(before, _projections(watched), _WEIGHTS)
        return result

    def _written_since(self, versions: list[int]) -> list[Held]:
        contents = self._state.contents
        changes = zip(contents.trained, versions, contents.versions(), strict=True)
        return [held for held, before, now in changes if before != now]

    def _refuse_changed_weights(self) -> None:
        for held in self._written_since(self._versions):
            if place(held) not in self.layer.habits.written:  # by the module itself
                raise StreamError(
                    f"a parameter {held.key!r} of {self.layer.name} was modified by an inplace operation "
                    "between forward and backward; call backward before the optimizer's step"
                )

    def _evidence(self, output: Activation | None, saved: SavedTensors | None) -> list[Evidence]:
        if saved is not None and saved.witnessed is not None:
            return [saved.witnessed]
        assert output is not None
        # Other outputs, such as masks, matter only through a later layer, which is compared too.
        pairs = zip(output.tensors, output.needs_grad, strict=True)
        tensors = [tensor for tensor, needed in pairs if needed] or output.tensors
        return list(map(self.ctx.evidence_of, tensors))

    def compare(self, expected: list[Evidence], found: list[Evidence], what: int = _RESULT) -> None:
        """Note a difference in a record, which is read when the step ends."""
        ctx, key = self.ctx, (2 * self.layer.index, what)
        for first, second in zip_longest(expected, found, fillvalue=0):
            if (difference := excess(first, second, ctx.autocast.enabled)) is not None:
                if key not in ctx.records:
                    ctx.records[key] = RerunRecord(self._fault(what), ctx.device)
                ctx.records[key].values.clamp_(min=difference.to(ctx.device))

    def _fault(self, what: int) -> Fault:
        name, position = self.layer.name, 2 * self.layer.index
        if what == _RESULT:
            return other_result(name, position)
        message = (
            f"{name} changes a trained parameter in forward, and its rerun changed it again; make that "
            "change after the optimizer's step, or use activations='store'"
        )
        return Fault("rerun", position + 1, message)

    def take_records(self) -> list[Record]:
        """Those of the comparisons so far, for a caller that reads them at once."""
        keys = ((2 * self.layer.index, what) for what in (_RESULT, _WEIGHTS))
        return [self.ctx.records.pop(key) for key in keys if key in self.ctx.records]


def _projections(tensors: list[Held]) -> list[Evidence]:
    return [projection(held.tensor) for held in tensors if is_dense(held.tensor)]
