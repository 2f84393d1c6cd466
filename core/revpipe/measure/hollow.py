"""Runs a model that is too large for this machine, by leaving out its arithmetic.

In a *hollow* run, an operation on large floats only allocates its result. The allocator counts that memory as
usual, but nothing touches it, so the system never has to provide it. Small tensors and integers are computed,
so that the model's own code still takes its usual way. The work that was left out is counted, and stands for
the time.
"""

import mmap
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from revpipe import _torch, tree
from revpipe._torch import TorchDispatchMode
from revpipe.errors import ConfigError
from revpipe.measure.timing import Stopwatch

_LARGE = 2**14  # elements
_OPERATIONS_A_BYTE = 160  # that a GPU for training does in the time that it takes to move one
_CPU = torch.device("cpu")


class _Outline(NamedTuple):
    """A call on the meta device. An operator that works in place has one of `given` in its result."""

    given: list[Tensor]
    result: Any
    operations: float  # or as many as take the time in which its bytes are moved


class Hollow(TorchDispatchMode):
    """`seconds` is what the work so far would take on a device with that many operations a second."""

    skips_arithmetic = True

    def __init__(self, flops: float) -> None:
        super().__init__()
        self._flops, self.seconds = flops, 0.0
        # torch finds many shapes in Python, slowly, and tiles and chunks repeat the same few calls.
        self._outlines: dict[tuple[Any, str], _Outline | None] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = tree.tensors_in([args, kwargs])
        is_view = operator.is_view or operator is _torch.UNDECLARED_VIEW
        if types or is_view or "empty" in operator.__name__ or any(tensor.is_meta for tensor in given):
            return operator(*args, **kwargs)
        if given and max(tensor.numel() for tensor in given) < _LARGE and not any(map(_is_shape, args)):
            return operator(*args, **kwargs)
        if operator is torch.ops.aten.embedding.default and (last := int(args[1].max())) >= len(args[0]):
            raise ConfigError(
                f"the model looks up position {last:,} in a table of {len(args[0]):,}; use a shorter context"
            )
        call = (operator, repr(tree.map_tensors([args, kwargs], _layout)))
        if call not in self._outlines:
            self._outlines[call] = _outline(operator, args, kwargs)
        if not (outline := self._outlines[call]):
            return operator(*args, **kwargs)
        self.seconds += outline.operations / self._flops
        written = {id(blank): tensor for blank, tensor in zip(outline.given, given, strict=True)}
        return tree.map_tensors(
            outline.result, lambda own: written[id(own)] if id(own) in written else _allocated(own)
        )

    def stopwatch(self, device: torch.device) -> Stopwatch:
        return _CountingStopwatch(self)


def untouched_zeros(like: Tensor) -> Tensor:
    """Return zeros on the CPU, for which the system provides memory only when they are written."""
    if like.numel() < _LARGE or not like.is_contiguous():
        return torch.zeros_like(like, device=_CPU)
    pages = mmap.mmap(-1, like.nbytes, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=like.dtype).view(like.shape).detach()


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def _outline(operator: Any, args: Any, kwargs: dict[str, Any]) -> _Outline | None:
    """Return None if the call has to be computed."""
    blanks = tree.map_tensors([args, kwargs], _on_meta)
    try:
        result = operator(*blanks[0], **blanks[1] | ({"device": "meta"} if "device" in kwargs else {}))
    except (RuntimeError, NotImplementedError):  # it needs the values
        return None
    given, made = tree.tensors_in(blanks), tree.tensors_in(result)
    is_large = any(tensor.numel() >= _LARGE for tensor in (*given, *made))
    if not (is_large and made and all(_may_be_hollow(operator, tensor) for tensor in made)):
        return None
    moved = sum(tensor.nbytes for tensor in (*given, *made))
    operations = max(_operations(operator, args, kwargs, result), _OPERATIONS_A_BYTE * moved)
    return _Outline(given, result, operations)


def _may_be_hollow(operator: Any, result: Tensor) -> bool:
    """An exact stream's integers stand for floats, so they have no values to copy either."""
    is_stream = operator is torch.ops.aten.clone.default and result.dtype == torch.int32 and result.dim() > 2
    return result.is_floating_point() or is_stream


def _is_shape(argument: Any) -> bool:
    return isinstance(argument, list | tuple) and any(
        isinstance(size, int) and size > 64 for size in argument
    )


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _allocated(like: Tensor) -> Tensor:
    tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=_CPU)
    return tensor.zero_() if like.numel() < _LARGE else tensor


def _operations(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> float:
    name = operator.overloadpacket.__name__
    if "scaled_dot_product" in name:  # torch counts only a GPU's, and as if none were causal
        named = _torch.arguments_of(operator, args, kwargs)
        products = (5 if "backward" in name else 2) * (0.5 if named.get("is_causal") else 1)
        return 2 * products * named["query"].numel() * named["key"].shape[-2]  # type: ignore[no-any-return]
    count = flop_registry.get(getattr(torch.ops.aten, name.removesuffix("_"), None))
    return count(*args, **kwargs, out_val=result) if count else 0


class _CountingStopwatch(Stopwatch):
    def __init__(self, hollow: Hollow) -> None:
        super().__init__(_CPU)
        self._hollow = hollow

    def mark(self) -> None:
        self._moments.append(self._hollow.seconds)

    def laps(self) -> list[float]:
        return [end - start + 1e-9 for start, end in pairwise(self._moments)]
