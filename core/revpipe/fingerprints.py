"""A few numbers that stand for a tensor, so that two can be compared without keeping or sending either.

They are computed where the tensor is, and nothing here waits for a GPU.
"""

from functools import lru_cache

import torch
from torch import Tensor

from revpipe.tree import without_repeats

_WIDTH = 64
_FLOATS = frozenset({torch.float64, torch.float32, torch.bfloat16, torch.float16})
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_dense(tensor: Tensor) -> bool:
    """Say whether its values lie in plain memory."""
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return plain and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


def _real(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def projection(tensor: Tensor) -> Tensor:
    """Return weighted sums of the elements.

    Two tensors' projections are about as far apart as the tensors are.
    """
    if not (tensor.dtype in _FLOATS and tensor.is_contiguous()):
        real = _real(without_repeats(tensor))
        tensor = (real if real.dtype in _FLOATS else real.float()).contiguous()
    elif tensor.requires_grad:
        tensor = tensor.data
    length, rest = divmod(tensor.numel(), _WIDTH)
    if not length:
        return tensor.flatten().clone()
    table, weights = (
        tensor.as_strided((_WIDTH, length), (length, 1)),
        _weights(length, tensor.dtype, tensor.device),
    )
    # With `out`, a GPU's autocast leaves the product alone.
    sums = (
        torch.mv(table, weights) if tensor.is_cpu else torch.mv(table, weights, out=table.new_empty(_WIDTH))
    )
    if rest:  # fewer than there are sums
        sums[:rest] += tensor.flatten()[-rest:]
    return sums


@lru_cache(maxsize=32)
def _weights(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """They have no period, so that elements cannot change places unseen."""
    with torch.inference_mode(False):
        return torch.arange(1.0, length + 1, device=device).sin_().mul_(length**-0.5).to(dtype)


def distance(first: Tensor, second: Tensor) -> Tensor:
    """Return their distance relative to the first's size. NaNs and infinities count as zeros."""
    first, second = (t.double().nan_to_num(0.0, 0.0, 0.0) for t in (first, second))
    return torch.dist(first, second) / first.norm().clamp_(min=1e-300)


def as_integers(tensor: Tensor) -> Tensor:
    """Return a view of the elements' bits."""
    return tensor.view(_INTEGERS[tensor.itemsize])


def checksum(tensor: Tensor) -> Tensor:
    """Return the wrapping sum of the elements' bits, which is the same on any device."""
    bits = as_integers(_real(tensor))
    return bits.sum().remainder_(2**31 - 1).int() if bits.itemsize == 8 else bits.sum(dtype=torch.int32)


def sample(tensor: Tensor) -> Tensor:
    """Return some evenly spaced elements."""
    real = _real(tensor)
    step = (real.numel() // _WIDTH) | 1
    if 0 in real.stride():  # it is expanded, and flattening would copy it at its full size
        return real.take(torch.arange(0, real.numel(), step, device=real.device))
    return real.reshape(-1)[::step]
