"""The operations that have been put off. Each can run whole, as it was called, or on some of its rows.

A step never changes, and has its own copy of every small tensor that it was given. Those are its *sources*.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from revpipe import tree
from revpipe.layers.context import Autocast
from revpipe.logits.gradients import Gradients

_order = count()


class Call(NamedTuple):
    """An operation and its circumstances. Among its arguments, a Step stands for that step's result."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: Autocast
    with_grad: bool

    def operands(self) -> list["Step | Tensor"]:
        return [item for item in tree.items_in([self.args, self.kwargs]) if isinstance(item, Step | Tensor)]

    def with_operands(self, change: Callable[[Any], Any]) -> "Call":
        args, kwargs = tree.map_items([self.args, self.kwargs], Step | Tensor, change)
        return self._replace(args=args, kwargs=kwargs)

    @contextmanager
    def circumstances(self) -> Iterator[None]:
        with self.autocast.applied(), torch.set_grad_enabled(self.with_grad):
            yield

    def run(self) -> Any:
        with self.circumstances():
            return self.function(*self.args, **self.kwargs)


@dataclass(eq=False)
class Step:
    """One operation, and what its result will be like. `dim` is its class dimension."""

    call: Call
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    dim: int = 0
    is_view: bool = False  # it may share memory with its first operand
    order: int = field(default_factory=_order.__next__, init=False)

    @property
    def positions(self) -> tuple[int, ...]:
        """The shape without the class dimension."""
        return *self.shape[: self.dim], *self.shape[self.dim + 1 :]

    def inputs(self) -> list["Step"]:
        return [operand for operand in self.call.operands() if isinstance(operand, Step)]

    def sources(self) -> list[Tensor]:
        """Return all the tensors that it was computed from and that need a gradient."""
        operands = (operand for step in ancestors([self]) for operand in step.call.operands())
        return [operand for operand in operands if isinstance(operand, Tensor) and operand.requires_grad]

    def rows(self, chunks: "Chunks", rows: Tensor) -> Tensor:
        """Return the rows of those numbers, as a matrix."""
        raise NotImplementedError


class Product(Step):
    """A call of `F.linear`."""

    def rows(self, chunks: "Chunks", rows: Tensor) -> Tensor:
        hidden, weight, bias = self.call.args
        inputs = chunks.rows_of(hidden, rows)
        with self.call.circumstances():
            output = F.linear(inputs, chunks.cast(weight, self.dtype), chunks.all_of(bias))
        if chunks.gradients and self.requires_grad:
            chunks.gradients.watch_product(weight, inputs, output)
        return output


@dataclass(eq=False, kw_only=True)
class Move(Step):
    """It only selects and arranges. Its row i is those `classes` of the row `origins[i]` of its input."""

    origins: Tensor
    classes: slice

    def rows(self, chunks: "Chunks", rows: Tensor) -> Tensor:
        found = chunks.rows(self.call.args[0], self.origins[rows])
        if found.shape[1] != self.shape[self.dim]:
            found = found[:, self.classes]
        return found if self.requires_grad else found.detach()


@dataclass(eq=False, kw_only=True)
class RowWise(Step):
    """Each row of its result comes from the same row of its operands. `like` is its first lazy operand."""

    like: Step
    in_place: bool = False

    def rows(self, chunks: "Chunks", rows: Tensor) -> Tensor:
        call = call_on_rows(self.call, self.like, chunks, rows)
        if self.in_place:  # another step may need the values from before
            call = call._replace(args=(call.args[0].clone(), *call.args[1:]))
        return as_matrix(call.run(), self.like)


def call_on_rows(call: Call, like: Step, chunks: "Chunks", rows: Tensor) -> Call:
    """Return the call with those rows of its operands. They keep their numbers of dimensions."""

    def shaped(matrix: Tensor) -> Tensor:
        return matrix[(slice(None), *[None] * (len(like.shape) - 2))].movedim(-1, like.dim)

    def part(operand: Step | Tensor) -> Tensor | None:
        if isinstance(operand, Step):
            return shaped(chunks.rows(operand, rows))
        positions = operand.shape[:-1]  # the rules allow such an operand only if the classes come last
        if prod(positions) == 1:
            return chunks.all_of(operand)
        numbers = torch.arange(prod(positions), device=rows.device).view(positions).expand(like.positions)
        return shaped(chunks.rows_of(operand, numbers.take(rows)))

    return call.with_operands(part)


def as_matrix(result: Tensor, like: Step) -> Tensor:
    """Undo what `call_on_rows` did to the shape. The class dimension may have gone."""
    if result.dim() < len(like.shape):
        return result.reshape(-1, 1)
    return result.movedim(like.dim, -1).flatten(0, -2)


class Chunks:
    """It computes rows of the step `last`. With `gradients`, backward from those rows adds to them."""

    def __init__(self, last: Step, gradients: Gradients | None = None) -> None:
        self.gradients = gradients
        uses = Counter(used for step in ancestors([last]) for used in step.inputs())
        self._repeated = {step for step, number in uses.items() if number > 1}
        self._known: dict[tuple[Step, Tensor], Tensor] = {}  # by the step and the rows' numbers
        self._casts: dict[Tensor, Tensor] = {}

    def forget(self) -> None:
        self._known.clear()

    def rows(self, step: Step, rows: Tensor) -> Tensor:
        if step not in self._repeated:
            return step.rows(self, rows)
        if (step, rows) not in self._known:
            self._known[step, rows] = step.rows(self, rows)
        return self._known[step, rows]

    def rows_of(self, source: Tensor, rows: Tensor) -> Tensor:
        part = source.detach().flatten(0, -2)[rows]
        return self.gradients.watch(source, part, rows) if self.gradients else part

    def all_of(self, source: Tensor | None) -> Tensor | None:
        if source is None:
            return None
        return self.gradients.watch(source, source.detach()) if self.gradients else source.detach()

    def cast(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """Autocast would cast it anew for each chunk."""
        if weight not in self._casts:
            self._casts[weight] = weight.detach().to(dtype)
        return self._casts[weight]


def ancestors(steps: Sequence[Step], known: Mapping[Step, Tensor] | None = None) -> list[Step]:
    """Return the steps and all that they need, in the order in which they were called."""
    found, waiting = set(), list(steps)
    while waiting:
        if (step := waiting.pop()) not in found and step not in (known or ()):
            found.add(step)
            waiting += step.inputs()
    return sorted(found, key=lambda step: step.order)


def run_whole(steps: Sequence[Step], known: Mapping[Step, Tensor] | None = None) -> list[Tensor]:
    """Return their results, as the calls would have given them at once. Some results may be `known`."""
    needed, results = ancestors(steps, known), dict(known or {})
    last_user = {used: step for step in needed for used in step.inputs() if used not in steps}
    for step in needed:
        results[step] = step.call.with_operands(lambda operand: results.get(operand, operand)).run()
        for used in step.inputs():
            if last_user.get(used) is step:
                results.pop(used, None)
    return [results[step] for step in steps]


class _FromSources(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, value: list[Tensor], gradients: Any, *sources: Tensor) -> Tensor:
        ctx.step, ctx.gradients = step, gradients
        return value.pop()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sources, is_differentiated = ctx.step.sources(), torch.is_grad_enabled()
        if ctx.gradients and not is_differentiated:
            return None, None, None, *map(ctx.gradients(grad).get, sources)
        whole = run_whole([ctx.step])
        found = torch.autograd.grad(whole, sources, grad, create_graph=is_differentiated, allow_unused=True)
        return None, None, None, *found


def attached(
    value: Tensor, step: Step, gradients: Callable[[Tensor], dict[Tensor, Tensor]] | None = None
) -> Tensor:
    """Put `value`, the step's result, into autograd's graph.

    Given its gradient, `gradients` returns the sources'. Without that function the steps are run whole.
    """
    if not step.requires_grad:
        return value
    with torch.enable_grad():
        return _FromSources.apply(step, [value], gradients, *step.sources())  # type: ignore[no-any-return]
