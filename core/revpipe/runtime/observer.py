"""Watches a user's loss function as it runs, to learn whether it returns a mean or a sum, and of what.

It follows the single numbers that come from torch's losses. A result is one of:

    a multiple of one mean     the microbatch counts by that mean's divisor
    a sum                      the microbatches are added
    anything else              the microbatch counts by its size, and the user is warned of a sum in it that
                               was never divided by that size, or of divisors that differ between microbatches
"""

import math
from collections.abc import Callable
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from revpipe.runtime.torch_losses import Mean, is_loss, reduction, with_divisor

_DIVISIONS = frozenset({"div", "div_", "true_divide", "__truediv__", "__itruediv__"})
_PRODUCTS = frozenset({"mul", "mul_", "__mul__", "__rmul__", "__imul__"})
_CASTS = frozenset({"float", "double", "to", "mean", "sum", "squeeze", "clone"})  # of one number


class Term(NamedTuple):
    """What is known of a number."""

    mean: Mean | None = None  # it is this mean times `scale`
    scale: float = 1.0
    is_sum: bool = False  # it is one of torch's sums
    lacks: frozenset[int] = frozenset()  # it holds such a sum, which any of these would divide into a mean
    is_total: bool = False  # it comes from a plain sum, such as that of a mask


class Observer(TorchFunctionMode):
    """`size` is the microbatch's."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.divisors: list[Tensor | int] = []  # of all means, and the totals that something was divided by
        self._size = size
        self._terms: dict[int, tuple[Tensor, Term]] = {}

    def term(self, value: Any) -> Term:
        return self._terms.get(id(value), (None, Term()))[1]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if "reduction" in kwargs and is_loss(func):
            result, term = self._loss(func, args, kwargs)
        else:
            result = func(*args, **kwargs)
            term = self._derived(getattr(func, "__name__", ""), args, result)
        if term is not None:
            self._terms[id(result)] = result, term
        return result

    def _loss(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> tuple[Any, Term | None]:
        result, mean = with_divisor(func, args, kwargs)
        if mean:
            self.divisors.append(mean.divisor)
            return result, Term(mean)
        if reduction(kwargs) != "sum":
            return result, None
        sizes = {self._size, *(n for t in args[:2] for n in accumulate(t.shape, mul))}
        return result, Term(is_sum=True, lacks=frozenset(sizes))

    def _derived(self, name: str, args: Any, result: Any) -> Term | None:
        given = args[0] if args and isinstance(args[0], list | tuple) else args  # `stack` takes a list
        terms = [self.term(item) for item in given if id(item) in self._terms]
        if not isinstance(result, Tensor):
            return None
        if not terms:
            return Term(is_total=True) if name in ("sum", "count_nonzero") and not result.dim() else None
        first, last = self.term(args[0]), args[-1]
        if name in _CASTS:
            return first
        if name in _DIVISIONS and self.term(last).is_total:
            self.divisors.append(last.detach().clone())
            return Term()
        if name in _DIVISIONS | _PRODUCTS and isinstance(last, int | float) and last:
            factor = last if name in _PRODUCTS else 1 / last
            # A squared error is often halved as well.
            divided = any(math.isclose(factor * size * half, 1) for size in first.lacks for half in (1, 2))
            lacks = frozenset() if divided else first.lacks
            return first._replace(scale=first.scale * factor, is_sum=False, lacks=lacks)
        if result.dim() and name != "stack":
            return None
        lacks = frozenset().union(*(term.lacks for term in terms))
        return Term(lacks=lacks, is_total=all(term.is_total for term in terms))
