"""What torch's own losses divide by, so that microbatches add up to the whole batch's value.

A mean over targets that are weighted, ignored or picked by a mask is no mean over samples, and neither is a
sum. If `loss_fn` is itself such a loss, its targets tell that beforehand. Any other is watched as it runs.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from revpipe.layers.side import is_plain

_CLASSIFYING = (F.cross_entropy, F.nll_loss)
_ELEMENTWISE = (
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.kl_div, F.poisson_nll_loss),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.gaussian_nll_loss, F.soft_margin_loss),
)
_DIVISIONS = frozenset({"div", "div_", "true_divide", "__truediv__", "__itruediv__"})
_SCALINGS = _DIVISIONS | {"mul", "mul_", "__mul__", "__rmul__", "__imul__"}
_CASTS = frozenset({"float", "double", "to", "mean", "sum", "squeeze", "clone"})  # of one number


def _is_loss(function: Any) -> bool:
    return getattr(function, "__module__", None) == F.__name__


def options_of(loss_fn: Any) -> tuple[bool, dict[str, Any]] | None:
    """If it is one of torch's own losses: whether it scores classes, and its options."""
    if isinstance(loss_fn, partial) and _is_loss(loss_fn.func) and not loss_fn.args:
        return loss_fn.func in _CLASSIFYING, loss_fn.keywords
    if isinstance(loss_fn, nn.Module):
        if type(loss_fn).__module__ != nn.modules.loss.__name__ or not is_plain(loss_fn, type(loss_fn)):
            return None
        return isinstance(loss_fn, nn.CrossEntropyLoss | nn.NLLLoss), {**vars(loss_fn), **loss_fn._buffers}
    return (loss_fn in _CLASSIFYING, {}) if _is_loss(loss_fn) else None


def reduction(options: Mapping[str, Any]) -> str:
    if options.get("reduce") is False:
        return "none"
    return "sum" if options.get("size_average") is False else options.get("reduction", "mean")


def class_count(target: Tensor, options: Mapping[str, Any]) -> Tensor:
    """What cross-entropy's mean divides by, for targets that are class numbers."""
    counted, weight = target != options.get("ignore_index", -100), options.get("weight")
    if weight is None:
        return counted.sum()
    return (weight.detach().double()[torch.where(counted, target, 0).long()] * counted).sum()


class Mean(NamedTuple):
    divisor: Tensor | int
    nominal: int  # what that would be, had nothing been weighted or ignored
    floored: bool = False  # a divisor of 0 was replaced by 1


class Observer(TorchFunctionMode):
    """Notes the calls of torch's losses within it, and which tensors are multiples of their results."""

    def __init__(self) -> None:
        super().__init__()
        self.means: list[Mean] = []
        self.undivided_sum = False
        self._results: list[tuple[Tensor, Mean | None]] = []  # None stands for a sum

    def origin(self, value: Any) -> list[Mean | None]:
        """A list of the one mean or sum of which `value` is a multiple, or an empty one."""
        return [mean for result, mean in reversed(self._results) if result is value][:1]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if "reduction" in kwargs and _is_loss(func):
            return self._loss(func, args, kwargs)
        name, origin = getattr(func, "__name__", ""), self.origin(args[0]) if args else []
        result = func(*args, **kwargs)
        self.undivided_sum &= name not in _DIVISIONS
        if origin and name.endswith("_") and result is args[0]:  # changed in place
            self._results = [pair for pair in self._results if pair[0] is not result]
        # A sum that is scaled has most likely become a mean.
        scaled = name in _SCALINGS and origin != [None] and isinstance(args[-1], int | float)
        if origin and (scaled or name in _CASTS):
            self._results.append((result, origin[0]))
        return result

    def _loss(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        kind, weight = reduction(kwargs), kwargs.get("weight")
        if kind == "mean" and func in _CLASSIFYING and not args[1].is_floating_point():
            mean = Mean(count := class_count(args[1], kwargs), args[1].numel(), floored=weight is not None)
            if weight is None:
                result = func(*args, **kwargs)
            else:  # where no target has any weight, the mean would divide by 0
                total = func(*args, **{**kwargs, "reduction": "sum", "size_average": None, "reduce": None})
                result = total / torch.where(count > 0, count, 1).to(total.dtype)
        else:
            result, size = func(*args, **kwargs), args[0].numel()
            if kind == "sum":
                self._results.append((result, None))
                self.undivided_sum = True
            if kind not in ("mean", "batchmean") or func not in _CLASSIFYING + _ELEMENTWISE:
                return result
            weighted = weight is not None and func in (F.mse_loss, F.l1_loss)
            size = len(args[0]) if kind == "batchmean" else size
            mean = Mean(weight.detach().double().sum() if weighted else size, size)  # type: ignore[union-attr]
        self.means.append(mean)
        self._results.append((result, mean))
        return result
