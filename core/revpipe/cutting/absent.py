"""A rank holds no values for the layers that other ranks train, so it has none that could be stale.

From the first step or load on, their tensors are *absent*. They keep their shape, type and device, but have
no memory, and any use of their values is refused. Loading values into one makes it an ordinary tensor again.

Meta tensors would not do, since some operations on them pass silently. Nor are the values fetched: a rank
would have to hold and receive them in every step, which tying does where the user asks for it.
"""

import re
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from revpipe import _torch, tree
from revpipe.cutting.weights import Usage, holder
from revpipe.errors import ConfigError
from revpipe.fingerprints import is_dense
from revpipe.layers.layer import Layer

# These use no values.
_HARMLESS = re.compile(
    r"__(get|set|delete|len|hash|dir)__|dim|ndimension|numel|nelement|size|stride|element_size|get_device"
    r"|is_(?!nonzero)\w+|\w+_like|new_\w+|requires_grad_|register_\w+|_has_compatible_shallow_copy_type"
)
# These give the same values in another form, which are absent too.
_CONVERSIONS = re.compile(r"data|detach|clone|contiguous|to|type_as|cpu|cuda|double|float|half|bfloat16")
_WRITES = re.compile(r"[a-z]\w+_|__(setitem|iadd|isub|imul|itruediv)__")

_user: ContextVar[Literal["caller", "step", "checkpoint"]] = ContextVar(
    "user of absent tensors", default="caller"
)


class _Mark(NamedTuple):
    name: str
    rank: int
    kind: type  # the tensor's own class
    blank: Tensor  # on the meta device


class _Absent:
    """This is mixed into an absent tensor's class."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch.subclasses_ignored():
            return _handle(func, args, kwargs or {})

    def __repr__(self) -> str:
        return f"<{name_of(self)}, which another rank holds>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with _torch.subclasses_ignored():
            return _absent_like(self, self, _mark_of(self).kind)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise refusal(self)


@cache
def _absent_class(kind: type) -> type:
    return type(kind.__name__, (_Absent, kind), {"__slots__": ()})


def _mark_of(tensor: Any) -> _Mark:
    return vars(tensor)["_absent"]  # type: ignore[no-any-return]


def name_of(tensor: Any) -> str | None:
    """Return its name in the model if it is absent."""
    return _mark_of(tensor).name if isinstance(tensor, _Absent) else None


def refusal(tensor: Any) -> ConfigError:
    name, rank, *_ = _mark_of(tensor)
    if _user.get() == "step":
        return ConfigError(
            f"{name} is used on rank {rank}, outside the layers that hold it, and that rank does not have "
            "its values; make it an attribute of the layer that uses it, and take a penalty on the weights "
            "from pipe.parameters() after the step"
        )
    return ConfigError(
        f"rank {rank} has only its own layers of the model, and not {name}; use pipe.predict, pipe.generate, "
        "pipe.parameters() or pipe.save_pretrained, or load pipe.full_state_dict() into a whole model"
    )


def _handle(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name, user = getattr(func, "__name__", ""), _user.get()
    given = tree.tensors_in([list(args), kwargs])
    first, *others = given
    if name in ("__get__", "__set__") and (own := func.__self__.__name__) in ("data", "T", "mT", "H", "mH"):
        name = own if name == "__get__" else "set data"
    if _HARMLESS.fullmatch(name) or (name in ("to", "type_as") and not name_of(first)):
        return func(*args, **kwargs)
    if user == "step" or not name_of(first):
        raise refusal(next(filter(name_of, given)))
    if name == "detach" and (user == "checkpoint" or _caller() == "torch.optim.swa_utils"):
        # An AveragedModel walks over all tensors, and `follow` has made its copies absent too.
        return _mark_of(first).blank if user == "checkpoint" else _hollow(first).clone()
    if _CONVERSIONS.fullmatch(name) and not (name == "detach" and _caller() == nn.Module.__module__):
        converted = first if name in ("data", "detach") else func(first.new_empty(0), *args[1:], **kwargs)
        return _absent_like(first, converted, Tensor)
    if name in ("copy_", "set data") and not (first.is_meta or others[0].is_meta):
        if name == "set data":
            first.data = others[0]
        elif first.layout == torch.strided and _mark_of(first).kind in (Tensor, nn.Parameter):
            first.data = torch.empty_like(first).copy_(others[0])
        else:
            func(*args, **kwargs)
        return first if name_of(others[0]) else _unmark(first)
    if name == "set data" or _WRITES.fullmatch(name):  # the rank that holds it makes that change
        return first
    raise refusal(first)


def _caller() -> str:
    """Return the name of the module that has called one of a tensor's methods."""
    frame: Any = sys._getframe()
    while frame.f_globals["__name__"] == __name__ or frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame.f_globals["__name__"]  # type: ignore[no-any-return]


def _hollow(like: Any, shape: Sequence[int] | None = None) -> Tensor:
    """It takes no memory. Compiled and scripted code does not look at the class, and reads NaN."""
    value = torch.nan if like.is_floating_point() else 0
    one = torch.full((), value, dtype=like.dtype, device=like.device)
    return one.expand(like.shape if shape is None else shape)


def _absent_like(tensor: Any, converted: Any, kind: type) -> Tensor:
    made = _hollow(converted, tensor.shape)
    if issubclass(kind, nn.Parameter):
        made = nn.Parameter(made, tensor.requires_grad)
    _mark(made, *_mark_of(tensor)[:2])
    return made


def _mark(tensor: Tensor, name: str, rank: int) -> None:
    blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    vars(tensor)["_absent"] = _Mark(name, rank, type(tensor), blank)
    tensor.__class__ = _absent_class(type(tensor))


def _unmark(tensor: Tensor) -> Tensor:
    tensor.__class__ = vars(tensor).pop("_absent").kind
    return tensor


@contextmanager
def _used_by(user: Literal["step", "checkpoint"]) -> Iterator[None]:
    token = _user.set(user)
    try:
        yield
    finally:
        _user.reset(token)


def as_blanks() -> Any:
    """Return a context for code that knows which layers are whose. State dicts get meta tensors there."""
    return _used_by("checkpoint")


def give_memory(tensor: Tensor) -> None:
    """Make an absent tensor an ordinary one, with values that mean nothing but are fit to compute with."""
    if not _unmark(tensor).is_meta and is_dense(tensor):
        values = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        if not values.is_floating_point():
            tensor.data = values.fill_(values.dtype == torch.bool)
        else:
            tensor.data = values.normal_(0, 0.02) if values.dim() > 1 else values.fill_(0.1)


def follow(copy: nn.Module, model: nn.Module) -> None:
    """Make absent in a copy of the model all that is absent in the model."""
    for tensors in (nn.Module.parameters, nn.Module.buffers):
        for own, original in zip(tensors(copy), tensors(model), strict=False):
            if name_of(original) and not name_of(own):
                if is_dense(own):
                    own.data = _hollow(own)
                _mark(own, *_mark_of(original)[:2])


class OtherRanks:
    """The tensors that only other ranks hold. `own` are the indices of this rank's layers."""

    def __init__(
        self, usages: Sequence[Usage], layers: Sequence[Layer], own: Collection[int], rank: int
    ) -> None:
        self._rank = rank
        self._places = [
            (usage.name, *holder(layers[usage.layers[0]], usage))
            for usage in usages
            if not any(index in own for index in usage.layers)
        ]

    def _present(self) -> Iterator[tuple[str, Tensor, bool]]:
        """Yield each one's name, the tensor, and whether it is a part of the model's state dict."""
        for name, module, key in self._places:
            tensor = (
                parameters[key]
                if key in (parameters := _torch.parameters_of(module))
                else getattr(module, key, None)
            )
            if not isinstance(tensor, _Absent) and isinstance(tensor, Tensor):
                yield name, tensor, key not in _torch.unsaved_buffers(module)

    def give_up(self, with_meta: bool = True) -> None:
        """Make them absent for good, since their owners' values have moved on.

        One on the meta device has no values that could be stale, and peft can still load an adapter past it.
        """
        with self.absent(for_good=True, with_meta=with_meta):
            pass

    @contextmanager
    def absent(self, for_good: bool, with_meta: bool = True) -> Iterator[None]:
        """Make them absent around a pipeline's passes. They come back if those fail.

        A buffer that is in no state dict always comes back, since no load could bring it.
        """
        taken: list[tuple[Tensor, Tensor | None, bool]] = []
        try:
            for name, tensor, is_state in self._present():
                if tensor.is_meta and not with_meta:
                    continue
                taken.append((tensor, tensor.data if is_dense(tensor) else None, is_state))
                if is_dense(tensor):
                    with torch.inference_mode(tensor.is_inference()):
                        tensor.data = _hollow(tensor)
                _mark(tensor, name, self._rank)
            with _used_by("step"):
                yield
            for tensor, _, is_state in taken:
                if for_good and is_state:
                    tensor.grad = None
            taken = [
                (tensor, values, False) for tensor, values, is_state in taken if not (for_good and is_state)
            ]
        finally:
            for tensor, values, _ in taken:
                _unmark(tensor)
                if values is not None:
                    tensor.data = values
