"""Notes what goes into a loss as it is computed: its operations, and counts such as a mean's divisor.

Microbatches can be weighted only if the loss has this form:

    work on each row by itself  ->  sums and means  ->  factors and further sums

The tracer marks a loss that has another. Trials then show whether the first part keeps the rows apart, and
which of the counts, if any, weigh the microbatches.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from revpipe import _torch
from revpipe._torch import next_node_number
from revpipe.fingerprints import is_dense
from revpipe.runtime.loss.lineage import NOTHING, Count, Intermediate, Lineage
from revpipe.runtime.loss.torch_losses import divisor, is_loss, reduction, smooths_weighted_classes

_WEIGHTS = frozenset({-1})  # in place of an output's number
# Operations go by their names without underscores, so that `a * b`, `a *= b` and `a.mul(b)` differ little.
_SUMS = frozenset({"sum", "count_nonzero"})
_COPIES = frozenset({"to", "type_as", "float", "double", "half", "bfloat16", "contiguous", "clone", "get"})
_ADDS = frozenset({"add", "radd", "iadd", "sub", "rsub", "isub", "subtract", "neg"})
_TIMES = frozenset({"mul", "rmul", "imul", "multiply"})
_DIVIDES = frozenset({"div", "truediv", "itruediv", "idiv", "divide", "true_divide"})
_ARITHMETIC = _ADDS | _TIMES | _DIVIDES | {"rdiv", "rtruediv", "pow"}
_SHAPES = frozenset({"view", "reshape", "squeeze", "sum", "mean"})  # which leave one number as it is


class LossTracer(TorchFunctionMode):
    """It follows a function of the model's `outputs`, or without those, the end of the model itself.

    `thorough` is for dry runs and trials, which also gather the terms and the numbers that may mark padding.
    """

    def __init__(self, outputs: Sequence[Tensor] | None, thorough: bool = False) -> None:
        super().__init__()
        self.padding_values: set[float] = set()
        self.class_weights: list[Tensor] = []
        self._within_model, self._thorough, self._order = outputs is None, thorough, count()
        self._first_node = next_node_number()
        self._in_python = NOTHING  # what has left torch as a plain number
        self._lineages: dict[int, tuple[weakref.ref[Tensor], Lineage]] = {}
        for number, tensor in enumerate(outputs or ()):
            self._remember(tensor, Lineage(outputs=frozenset({number})))

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with torch.compiler.set_stance("force_eager"), self:
            yield

    def lineage_of(self, result: Tensor) -> Lineage:
        return self._lineage(result).joined(self._in_python)

    def _remember(self, tensor: Tensor, lineage: Lineage) -> None:
        self._lineages[id(tensor)] = weakref.ref(tensor), lineage

    def _lineage(self, tensor: Tensor) -> Lineage:
        known = self._lineages.get(id(tensor))
        if known and known[0]() is tensor:
            return known[1]
        if self._within_model:
            is_hidden_state = tensor.is_floating_point() and tensor.dim() > 2
            return (
                Lineage(outputs=_WEIGHTS) if is_hidden_state or isinstance(tensor, nn.Parameter) else NOTHING
            )
        if not (self._thorough and tensor.grad_fn):
            return NOTHING
        # If it is new, scripted code made it, say, and what that divided by cannot be seen.
        return Lineage(unprovable=True, stashed=_torch.node_number(tensor.grad_fn) < self._first_node)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        made = args[0] if func is Tensor.__setitem__ else result
        if not isinstance(made, Tensor | tuple | int | float) or type(made) is torch.Size:
            return result
        given = _spread((*args, *kwargs.values()))
        tensors = [item for item in given if isinstance(item, Tensor)]
        lineages, lineage = list(map(self._lineage, tensors)), NOTHING
        for own in lineages:
            lineage = lineage.joined(own)
        if isinstance(made, int | float):
            is_output = len(lineage.outputs) == 1 and not lineage.counts
            if tensors and not tensors[0].dim() and (is_output or not lineage.outputs):
                self._in_python = self._in_python.joined(lineage)
            return result
        results = [tensor for tensor in _spread([made]) if isinstance(tensor, Tensor)]
        if tensors and results:
            name = getattr(func, "__name__", "").strip("_")
            call = _Operation(func, name, args, kwargs, tensors, lineages, results)
            lineage = lineage.joined(self._added_by(call, lineage))
        for tensor in results:
            self._remember(tensor, lineage)
        return result

    def _added_by(self, call: "_Operation", lineage: Lineage) -> Lineage:
        """Return what that operation adds to the `lineage` of its arguments."""
        name, made = call.name, call.results[0]
        if name in _COPIES and made.shape == call.tensors[0].shape:
            return NOTHING
        largest = max(tensor.numel() if tensor.dim() else -1 for tensor in call.tensors)
        added = Lineage(operations=frozenset({name}))
        if made.dim():
            added = added._replace(counts=self._factors(call) if name in _ARITHMETIC else ())
            if self._thorough:
                added = added._replace(intermediates=self._intermediates(call), unprovable=lineage.pools)
        elif largest < 0:
            added = added._replace(counts=self._factors(call), unprovable=not call.is_linear())
        elif largest > 1 or _torch.base_of(made) is None:
            added = self._pooled(call, bool(lineage.outputs), largest)
        return self._look_closely(added, call, lineage) if self._thorough else added

    def _factors(self, call: "_Operation") -> tuple[Count, ...]:
        """Return the plain numbers that go into it, and the single ones from outside."""
        values: list[Tensor | float] = [abs(item) for item in call.args if type(item) in (int, float)]
        for tensor, lineage in zip(call.tensors, call.lineages, strict=True):
            if lineage is NOTHING and not tensor.dim() and call.name in _ARITHMETIC:
                values.append((tensor.detach() * 1).abs())  # it may be a bool
        return tuple(Count(next(self._order), call.name, value) for value in values)

    def _intermediates(self, call: "_Operation") -> frozenset[Intermediate]:
        order, found = next(self._order), []
        for place, tensor in enumerate(call.results):
            values = tensor.detach()
            if not is_dense(values) or values.is_complex() or not values.numel():
                total = norm = 0.0
            elif values.is_floating_point():
                total, norm = values.sum().item(), torch.linalg.vector_norm(values).item()
            else:
                total, norm = values.sum().item(), 0.0
            found.append(Intermediate((order, place), call.name, tensor.numel(), total, norm))
        return frozenset(found)

    def _pooled(self, call: "_Operation", of_outputs: bool, largest: int) -> Lineage:
        """Return the lineage of an operation that has made one number of many."""
        name, made = call.name, call.results[0]
        is_term = of_outputs and (made.is_floating_point() or made.is_complex())
        is_torchs = "reduction" in call.kwargs and is_loss(call.func)
        values: list[Tensor | float]
        if is_torchs:
            values = [0 if reduction(call.kwargs) == "sum" else divisor(call.func, call.args, call.kwargs)]
        elif is_term or made.is_complex():
            values = [0 if name in _SUMS else largest]
        else:  # a mask's mean stands for its sum too
            values = [made.detach().clone(), *([] if name in _SUMS else [made.detach() * largest])]
        is_tried = self._thorough and not self._within_model and is_term and made.requires_grad
        term = get_gradient_edge(made) if is_tried else None
        if self._within_model and self._thorough and made.is_floating_point():
            # There it is not known which tensors come from the weights, but a mask's sum is a whole number.
            is_term = is_term or is_torchs or bool(made.detach() % 1)
        return Lineage(
            tuple(Count(next(self._order), name, value, term) for value in values),
            operations=frozenset({name}),
            pools=True,
            has_terms=is_term,
            unprovable=is_term and not (is_torchs or name in ("sum", "mean", "dot")),
        )

    def _look_closely(self, added: Lineage, call: "_Operation", lineage: Lineage) -> Lineage:
        options = call.kwargs
        if "ignore_index" in options:
            self.padding_values.add(options["ignore_index"])
            if (weight := options.get("weight")) is not None:
                self.class_weights.append(weight.detach().to("cpu", copy=True))
            if smooths_weighted_classes(options) and not options["weight"].all():
                return added._replace(unprovable=True)  # a microbatch may count for 0, and still add to it
        elif not lineage.outputs and len(call.args) == 2 and type(call.args[1]) in (int, float):
            self.padding_values.add(call.args[1])
        return added


class _Operation(NamedTuple):
    func: Callable[..., Any]
    name: str
    args: Any
    kwargs: dict[str, Any]
    tensors: list[Tensor]  # among the arguments
    lineages: list[Lineage]  # theirs
    results: list[Tensor]

    def is_linear(self) -> bool:
        """Say whether an operation on single numbers is linear in the terms, or has none."""
        terms = [
            tensor for tensor, lineage in zip(self.tensors, self.lineages, strict=True) if lineage.has_terms
        ]
        if not terms or self.name in _ADDS or self.name in _SHAPES:
            return True
        is_dividend = self.name in _DIVIDES and self.args[0] is terms[0]
        return len(terms) == 1 and (self.name in _TIMES or is_dividend)


def _spread(items: Sequence[Any]) -> list[Any]:
    """Return the items, with the entries of any list or tuple in its place."""
    return [entry for item in items for entry in (item if isinstance(item, list | tuple) else (item,))]
