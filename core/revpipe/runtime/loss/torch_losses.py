"""What torch's own losses divide by, so that microbatches add up to the whole batch's value."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revpipe import _torch
from revpipe.layers.side import is_plain

CLASSIFYING = (F.cross_entropy, F.nll_loss)


def is_loss(function: Any) -> bool:
    return getattr(function, "__module__", None) == F.__name__


def reduction(options: Mapping[str, Any]) -> str:
    if options.get("reduce") is False:
        return "none"
    return "sum" if options.get("size_average") is False else options.get("reduction", "mean")


def class_count(target: Tensor, ignored: int, weight: Tensor | None = None) -> Tensor:
    """Return what cross-entropy's mean divides by, for targets that are class numbers."""
    target = target.long()  # in 8 bits, -100 is 156
    counted = target != ignored
    if weight is None:
        return counted.sum()
    weight = weight.detach().to(target.device, torch.float64)
    return (weight[target.clamp(0, len(weight) - 1)] * counted).sum()


def divisor(function: Callable[..., Any], args: Any, options: Mapping[str, Any]) -> Tensor | int:
    """Return what that call of one of torch's losses divided by, up to a factor that all batches share."""
    weight = options.get("weight")
    if reduction(options) == "batchmean":
        return len(args[0])
    if function in CLASSIFYING and not args[1].is_floating_point():
        return class_count(args[1], options.get("ignore_index", -100), weight)
    if weight is not None and function in (F.mse_loss, F.l1_loss):
        return weight.detach().double().sum()
    return args[0].numel()


class TorchLoss(NamedTuple):
    """A `loss_fn` that is itself one of torch's losses."""

    classifies: bool
    options: dict[str, Any]

    @staticmethod
    def of(loss_fn: Any) -> "TorchLoss | None":
        loss_fn = _torch.uncompiled(loss_fn)
        if isinstance(loss_fn, nn.Module):
            if type(loss_fn).__module__ != nn.modules.loss.__name__ or not is_plain(loss_fn, type(loss_fn)):
                return None
            classifies = isinstance(loss_fn, nn.CrossEntropyLoss | nn.NLLLoss)
            found = TorchLoss(classifies, {**vars(loss_fn), **_torch.buffers_of(loss_fn)})
        elif isinstance(loss_fn, partial) and is_loss(loss_fn.func) and not loss_fn.args:
            found = TorchLoss(loss_fn.func in CLASSIFYING, loss_fn.keywords)
        elif is_loss(loss_fn):
            found = TorchLoss(loss_fn in CLASSIFYING, {})
        else:
            return None
        # Any other weight may have a row for each sample of the batch.
        return found if found.classifies or found.options.get("weight") is None else None

    @property
    def is_sum(self) -> bool:
        return reduction(self.options) == "sum"

    def divisor(self, target: Any) -> Tensor | int:
        """Return what its mean over that target divides by, up to a factor that all batches share."""
        if not isinstance(target, Tensor):
            return 1  # the loss is about to refuse it
        if reduction(self.options) == "batchmean":
            return len(target)
        if self.classifies and not target.is_floating_point():
            return class_count(target, self.options.get("ignore_index", -100), self.options.get("weight"))
        return target.numel()

    def summed(self) -> Callable[[Tensor, Tensor], Tensor] | None:
        """Return the same loss as a sum, if a microbatch adds to it even where its count is 0."""
        if not smooths_weighted_classes(self.options):
            return None
        names = self.options.keys() & {"weight", "ignore_index", "label_smoothing"}
        return partial(F.cross_entropy, reduction="sum", **{name: self.options[name] for name in names})


def smooths_weighted_classes(options: Mapping[str, Any]) -> bool:
    return options.get("weight") is not None and bool(options.get("label_smoothing"))
