"""The forward and backward of one layer, under each way of keeping activations.

An op's `forward` advances a Flow and returns its backward: a closure over whatever must be kept. A
reversed branch keeps no tensor at all. The op after it hands the streams back with their gradient.

First runs have gradients enabled even where the graph is dropped at once. Some modules, and
torch.compile, take other kernels under `no_grad`, and a rerun must give the same bits.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from revpipe import tree
from revpipe.errors import ConfigError
from revpipe.pipeline.flow import Backflow, Flow
from revpipe.pipeline.graph import Grads, Graph, Postponed, Scope
from revpipe.pipeline.layers import Layer
from revpipe.reversible.branch import check_stream_input
from revpipe.reversible.hollow import Hollow
from revpipe.reversible.ledger import Account
from revpipe.reversible.replay import Autocast, Buffers, Snapshot, reseed
from revpipe.reversible.side import side_names
from revpipe.reversible.stream import working_dtype

Backward = Callable[[Backflow, Postponed | None], None]
Criterion = Callable[[Callable[[Any], Any], Any], Tensor]  # (the last layer, its input) to the loss


@dataclass(frozen=True)
class Context:
    """One microbatch's circumstances."""

    device: torch.device
    key: tuple[int, ...]  # (seed, step, replica, microbatch)
    autocast: Autocast
    side: Mapping[str, Any]
    accounts: dict[str, Account]  # shared by the whole step
    tracked: set[int]  # likewise: the ordinary layers whose output has needed a gradient
    training: bool = True
    verify: bool = False  # rerun checkpointed branches to their end, and compare
    criterion: Criterion | None = None


class _Op:
    def __init__(self, layer: Layer, mode: str, hands_back: bool, scope: Scope = nullcontext) -> None:
        self.layer, self.mode, self.hands_back, self._scope = layer, mode, hands_back, scope
        self._side_names = side_names(layer.module)
        self._buffers = Buffers(layer.module, stall_once=True)
        # An inner sequence is rebuilt as one backward goes through it, and keeps nothing for a second.
        self._splits = all(sequence.activations == "store" for sequence in layer.inner_sequences())

    def _side(self, ctx: Context) -> dict[str, Any]:
        own = {name: value for name, value in ctx.side.items() if name in self._side_names}
        return tree.map_tensors(own, lambda tensor: tensor.to(ctx.device, non_blocking=True))

    def _backward(self, graph: Graph, grads: Grads, postponed: Postponed | None) -> Grads:
        return graph.backward(grads, self._scope, postponed if self._splits else None)

    @contextmanager
    def _running(self, ctx: Context, piece: int = 0) -> Iterator[None]:
        reseed(ctx.device, *ctx.key, self.layer.index, piece)
        with torch.set_grad_enabled(ctx.training), ctx.autocast.applied():
            yield


class BranchOp(_Op):
    """A half step: the streams (a, b) become (b, a + branch(b))."""

    def __init__(self, layer: Layer, mode: str, hands_back: bool, scope: Scope = nullcontext) -> None:
        super().__init__(layer, mode, hands_back, scope)
        assert layer.branch and layer.stream
        self._branch, self._stream = layer.branch, layer.stream

    def _account(self, ctx: Context, entrance: bool = False) -> Account:
        name = f"the input of {self.layer.name}" if entrance else self.layer.name
        if name not in ctx.accounts:
            ctx.accounts[name] = Account(name, 2 * self.layer.index - entrance, self._stream)
        return ctx.accounts[name]

    def _open(self, flow: Flow, ctx: Context) -> torch.dtype:
        value = check_stream_input(flow.value(), f"the sequence that starts with {self.layer.name}")
        self._account(ctx, entrance=True).adding(value)
        with ctx.autocast.applied():
            dtype = working_dtype(value)
        flow.become(Flow([self._stream.encode(value)] * 2, flow.needs_grad * 2, None, dtype))
        return value.dtype

    def _run(
        self, b: Tensor, piece: int, dtype: torch.dtype, tracked: bool, ctx: Context
    ) -> tuple[Graph, Tensor]:
        graph, branch = Graph(), self._branch
        with self._running(ctx, piece):
            value = graph.source(self._stream.decode(branch.pieces(b)[piece], dtype), tracked)
            update = branch(value, branch.side_piece(self._side(ctx), piece))
            graph.finish([update])
        return graph, update

    def forward(self, flow: Flow, ctx: Context) -> Backward:
        opened_from = self._open(flow, ctx) if self.layer.opens else None
        (a, b), tracked, dtype = flow.tensors, flow.needs_grad[0], flow.working_dtype
        assert dtype is not None
        mode = self.mode if ctx.training else "store"
        stream, account = self._stream, self._account(ctx)
        verify = mode == "checkpoint" and ctx.verify and stream.exact

        runs: list[tuple[Graph | None, Hollow | None, Snapshot]] = []
        updates, trains = [], tracked
        for piece in range(len(self._branch.pieces(b))):
            snapshot: Snapshot = {}
            hollow = Hollow(self.layer.name) if mode == "checkpoint" else None
            with (
                nullcontext() if mode == "store" else self._buffers.watched(snapshot),
                hollow.recording() if hollow else nullcontext(),
            ):
                graph, update = self._run(b, piece, dtype, tracked, ctx)
            trains |= update.requires_grad
            updates.append(update.detach())
            runs.append((None if mode == "reverse" else graph, hollow, snapshot))
            del graph, update
        update = self._branch.joined(updates)
        account.adding(update, a)
        flow.tensors, flow.needs_grad = [b, stream.advanced(a, update)], [trains] * 2
        if not trains:
            return _frozen(1 if opened_from else 2)

        if mode == "reverse":
            account.original(a)
        elif verify:
            account.original(stream.encode(update))
        kept_streams = [a, b] if self.hands_back and tracked and mode != "reverse" else []
        kept_input, shape = b if mode == "checkpoint" else None, b.shape

        def rebuilt(piece: int, back: Backflow) -> Graph:
            graph, hollow, snapshot = runs.pop(0)
            if graph and not hollow:
                return graph
            with record_function("revpipe.rebuild"), self._buffers.rewound(snapshot):
                if graph and hollow and kept_input is not None:
                    redone = hollow.fill(
                        lambda: self._run(kept_input, piece, dtype, tracked, ctx), to_the_end=verify
                    )
                    if verify and redone:
                        account.rebuilt(stream.encode(redone[1]))
                    return graph
                graph, update = self._run(back.streams[0], piece, dtype, tracked, ctx)
                stream.rewind(self._branch.pieces(back.streams[1])[piece], update)
                return graph

        def backward(back: Backflow, postponed: Postponed | None) -> None:
            grad_b, grad_a = (
                torch.zeros(shape, dtype=dtype, device=ctx.device) if grad is None else grad
                for grad in back.grads
            )
            through = []
            for piece, grad in enumerate(self._branch.pieces(grad_a)):
                (caught,) = self._backward(rebuilt(piece, back), [grad], postponed)
                through.append(torch.zeros_like(grad) if caught is None else caught)
            if mode == "reverse":
                account.rebuilt(back.streams[1])
            back.streams = back.streams[::-1] if mode == "reverse" and self.hands_back else kept_streams
            grad_b = (grad_b + self._branch.joined(through)).contiguous()
            back.grads = (
                [grad_a.to(opened_from) + grad_b.to(opened_from)] if opened_from else [grad_a, grad_b]
            )

        return backward


class LayerOp(_Op):
    """An ordinary layer, stored or checkpointed. The model's last also computes the loss."""

    def __init__(
        self, layer: Layer, mode: str, hands_back: bool, scope: Scope = nullcontext, last: bool = False
    ) -> None:
        super().__init__(layer, mode, hands_back, scope)
        self._last = last

    def _run(self, flow: Flow, ctx: Context, keep_input: bool) -> tuple[Graph, Flow]:
        graph, layer = Graph(), self.layer
        with self._running(ctx):
            if layer.stream and layer.join_dim is not None and flow.working_dtype:
                streams = (layer.stream.decode(state, flow.working_dtype) for state in flow.tensors)
                value = torch.cat([graph.source(s, flow.needs_grad[0]) for s in streams], layer.join_dim)
            else:
                # A layer may work in place, so an input that is needed again is copied.
                inputs = [tensor.clone() if keep_input else tensor for tensor in flow.tensors]
                value = tree.unflatten(list(map(graph.source, inputs, flow.needs_grad)), flow.skeleton)
            side = self._side(ctx)
            if self._last and ctx.criterion:
                output = ctx.criterion(lambda x: layer.call(layer.module, x, side), value)
            else:
                output = layer.call(layer.module, value, side)
            tensors, skeleton = tree.flatten(output)
            graph.finish(tensors)
        if any(tensor.requires_grad for tensor in tensors):
            ctx.tracked.add(layer.index)
        if not self._last and (foreign := tree.foreign_type(skeleton)):
            raise ConfigError(
                f"layer {layer.name} gave a {foreign.__name__}; layers may pass on tensors, numbers and "
                "strings, in tuples, lists and dicts"
            )
        return graph, Flow.of(output)

    def glance(self, flow: Flow, ctx: Context) -> Snapshot:
        """A first run that keeps only what `replay` needs besides the input."""
        snapshot: Snapshot = {}
        with self._buffers.watched(snapshot):
            flow.become(self._run(flow, ctx, keep_input=True)[1])
        return snapshot

    def replay(self, flow: Flow, ctx: Context, snapshot: Snapshot) -> Backward:
        with self._buffers.rewound(snapshot):
            return self.forward(flow, ctx)

    def forward(self, flow: Flow, ctx: Context) -> Backward:
        snapshot: Snapshot = {}
        hollow = Hollow(self.layer.name) if self.mode == "checkpoint" and ctx.training else None
        kept_input = flow.copy() if hollow else None
        kept_streams = flow.tensors[:] if self.hands_back and any(flow.needs_grad) else []
        with (
            self._buffers.watched(snapshot) if hollow else nullcontext(),
            hollow.recording() if hollow else nullcontext(),
        ):
            # The first layer's input is a view of the caller's batch, which all microbatches share.
            graph, output = self._run(flow, ctx, keep_input=bool(hollow) or self.layer.index == 0)
        flow.become(output)

        def backward(back: Backflow, postponed: Postponed | None) -> None:
            if hollow and kept_input:
                with record_function("revpipe.rebuild"), self._buffers.rewound(snapshot):
                    hollow.fill(lambda: self._run(kept_input, ctx, keep_input=True), to_the_end=False)
            grads = self._backward(graph, back.grads, postponed)
            back.grads = [None if grad is None else grad.contiguous() for grad in grads]
            back.streams = kept_streams

        return backward


class ReplayOp:
    """Ordinary layers beside a reversed sequence: they keep one input between them, and run again."""

    def __init__(self, ops: list[LayerOp]) -> None:
        self.ops = ops

    def forward(self, flow: Flow, ctx: Context) -> Backward:
        if not ctx.training:
            return chain([op.forward(flow, ctx) for op in self.ops])
        kept = flow.copy()
        snapshots = [op.glance(flow, ctx) for op in self.ops]

        def backward(back: Backflow, postponed: Postponed | None) -> None:
            with record_function("revpipe.rebuild"):
                steps = chain([op.replay(kept, ctx, s) for op, s in zip(self.ops, snapshots, strict=True)])
            kept.tensors = []
            steps(back, postponed)

        return backward


def _frozen(inputs: int) -> Backward:
    """The backward of a branch that has nothing to train, in it or before it."""

    def backward(back: Backflow, postponed: Postponed | None) -> None:
        back.grads, back.streams = [None] * inputs, []

    return backward


def chain(steps: list[Backward]) -> Backward:
    """The backward of ops in a row. Each is dropped, with all that it kept, as soon as it has run."""

    def backward(back: Backflow, postponed: Postponed | None) -> None:
        while steps:
            steps.pop()(back, postponed)

    return backward
