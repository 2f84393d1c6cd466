"""What torch's own losses divide by, so that microbatches add up to the whole batch's value.

A mean over targets that are weighted, ignored or picked by a mask is no mean over samples, and neither is a
sum. If `loss_fn` is itself such a loss, its targets tell that beforehand. `observer.py` watches any other.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revpipe.layers.side import is_plain

_CLASSIFYING = (F.cross_entropy, F.nll_loss)
_EVEN = (  # their mean is over the elements or the rows of their first argument
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.kl_div, F.poisson_nll_loss),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.gaussian_nll_loss, F.soft_margin_loss),
    *(F.multi_margin_loss, F.multilabel_margin_loss, F.multilabel_soft_margin_loss, F.margin_ranking_loss),
    *(F.hinge_embedding_loss, F.cosine_embedding_loss, F.triplet_margin_loss),
    F.triplet_margin_with_distance_loss,
)


def is_loss(function: Any) -> bool:
    return getattr(function, "__module__", None) == F.__name__


def options_of(loss_fn: Any) -> tuple[bool, dict[str, Any]] | None:
    """If it is one of torch's own losses: whether it scores classes, and its options."""
    loss_fn = getattr(loss_fn, "_orig_mod", loss_fn)  # see through torch.compile
    if isinstance(loss_fn, partial) and is_loss(loss_fn.func) and not loss_fn.args:
        return loss_fn.func in _CLASSIFYING, loss_fn.keywords
    if isinstance(loss_fn, nn.Module):
        if type(loss_fn).__module__ != nn.modules.loss.__name__ or not is_plain(loss_fn, type(loss_fn)):
            return None
        return isinstance(loss_fn, nn.CrossEntropyLoss | nn.NLLLoss), {**vars(loss_fn), **loss_fn._buffers}
    return (loss_fn in _CLASSIFYING, {}) if is_loss(loss_fn) else None


def reduction(options: Mapping[str, Any]) -> str:
    if options.get("reduce") is False:
        return "none"
    return "sum" if options.get("size_average") is False else options.get("reduction", "mean")


def class_count(target: Tensor, options: Mapping[str, Any]) -> Tensor:
    """What cross-entropy's mean divides by, for targets that are class numbers."""
    target = target.long()  # in 8 bits, -100 is 156
    counted, weight = target != options.get("ignore_index", -100), options.get("weight")
    if weight is None:
        return counted.sum()
    return (weight.detach().double()[torch.where(counted, target, 0)] * counted).sum()


class Mean(NamedTuple):
    divisor: Tensor | int
    nominal: int  # what that would be, had nothing been weighted or ignored
    floored: bool = False  # a divisor of 0 was replaced by 1


def with_divisor(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> tuple[Any, Mean | None]:
    """The result of one of torch's losses, and what it divided by if it is a mean."""
    kind, weight = reduction(kwargs), kwargs.get("weight")
    if kind not in ("mean", "batchmean") or func not in _CLASSIFYING + _EVEN:
        return func(*args, **kwargs), None
    size, count = len(args[0]) if kind == "batchmean" else args[0].numel(), None
    if func in _CLASSIFYING and not args[1].is_floating_point():
        size, count = args[1].numel(), class_count(args[1], kwargs)
    elif weight is not None and func in (F.mse_loss, F.l1_loss):
        count = weight.detach().double().sum()
    if count is None or weight is None:
        return func(*args, **kwargs), Mean(size if count is None else count, size)
    # Where no target has any weight, the mean would divide by 0.
    total = func(*args, **{**kwargs, "reduction": "sum", "size_average": None, "reduce": None})
    return total / torch.where(count > 0, count, 1).to(total.dtype), Mean(count, size, floored=True)
