"""The stream's arithmetic, in one pass over memory a call.

There are two kernels, and `eager.py` defines what they compute. `cpu.py` and `gpu.py` fuse each into one
loop. Scaling by a power of two, rounding and integer sums are exact, so all three give the same bits.
"""

import warnings
from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from revpipe.streams.kernels import eager

_FUSED = {"cpu": "cpu", "cuda": "gpu"}


@cache
def backend(device_type: str) -> ModuleType:
    """The fused kernels of that kind of device if they work on this machine, and else the eager ones."""
    if device_type not in _FUSED:
        return eager
    try:
        fused = import_module(f"{__name__}.{_FUSED[device_type]}")
        if _trial(fused, device_type) != _trial(eager, device_type):
            raise ArithmeticError("they gave other bits than torch")
    except Exception as error:  # Triton, for one, needs a C compiler to launch a kernel
        warnings.warn(
            f"the stream's fused kernels do not run on {device_type} ({type(error).__name__}: {error}); "
            "torch's operators give the same results more slowly",
            stacklevel=2,
        )
        return eager
    return fused


def _trial(kernels: ModuleType, device_type: str) -> list[float]:
    state = torch.arange(-2048, 2048, dtype=torch.int32, device=device_type)
    update, record = state.to(torch.float32) / 8, state.new_zeros(4)
    total, decoded = torch.empty_like(state), torch.empty_like(update)
    kernels.couple(state, update, total, decoded, record, 4.0, False, eager.ORIGINAL)
    return [value for tensor in (total, decoded, record) for value in tensor.tolist()]


def _backend_for(*operands: Tensor | None) -> ModuleType:
    """Fused kernels take addresses, so they get only plain, dense tensors of one size on one device."""
    tensors = [tensor for tensor in operands if tensor is not None]
    size, device = tensors[0].numel(), tensors[0].device
    kernels = backend(device.type)
    try:
        for t in tensors:
            dense = type(t) is Tensor and t.is_contiguous() and t.data_ptr() and not t.is_neg()
            if not (dense and t.dtype in kernels.DTYPES and t.numel() == size and t.device == device):
                return eager
    except RuntimeError:  # under vmap, a tensor has no address
        return eager
    return kernels if size and not torch.jit.is_tracing() else eager


def couple(
    state: Tensor | None,
    update: Tensor | None,
    scale: float,
    *,
    total: Tensor | None = None,
    decoded: Tensor | None = None,
    record: Tensor | None = None,
    subtract: bool = False,
    checksum: int | None = None,
) -> None:
    """See `eager.couple`."""
    kernels = _backend_for(state, update, total, decoded)
    kernels.couple(state, update, total, decoded, record, scale, subtract, checksum)


def add_and_cast(first: Tensor, second: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """See `eager.add_and_cast`, which also serves where the sum is itself differentiated."""
    kernels = _backend_for(first, second)
    fusable = dtype in kernels.DTYPES and not (first.requires_grad or second.requires_grad)
    return (kernels if fusable else eager).add_and_cast(first, second, dtype)
