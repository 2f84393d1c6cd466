"""A reversible sequence inside ordinary autograd.

All three modes build the same graph, so they agree bit for bit, and hooks, `autograd.grad` and
DistributedDataParallel work as on any module. `checkpoint` and `reverse` leave that graph hollow. As
backward reaches a branch, the tape reruns it: from a kept input, or from the streams, which that same
rerun rewinds.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from revpipe.errors import StreamError
from revpipe.reversible.branch import Branch
from revpipe.reversible.hollow import Hollow
from revpipe.reversible.ledger import Account, audit, warn_of_drift
from revpipe.reversible.replay import Autocast, Buffers, RandomState, Snapshot, random_state_kept
from revpipe.reversible.side import taken
from revpipe.reversible.stream import Stream, working_dtype


class _Sum(torch.autograd.Function):
    """Has the value that the stream computed, and the gradient of a plain sum of `terms`."""

    @staticmethod
    def forward(ctx: Any, value: list[Tensor], *terms: Tensor) -> Tensor:
        ctx.dtypes = [term.dtype for term in terms]
        return value.pop()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.contiguous()
        return None, *(grad.to(dtype) for dtype in ctx.dtypes)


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


@dataclass
class _Run:
    """One run of a branch on one chunk."""

    half: int
    piece: int
    side: Mapping[str, Any]
    needs_grad: bool
    random: RandomState
    buffers: Snapshot
    hollow: Hollow
    mark: Account


class Tape:
    """One forward call of a sequence, and what its backward needs."""

    def __init__(
        self,
        branches: Sequence[Branch],
        stream: Stream,
        mode: str,
        report_drift: Callable[[float], None],
    ) -> None:
        self._branches, self._stream, self._mode = branches, stream, mode
        self._report_drift = report_drift
        self._runs: list[_Run] = []
        self._states: list[Tensor] = []  # stream 1 and stream 2, as far as they are rewound
        self._books: list[Account] = []
        self._position = 0  # the runs from here on are rewound
        self._lowest: int | None = None  # the first run that backward reaches

    def forward(self, value: Tensor, side: Mapping[str, Any], dim: int) -> Tensor:
        stream = self._stream
        self._device, self._dtype = value.device, working_dtype(value)
        self._autocast = Autocast.current(value.device)
        ranges = [Account("the input of the reversible sequence", -1, stream)]
        ranges[0].adding(value)
        states = [stream.encode(value)] * 2
        floats = [_Sum.apply([stream.decode(state, self._dtype)], value) for state in states]

        for half, branch in enumerate(self._branches):
            target, source = half % 2, 1 - half % 2
            own = taken(branch.module, side)
            pieces = zip(branch.pieces(floats[source]), branch.pieces(states[target]), strict=True)
            updates = [
                self._run(half, i, *piece, branch.side_piece(own, i)) for i, piece in enumerate(pieces)
            ]
            update = branch.joined(updates)
            ranges.append(Account(branch.name, half, stream))
            ranges[-1].adding(update, states[target])
            states[target] = stream.advanced(states[target], update)
            floats[target] = _Sum.apply([stream.decode(states[target], self._dtype)], floats[target], update)
            del updates, update, pieces

        if fault := audit(ranges, balanced=False).fault:
            raise StreamError(fault.message)
        output = torch.cat(floats, dim)
        if self._lowest is None:
            return output
        return _Before.apply(output, self._begin, *(states if self._mode == "reverse" else ()))

    def _run(self, half: int, piece: int, value: Tensor, state: Tensor, side: Mapping[str, Any]) -> Tensor:
        branch = self._branches[half]
        copy = value.clone(memory_format=torch.contiguous_format)  # the branch may work in place
        if self._mode == "store" or not torch.is_grad_enabled():
            with self._autocast.applied():
                return branch(copy, side)

        index = len(self._runs)
        mark = Account(branch.name, index, self._stream)
        run = _Run(
            half, piece, side, value.requires_grad, RandomState(self._device), {}, Hollow(branch.name), mark
        )
        self._runs.append(run)
        with self._autocast.applied(), Buffers(branch.module).watched(run.buffers), run.hollow.recording():
            update = branch(copy, side)
        if self._mode == "reverse":
            mark.original(state)
        elif self._stream.exact:
            mark.original(self._stream.encode(update))
        if not update.requires_grad:
            return update
        if self._lowest is None:
            self._lowest = index
        kept = () if self._mode == "reverse" else (value.detach(),)
        return _Before.apply(update, lambda *inputs: self._reach(index, *inputs), *kept)

    def _begin(self, *states: Tensor) -> None:
        self._states = [state.clone() for state in states]
        self._position, self._books = len(self._runs), []

    def _reach(self, index: int, *kept: Tensor) -> None:
        """Backward is about to enter run `index`."""
        while self._position > index:
            if self._position < len(self._runs):
                self._runs[self._position].hollow.empty()  # matters under retain_graph
            self._position -= 1
            if self._mode == "reverse" or self._position == index:
                self._rerun(self._runs[self._position], *kept)
        # Reading the books stalls a GPU, so there it waits for the last branch.
        if index == self._lowest or (self._device.type == "cpu" and self._stream.exact):
            fault, drift, _ = audit(self._books, balanced=True)
            self._books = []
            if fault:
                raise StreamError(fault.message)
            if index == self._lowest:
                self._states = []
                self._report_drift(drift)
                warn_of_drift(drift)

    def _rerun(self, run: _Run, kept: Tensor | None = None) -> None:
        branch, stream, target = self._branches[run.half], self._stream, run.half % 2
        value = kept
        if value is None:
            value = stream.decode(branch.pieces(self._states[1 - target])[run.piece], self._dtype)
        leaf = value.detach().requires_grad_(run.needs_grad)

        def rerun() -> Tensor:
            return branch(leaf.clone(memory_format=torch.contiguous_format), run.side)

        with (
            random_state_kept(self._device),
            self._autocast.applied(),
            Buffers(branch.module).rewound(run.buffers),
        ):
            run.random.restore()
            update = run.hollow.fill(rerun, to_the_end=True)
        assert update is not None
        books = Account(branch.name, run.mark.position, stream, dict(run.mark.entries))
        self._books.append(books)
        if kept is None:
            state = branch.pieces(self._states[target])[run.piece]
            stream.rewind(state, update)
            books.rebuilt(state)
        elif stream.exact:
            books.rebuilt(stream.encode(update))
