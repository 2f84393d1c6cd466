"""What is kept of a run's result, to compare its rerun's with.

On one CPU thread every kernel gives the same bits twice, so a digest of the bits will do, and it is quickest.
Elsewhere some kernels sum with atomics and round otherwise in each run. There a projection is kept, which may
differ by a little.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from revpipe.fingerprints import distance, is_dense, projection
from revpipe.streams.kernels import backend, eager

Fingerprint = int | Tensor


def fingerprinter(device: torch.device) -> Callable[[Tensor], Fingerprint]:
    if device.type != "cpu" or torch.get_num_threads() > 1 or (kernels := backend("cpu")) is eager:
        return _projected
    digest = kernels.digest

    def digested(tensor: Tensor) -> Fingerprint:
        try:
            if (
                type(tensor) is Tensor
                and tensor.is_cpu
                and tensor.is_contiguous()
                and (address := tensor.data_ptr())
            ):
                return digest(address, tensor.nbytes)  # type: ignore[no-any-return]
        except RuntimeError:  # it is sparse, say
            pass
        return _projected(tensor)

    return digested


def _projected(tensor: Tensor) -> Fingerprint:
    return projection(tensor) if is_dense(tensor) else 0


def excess(first: Fingerprint, second: Fingerprint, autocast: bool) -> Tensor | None:
    """Return their difference in multiples of what rounding explains, or None if it is zero."""
    if isinstance(first, int) or isinstance(second, int) or first.shape != second.shape:
        return None if type(first) is type(second) is int and first == second else torch.tensor(2.0)
    if first.is_cpu and first.equal(second):
        return None
    coarse = autocast or first.itemsize < 4
    return distance(first, second) / (1e-5 if first.is_cpu else 1e-2 if coarse else 1e-3)
