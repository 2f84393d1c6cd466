"""Notes the counts that go into a loss as it is computed: a mean's divisor, a mask's sum, a factor.

It does not judge them. A trial shows which of them, if any, weigh the microbatches.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from revpipe.layers.graph import next_node_number
from revpipe.runtime.loss.torch_losses import divisor, is_loss, reduction, smooths_weighted_classes

_SUMS = (torch.sum, Tensor.sum, torch.count_nonzero, Tensor.count_nonzero)
_WEIGHTS = frozenset({-1})  # in place of an output's number


class Count(NamedTuple):
    order: int
    source: str  # the operation that it went into
    value: Tensor | float
    term: GradientEdge | None = None  # the number that this operation made of many, in a trial


class Flow(NamedTuple):
    """What has gone into a tensor."""

    counts: tuple[Count, ...] = ()
    outputs: frozenset[int] = frozenset()  # the numbers of the model's outputs
    unprovable: bool = False
    stashed: bool = False  # a tensor went into it that a layer had left somewhere, with its graph

    def joined(self, other: "Flow") -> "Flow":
        if other is _NOTHING or other is self:
            return self
        if self is _NOTHING:
            return other
        counts = {own.order: own for own in (*self.counts, *other.counts)}
        return Flow(
            tuple(sorted(counts.values(), key=attrgetter("order"))),
            self.outputs | other.outputs,
            self.unprovable or other.unprovable,
            self.stashed or other.stashed,
        )

    @property
    def signature(self) -> tuple[Any, ...]:
        """It is the same for two calls that compute in the same way."""
        return *(own.source for own in self.counts), *sorted(self.outputs)


_NOTHING = Flow()


class Watch(TorchFunctionMode):
    """Follows a function of the model's `outputs`, or without those, the end of the model itself.

    `thorough` is for dry runs and trials, which also gather the terms and the numbers that may mark padding.
    """

    def __init__(self, outputs: Sequence[Tensor] | None, thorough: bool = False) -> None:
        super().__init__()
        self.marks: set[float] = set()
        self.class_weights: list[Tensor] = []
        self._within_model, self._thorough, self._order = outputs is None, thorough, count()
        self._first_node = next_node_number()
        self._in_python = _NOTHING  # what has left torch as a plain number
        self._flows: dict[int, tuple[weakref.ref[Tensor], Flow]] = {}
        for number, tensor in enumerate(outputs or ()):
            self._remember(tensor, Flow(outputs=frozenset({number})))

    @contextmanager
    def watching(self) -> Iterator[None]:
        with torch.compiler.set_stance("force_eager"), self:
            yield

    def flow_into(self, result: Tensor) -> Flow:
        return self._flow(result).joined(self._in_python)

    def _remember(self, tensor: Tensor, flow: Flow) -> None:
        self._flows[id(tensor)] = weakref.ref(tensor), flow

    def _flow(self, tensor: Tensor) -> Flow:
        known = self._flows.get(id(tensor))
        if known and known[0]() is tensor:
            return known[1]
        if self._within_model:
            is_hidden_state = tensor.is_floating_point() and tensor.dim() > 2
            return Flow(outputs=_WEIGHTS) if is_hidden_state or isinstance(tensor, nn.Parameter) else _NOTHING
        if not (self._thorough and tensor.grad_fn):
            return _NOTHING
        # If it is new, scripted code made it, say, and what that divided by cannot be seen.
        return Flow(unprovable=True, stashed=tensor.grad_fn._sequence_nr() < self._first_node)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        made = args[0] if func is Tensor.__setitem__ else result
        if not isinstance(made, Tensor | tuple | int | float) or type(made) is torch.Size:
            return result
        given = _spread((*args, *kwargs.values()))
        tensors, flow = [item for item in given if isinstance(item, Tensor)], _NOTHING
        for tensor in tensors:
            flow = flow.joined(self._flow(tensor))
        if self._thorough and tensors:
            flow = self._look_closely(flow, given, kwargs)
        if isinstance(made, Tensor) and not made.dim() and tensors:
            flow = flow.joined(self._counted(func, made, flow, tensors, args, kwargs))
        if isinstance(made, int | float) and tensors and not tensors[0].dim():
            is_output = len(flow.outputs) == 1 and not flow.counts
            if is_output or not flow.outputs:
                self._in_python = self._in_python.joined(flow)
        for tensor in _spread([made]):
            if isinstance(tensor, Tensor):
                self._remember(tensor, flow)
        return result

    def _counted(
        self, func: Any, made: Tensor, flow: Flow, tensors: list[Tensor], args: Any, kwargs: dict[str, Any]
    ) -> Flow:
        """Return the counts of an operation that has made one number."""
        name = getattr(func, "__name__", "")
        largest = max(tensor.numel() if tensor.dim() else -1 for tensor in tensors)
        if largest < 0:
            numbers = [item for item in args if type(item) in (int, float)]
            return Flow(tuple(Count(next(self._order), name, n) for n in numbers)) if numbers else _NOTHING
        if largest == 1 and made._is_view():
            return _NOTHING
        is_term = bool(flow.outputs) and (made.is_floating_point() or made.is_complex())
        values: list[Tensor | float]
        if "reduction" in kwargs and is_loss(func):
            values = [0 if reduction(kwargs) == "sum" else divisor(func, args, kwargs)]
        elif is_term or made.is_complex():
            values = [0 if func in _SUMS else largest]
        else:  # a mask's mean stands for its sum too
            values = [made.detach().clone(), *([] if func in _SUMS else [made.detach() * largest])]
        is_tried = self._thorough and not self._within_model and is_term and made.requires_grad
        term = get_gradient_edge(made) if is_tried else None
        return Flow(tuple(Count(next(self._order), name, value, term) for value in values))

    def _look_closely(self, flow: Flow, given: list[Any], options: dict[str, Any]) -> Flow:
        if "ignore_index" in options:
            self.marks.add(options["ignore_index"])
            if (weight := options.get("weight")) is not None:
                self.class_weights.append(weight.detach().to("cpu", copy=True))
            if smooths_weighted_classes(options) and not options["weight"].all():
                return flow._replace(unprovable=True)  # a microbatch may count for 0, and still add to it
        elif not flow.outputs and len(given) == 2 and type(given[1]) in (int, float):
            self.marks.add(given[1])
        return flow


def _spread(items: Sequence[Any]) -> list[Any]:
    """Return the items, with the entries of any list or tuple in its place."""
    return [entry for item in items for entry in (item if isinstance(item, list | tuple) else (item,))]
