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

from revpipe import _torch
from revpipe.errors import RevpipeWarning
from revpipe.streams.kernels import eager, idle

_FUSED = {"cpu": "cpu", "cuda": "gpu"}
_NAMES = {"cpu": "llvm", "cuda": "triton"}
FLOATS = frozenset({torch.float64, torch.float32, torch.bfloat16, torch.float16})
_DTYPES = FLOATS | {torch.int32}


@cache
def fault(device_type: str) -> str | None:
    """Say why the fused kernels for `cpu` or `cuda` do not work on this machine. It is None if they do."""
    try:
        fused = import_module(f"{__name__}.{_FUSED[device_type]}")
        if _trial(fused, device_type) != _trial(eager, device_type):
            raise ArithmeticError("they gave other bits than torch")
    except Exception as error:  # Triton, for one, needs a C compiler to launch a kernel
        return f"the stream's fused kernels do not run on {device_type} ({type(error).__name__}: {error})"
    return None


@cache
def backend(device_type: str) -> ModuleType:
    """Return the fused kernels for `cpu` or `cuda` if they work on this machine, and else the eager ones."""
    if cause := fault(device_type):
        warnings.warn(
            f"{cause}; torch's operators give the same results more slowly", RevpipeWarning, stacklevel=2
        )
        return eager
    return import_module(f"{__name__}.{_FUSED[device_type]}")


def name(device_type: str) -> str:
    """Return the kernels in use: `llvm`, `triton` or `eager`."""
    return "eager" if backend(device_type) is eager else _NAMES[device_type]


def _trial(kernels: ModuleType, device_type: str) -> list[float]:
    state = torch.arange(-2048, 2048, dtype=torch.int32, device=device_type)
    update, record = state.to(torch.float32) / 8, state.new_zeros(4)
    total, decoded = torch.empty_like(state), torch.empty_like(update)
    kernels.couple(state, update, total, decoded, record, 4.0, False, eager.ORIGINAL)
    return [value for tensor in (total, decoded, record) for value in tensor.tolist()]


def kernels_for(first: Tensor, second: Tensor) -> ModuleType:
    """Return the kernels for a call that reads these two, and writes tensors laid out like the first.

    Fused kernels take addresses, so they get only plain, dense tensors of one size on one device.
    """
    if getattr(_torch.dispatch_mode(), "skips_arithmetic", False):
        return idle
    if not (type(first) is type(second) is Tensor and is_dense(first)):
        return eager
    if second is not first and not (is_dense(second) and second.numel() == first.numel()):
        return eager
    if first.is_cpu and second.is_cpu:
        return backend("cpu")
    return backend("cuda") if first.is_cuda and first.device == second.device else eager


def is_dense(tensor: Tensor, dtypes: frozenset[torch.dtype] = _DTYPES) -> bool:
    """Say whether a fused kernel can take its address.

    An empty tensor has none, and neither has a lazy zero. Under vmap, asking for it raises.
    """
    try:
        return (
            tensor.dtype in dtypes
            and tensor.is_contiguous()
            and tensor.data_ptr() != 0
            and not tensor.is_neg()
        )
    except RuntimeError:
        return False
