"""Runs a model that is too large for this machine, by leaving out its arithmetic.

In a *hollow* run, an operation on large floats only allocates its result. The allocator counts that memory as
usual, but nothing touches it, so the system never has to provide it. Small tensors and integers are computed,
so that the model's own code still takes its usual way. The work that was left out is counted, and stands for
the time.
"""

from itertools import pairwise
from typing import Any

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


class Hollow(TorchDispatchMode):
    """`seconds` is what the work so far would take on a device with that many operations a second."""

    skips_arithmetic = True

    def __init__(self, flops: float) -> None:
        super().__init__()
        self._flops, self.seconds = flops, 0.0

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
        blanks = tree.map_tensors([args, kwargs], _on_meta)
        try:
            shapes = operator(*blanks[0], **blanks[1] | ({"device": "meta"} if "device" in kwargs else {}))
        except (RuntimeError, NotImplementedError):  # it needs the values
            return operator(*args, **kwargs)
        made = tree.tensors_in(shapes)
        is_large = any(tensor.numel() >= _LARGE for tensor in (*given, *made))
        if not (is_large and made and all(tensor.is_floating_point() for tensor in made)):
            return operator(*args, **kwargs)
        moved = sum(tensor.nbytes for tensor in (*given, *made))
        self.seconds += (
            max(_operations(operator, args, kwargs, shapes), _OPERATIONS_A_BYTE * moved) / self._flops
        )
        written = {id(blank): tensor for blank, tensor in zip(tree.tensors_in(blanks), given, strict=True)}
        return tree.map_tensors(
            shapes, lambda own: written[id(own)] if id(own) in written else _allocated(own)
        )

    def stopwatch(self, device: torch.device) -> Stopwatch:
        return _CountingStopwatch(self)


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
