"""A reversible sequence on its own, inside ordinary autograd.

It takes the same half steps as a pipeline, but their graphs stay joined to the caller's, so that hooks,
`autograd.grad` and DistributedDataParallel work as on any module. The streams themselves are outside the
graph. In it each is stood for by *handles*: tensors of its shape that take no memory and only carry
gradients. As backward reaches a branch, its policy restores what the branch's graph needs.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from revpipe.choices import choose
from revpipe.errors import StreamError
from revpipe.layers import extras
from revpipe.layers.activation import Activation
from revpipe.layers.contents import Contents
from revpipe.layers.context import StepContext
from revpipe.layers.coupling import Coupling, FirstCoupling, HalfStep
from revpipe.layers.graph import Graph
from revpipe.layers.random_state import RandomState, random_state_kept
from revpipe.layers.rerun import LayerRun
from revpipe.policies.checkpoint import Checkpoint
from revpipe.policies.kernel_choice import KernelChoice
from revpipe.policies.registry import KEEPING, reverses
from revpipe.streams import checks, grid
from revpipe.streams.formats import ExactStream, StreamFormat, add_gradients

T = TypeVar("T")


class _Sum(torch.autograd.Function):
    """Two handles on the sum of `terms`: one for the branch that reads it, and one for its other use."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *terms: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.dtypes, like = [term.dtype for term in terms], terms[0]
        return tuple(like.new_empty_strided(like.shape, [0] * like.dim(), dtype=dtype) for _ in range(2))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        given = [grad.contiguous() for grad in grads if grad is not None]
        if not given:
            return (None,) * (1 + len(ctx.dtypes))
        total, cast = (
            add_gradients(given[0], given[1], ctx.dtypes[-1]) if len(given) == 2 else (given[0], None)
        )
        return None, *(cast if cast is not None and cast.dtype == d else total.to(d) for d in ctx.dtypes)


class _Valued(torch.autograd.Function):
    """It gives a handle its value."""

    @staticmethod
    def forward(ctx: Any, handle: Tensor, value: list[Tensor]) -> Tensor:
        return value.pop()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None


class _Before(torch.autograd.Function):
    """The identity, whose backward first calls `action` with the tensors `kept`."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, action: Callable[..., None], *kept: Tensor) -> Tensor:
        ctx.action = action
        ctx.save_for_backward(*kept)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise StreamError("create_graph=True needs activations='store'")
        kept = ctx.saved_tensors
        ctx.action(*kept)
        return grad, None, *(None for _ in kept)


class _Joined(Graph):
    """A run's graph as part of the caller's: its input comes from a handle, and its output is handed on."""

    def __init__(self, handle: Tensor) -> None:
        self.losses = []
        self.tensors = [handle]  # taken out when used, lest the graph keep itself alive

    def input(self, value: Tensor, needs_grad: bool) -> Tensor:
        return _Valued.apply(self.tensors.pop(), [value])

    def finish(self, outputs: Sequence[Tensor]) -> None:
        self.tensors += outputs


class _RunInCallersGraph(LayerRun):
    """It draws from the generators as they are, like any module, and is rerun after the caller's work."""

    stops_early = False

    def once(self, x: Activation, repeated: bool = False) -> tuple[Graph, Activation]:
        graph, self._graph = self._graph or Graph(self.layer.name), None
        with extras.part(self._fraction):  # it may be within a pipeline's layer, and then reports with that
            return graph, self._compute(x, graph, repeated)

    def first(self, *arguments: Any, **options: Any) -> tuple[Graph, Activation]:
        self._random = RandomState(self.ctx.generators)
        result = super().first(*arguments, **options)
        self._versions = self._state.contents.versions()
        return result

    def _forget_results(self, contents: Contents) -> None:
        """Keep them, since the caller's graph may use them."""

    def _repeat(self, rerun: Callable[..., T], *arguments: Any) -> T:
        for held in self._state.contents.written_since(self._versions):
            if held.place not in self.layer.observations.written:  # by the module itself
                raise StreamError(
                    f"a parameter {held.key!r} of {self.layer.name} was modified by an inplace operation "
                    "between forward and backward; call backward before the optimizer's step"
                )
        with random_state_kept(self.ctx.device):
            self._random.restore()
            return self._repeat_with_state(rerun, *arguments)


class _EmptiedGraph(Checkpoint):
    """A reversed branch has to keep its part of the caller's graph, but keeps none of its tensors."""

    compares = False


class StandalonePass:
    """One call of a sequence, and what its backward needs."""

    def __init__(self, policy: str, ctx: StepContext, report_drift: Callable[[float], None]) -> None:
        self._ctx, self._report_drift = ctx, report_drift
        self._inverted = reverses(policy)
        self._policy = _EmptiedGraph if self._inverted else KEEPING[choose("activations", policy, KEEPING)]
        self._runs: list[tuple[HalfStep, int]] = []  # each chunk of each half step, in order
        self._kernels: dict[HalfStep, KernelChoice] = {}
        self._first_trained: int | None = None  # the run at which backward ends
        self._remaining = 0  # the runs that backward has yet to pass
        self._streams: list[Tensor] = []  # as far as they are inverted
        self._unread: list[checks.Record] = []

    def begin(self, first: Coupling, value: Tensor) -> None:
        assert isinstance(first, FirstCoupling)
        self._stream, self._x = first.stream, first.streams_of(value.detach(), value.requires_grad, self._ctx)
        assert self._x.working_dtype is not None
        self._dtype = self._x.working_dtype
        (_, handle_a), (read_b, handle_b) = (_Sum.apply(self._dtype, value) for _ in range(2))
        self._handles = handle_a, read_b, handle_b

    def advance(self, layer: Coupling, ctx: StepContext) -> None:
        """Take a half step. `ctx` may have other side inputs than this pass's."""
        x, (handle_a, read_b, handle_b) = self._x, self._handles
        x.needs_grad = [handle_a.requires_grad, read_b.requires_grad]
        step = HalfStep(layer, ctx, x, self._inverted)
        with KernelChoice().applied():
            chunks = enumerate(zip(layer.fractions(read_b), layer.split(read_b), strict=True))
            updates = [self._run_branch(step, x, ctx, chunk, *rest) for chunk, rest in chunks]
        if self._policy.reruns:
            # Read after the run, since torch reorders its attentions when a process first uses one on a GPU.
            self._kernels[step] = KernelChoice()
        self._x = step.add(x, in_place=False)
        self._handles = handle_b, *_Sum.apply(self._dtype, handle_a, layer.join(updates))

    @property
    def latest(self) -> Activation:
        """The streams after the half steps so far."""
        return self._x

    def check(self) -> tuple[StreamFormat, bool]:
        """After the last half step, return the stream for the next pass, and whether this one is good."""
        stream, (fault, _, extents) = self._stream, checks.read(self._ctx.records.values(), rebuilt=False)[0]
        follows = isinstance(stream, ExactStream) and stream.follows
        if fault and not (follows and fault.kind == "overflow"):
            raise StreamError(fault.message)
        if not isinstance(stream, ExactStream):
            return stream, True
        bits = stream.fraction_bits
        if not follows:
            grid.warn_if_coarse(bits, extents)
            return stream, True
        return ExactStream(grid.next_bits(bits, extents), follows), not grid.is_poor(bits, extents)

    def end(self, dim: int) -> Tensor:
        """Return the two streams, joined along `dim`."""
        x, (handle_a, _, handle_b) = self._x, self._handles
        del self._x, self._handles  # the graph holds this object
        pairs = zip((handle_a, handle_b), x.tensors, strict=True)
        decoded = [_Valued.apply(h, [self._stream.decode(state, self._dtype)]) for h, state in pairs]
        output = torch.cat(decoded, dim)
        if self._first_trained is None:
            return output
        return _Before.apply(output, self._begin, *(x.tensors if self._inverted else ()))

    def _run_branch(
        self, step: HalfStep, x: Activation, ctx: StepContext, chunk: int, fraction: float, handle: Tensor
    ) -> Tensor:
        """Return that chunk's update, such that its run is restored just before backward enters it."""
        layer, graph = step.layer, _Joined(handle)
        policy = self._policy(_RunInCallersGraph(layer, ctx, chunk, fraction, graph))
        step.run_branch(x, policy)
        update = graph.tensors.pop()
        if not policy.reruns:
            return update
        self._runs.append((step, chunk))
        if not update.requires_grad:
            return update
        if self._first_trained is None:
            self._first_trained = len(self._runs) - 1
        if not self._inverted:
            policy.keep([layer.stream.decode(layer.split(x.tensors[1])[chunk], self._dtype)])
        # Autograd holds what is kept, so that it is freed after use and an outer checkpoint can drop it.
        kept, policy.kept = policy.kept, []
        return _Before.apply(update, partial(self._reach, len(self._runs) - 1), *kept)

    def _begin(self, *streams: Tensor) -> None:
        self._streams = [state.clone() for state in streams]
        self._remaining, self._unread = len(self._runs), []

    def _reach(self, index: int, *kept: Tensor) -> None:
        """Backward is about to enter run `index`. The streams must also pass the runs that it skips."""
        while self._remaining > index:
            if self._remaining < len(self._runs):
                step, chunk = self._runs[self._remaining]
                step.policies[chunk].release()
            self._remaining -= 1
            step, chunk = self._runs[self._remaining]
            if self._inverted or self._remaining == index:
                self._unread.append(step.layer.record(self._ctx, chunk))
                self._unread[-1].forget_rebuilt()
                with self._kernels[step].applied():
                    if self._inverted:
                        step.restore(chunk, self._streams)
                    else:
                        step.policies[chunk].kept = list(kept)
                        step.restore_from(chunk, *step.policies[chunk].fetch())
                self._unread += step.policies[chunk].run.take_records()
            if chunk == 0:
                self._streams.reverse()

        # Reading the records stalls a GPU, so there it waits for the last branch.
        done, exact = index == self._first_trained, self._runs[index][0].layer.stream.exact
        if done or ((exact or not self._inverted) and self._ctx.device.type == "cpu"):
            findings, self._unread = checks.read(self._unread, rebuilt=True)[0], []
            if findings.fault:
                raise StreamError(findings.fault.message)
            if done:
                self._streams = []
                self._report_drift(findings.drift)
                checks.warn_of_drift(findings.drift)
