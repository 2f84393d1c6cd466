"""Catches the product that makes a model's logits, and decides what becomes of each operation on them.

A loss that is one number stays lazy too, as long as it is only scaled and added to. By the time the last
stage has its whole loss, that number's gradient is therefore known. So one pass over the chunks gives the
value and all gradients, and the weight's can go straight into its `.grad`.
"""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from revpipe import _torch, tree
from revpipe._torch import within_custom_function
from revpipe.fingerprints import is_dense
from revpipe.layers.context import Autocast
from revpipe.layers.lookups import LARGE
from revpipe.logits.reductions import ChunkSize, Reduction
from revpipe.logits.rules import Item, step_for
from revpipe.logits.steps import Call, Move, Product, RowWise, Step, ancestors, attached, run_whole

# These need no values.
_PROPERTIES = "shape ndim dtype device layout itemsize nbytes requires_grad grad_fn"
_METHODS = "size dim numel __len__ __hash__ is_floating_point is_complex is_inference untyped_storage"
_DESCRIPTIONS = frozenset(
    [
        *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
        *(
            own.__get__
            for name in dir(Tensor)
            if name[:3] == "is_" and not callable(own := getattr(Tensor, name))
        ),
        *(getattr(Tensor, name) for name in _METHODS.split()),
        *(torch.numel, torch.is_floating_point),
    ]
)
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm)
_FACTORIES = (Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_empty, Tensor.new_tensor)
_RANKINGS = (torch.max, Tensor.max, torch.min, Tensor.min, torch.topk, Tensor.topk)  # values and indices
_TOTALS = (torch.sum, Tensor.sum, torch.mean, Tensor.mean)
_NARROW = 64  # a result with at most this many values for each row is computed at once


class Lazy(Tensor):
    """It stands for the result of `step`. If that is computed after all, this very object becomes it."""

    head: "Head"
    step: Step

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        lazy = [item for item in tree.items_in([args, kwargs]) if isinstance(item, Lazy)]
        if func in _DESCRIPTIONS or not lazy:
            with _torch.subclasses_ignored():
                return func(*args, **kwargs or {})
        return lazy[0].head.operate(func, args, kwargs or {}, lazy)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Scripted code comes here. Autograd has seen the operation already, so it needs only the values."""
        args, kwargs = tree.map_items([args, kwargs or {}], Lazy, lambda lazy: lazy.head.values_of(lazy))
        return func(*args, **kwargs)


@dataclass(eq=False)
class Head:
    """It follows the end of a model's forward on one microbatch."""

    device: torch.device
    parameters: Collection[Tensor]  # of the last layer
    scope: Callable[[], AbstractContextManager[Any]]  # in which that layer's gradients are added
    loss_gradient: float | None  # that of the microbatch's loss, if a backward pass is to follow
    chunk_size: ChunkSize
    chunks_gradients: bool = True  # if not, a result that needs a gradient makes the logits whole
    has_postponed: bool = False
    is_over: bool = False  # any backward pass is now the pipeline's own
    _live: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)  # the lazy tensors
    _losses: dict[Step, Reduction] = field(default_factory=dict)  # those that wait for their gradient
    _viewed: set[Step] = field(default_factory=set)  # the steps whose results may share memory
    _values: dict[Step, Tensor] = field(default_factory=dict)  # for scripted code

    def product(self, hidden: Any, weight: Any, bias: Any = None) -> Tensor | None:
        """Return `F.linear` of them as a lazy tensor, or None if it is too small to be worth that."""
        given = [hidden, weight] if bias is None else [hidden, weight, bias]
        if not all(isinstance(own, Tensor) and is_dense(own) and own.is_floating_point() for own in given):
            return None
        if hidden.dim() < 2 or weight.dim() != 2 or not _NARROW < len(weight) > weight.shape[1]:
            return None
        if within_custom_function() or _torch.within_transform() or (bias is not None and bias.dim() > 1):
            return None
        like = F.linear(hidden.flatten(0, -2)[:0], weight, bias)
        call = self._call(F.linear, (hidden, weight, bias), {})
        step = Product(
            call, (*hidden.shape[:-1], len(weight)), like.dtype, like.requires_grad, hidden.dim() - 1
        )
        has_large_gradient = like.requires_grad and weight.requires_grad and weight.numel() >= LARGE
        if prod(step.positions) <= (0 if has_large_gradient else self.chunk_size.rows(step)):
            return None
        copy = hidden.clone(memory_format=torch.contiguous_format)
        step.call = call._replace(args=(copy, weight.view_as(weight), None if bias is None else bias.clone()))
        self.has_postponed = True
        return self._lazy(step)

    def _call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Call:
        args, kwargs = tree.map_items([tuple(args), kwargs], Lazy, lambda lazy: lazy.step)
        return Call(function, args, kwargs, Autocast.for_layers(self.device), torch.is_grad_enabled())

    def _lazy(self, step: Step) -> Lazy:
        blank = _torch.without_storage(Lazy, step.shape, dtype=step.dtype, device=self.device)
        blank.head, blank.step = self, step
        lazy = attached(blank, step)
        assert isinstance(lazy, Lazy)
        self._live[lazy] = None
        return lazy

    def operate(
        self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], lazy: list[Lazy]
    ) -> Any:
        """Put the operation off, or run it in chunks, or else compute its `lazy` operands and run it."""
        are_losses = {not own.step.shape for own in lazy}
        if len(are_losses) == 1 and not (within_custom_function() or self._values):
            if (result := self._in_other_words(function, args, kwargs)) is not NotImplemented:
                return result
            step = step_for(self._call(function, args, kwargs), self.device)
            if step and (result := self._take(step, lazy[0])) is not None:
                return result
        if True in are_losses:
            self.compute_losses()
        else:
            self._compute_logits()
        return function(*args, **kwargs)

    def _in_other_words(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Run the operation as others that keep the rows apart, if it is one of the few that need that."""
        if function in _FACTORIES and isinstance(args[0], Lazy):
            return function(torch.empty(0, dtype=args[0].dtype, device=self.device), *args[1:], **kwargs)
        if function in _RANKINGS and len(tree.tensors_in([args, kwargs])) == 1 and (args[1:] or kwargs):
            parts = [Item(function, place)(*args, **kwargs) for place in (0, 1)]
            return getattr(torch.return_types, function.__name__)(parts)
        if not (args and isinstance(args[0], Lazy) and args[0].dim()) or kwargs:
            return NotImplemented
        logits, dim = args[0], args[0].step.dim
        if function in _TOTALS and len(args) == 1:
            return function(function(logits, dim))
        if function is Tensor.__setitem__ and isinstance(args[1], tuple) and isinstance(args[2], int | float):
            *before, classes = args[1]
            is_last = len(before) == dim or any(index is ... for index in before)
            is_all = all(
                index is ... or (isinstance(index, slice) and index == slice(None)) for index in before
            )
            is_flat = isinstance(classes, int | slice | list) or getattr(classes, "ndim", None) == 1
            if dim == logits.dim() - 1 and is_last and is_all and is_flat:
                chosen = torch.zeros(logits.shape[-1], dtype=torch.bool, device=self.device)
                chosen[classes] = True
                logits.masked_fill_(chosen, args[2])
                return None
        return NotImplemented

    def _take(self, step: Step, first: Lazy) -> Tensor | None:
        """Return the step's result, lazy or not. Return None if it has to run whole after all."""
        if step is first.step:
            return first
        if isinstance(step, RowWise) and step.in_place:
            if first.step in self._viewed:
                return None
            _torch.swap_objects(first, self._lazy(step))
            return first
        if step.is_view:
            self._viewed |= {step, first.step}
        is_wide = len(step.shape) == first.dim() and (not step.shape or step.shape[step.dim] > _NARROW)
        if is_wide or isinstance(step, Move):
            return self._lazy(step)
        if step.requires_grad and not self.chunks_gradients:
            return None
        reduction = Reduction(step, self.chunk_size, lambda: self.parameters if self.is_over else ())
        if step.shape or not (step.requires_grad and self.loss_gradient):
            return reduction.now()
        self._losses[step] = reduction
        return self._lazy(step)

    def _compute_logits(self) -> None:
        lazy = [own for own in self._live if own.step.shape]
        self._become(lazy, run_whole([own.step for own in lazy]))

    def compute_losses(self, final: Lazy | None = None) -> None:
        """Compute the lazy losses with their gradients. `final` is the one from which backward will start."""
        lazy = [own for own in self._live if not own.step.shape]
        steps = [own.step for own in lazy]
        losses = [step for step in ancestors(steps) if step in self._losses]
        gradient = torch.full((), self.loss_gradient or 1.0, dtype=torch.float32, device=self.device)
        if final is None:
            known = {step: self._losses[step].with_gradients(gradient, None) for step in losses}
        else:
            known = self._with_known_gradients(final.step, losses)
        self._become(lazy, run_whole(steps, known))
        self._losses.clear()

    def _with_known_gradients(self, final: Step, losses: list[Step]) -> dict[Step, Tensor]:
        assert self.loss_gradient
        with torch.enable_grad():
            leaves = [
                torch.zeros((), dtype=own.dtype, device=self.device, requires_grad=True) for own in losses
            ]
            (total,) = run_whole(
                [final], {own: leaf.clone() for own, leaf in zip(losses, leaves, strict=True)}
            )
        grads = torch.autograd.grad(
            total, leaves, torch.full_like(total, self.loss_gradient), allow_unused=True
        )
        with self.scope():
            return {
                step: self._losses[step].now()
                if grad is None
                else self._losses[step].with_gradients(grad, self.parameters)
                for step, grad in zip(losses, grads, strict=True)
            }

    def _become(self, lazy: list[Lazy], results: list[Tensor]) -> None:
        with torch.enable_grad():  # two may have the same result, as after `contiguous`
            results = [
                own.view_as(own) if any(own is other for other in results[:place]) else own
                for place, own in enumerate(results)
            ]
        for tensor, result in zip(lazy, results, strict=True):
            del self._live[tensor]
            _torch.swap_objects(tensor, result)

    def values_of(self, lazy: Lazy) -> Tensor:
        if lazy.step not in self._values:
            self._values[lazy.step] = run_whole([lazy.step])[0].detach()
        return self._values[lazy.step]

    def finish(self) -> None:
        """Compute the lazy tensors that someone has kept, since the weights will change."""
        if self._live:
            self.compute_losses()
            self._compute_logits()
        self.is_over = True
        self._viewed.clear()
        self._losses.clear()  # those that nobody wanted refer back to this object


class Postponing(TorchFunctionMode):
    """It gives the head each product of a tensor and a matrix."""

    def __init__(self, head: Head) -> None:
        super().__init__()
        self._head = head

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, lazy = kwargs or {}, None
        if torch.compiler.is_compiling():
            pass
        elif func is F.linear and len(args) > 1:
            lazy = self._head.product(*args, **kwargs)
        elif func in _MATMULS and len(args) == 2 and not kwargs and is_dense(args[1]) and args[1].dim() == 2:
            lazy = self._head.product(args[0], args[1].T)
        elif func is torch.addmm and len(args) == 3 and not kwargs and is_dense(args[2]):
            lazy = self._head.product(args[1], args[2].T, args[0])
        return func(*args, **kwargs) if lazy is None else lazy


def settled(loss: Tensor) -> Tensor:
    """Return the microbatch's loss, computed. Backward must follow, since a part of it is then done."""
    if isinstance(loss, Lazy):
        loss.head.compute_losses(final=loss)
    return loss
