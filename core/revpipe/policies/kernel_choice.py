"""The switches by which torch picks its kernels, so that a rerun takes those of the first run.

A pipeline runs both within one call and on one thread, and needs none of this. A sequence on its own is
rerun later, when the caller may have left a context such as `sdpa_kernel`, and on autograd's own thread.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.backends import cuda, cudnn

from revpipe import _torch

_Switch = tuple[Callable[[], Any], Callable[[Any], Any]]  # how to read it, and how to set it


def _attribute(owner: Any, name: str) -> _Switch:
    return partial(getattr, owner, name), partial(setattr, owner, name)


_SWITCHES: dict[str, _Switch] = {
    "flash attention": (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    "efficient attention": (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    "cuDNN attention": (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    "plain attention": (cuda.math_sdp_enabled, cuda.enable_math_sdp),
    "order of attentions": _torch.attention_order,
    "cuDNN": _attribute(cudnn, "enabled"),
    "timed convolutions": _attribute(cudnn, "benchmark"),
    "deterministic convolutions": _attribute(cudnn, "deterministic"),
    "precision of convolutions": _attribute(cudnn.conv, "fp32_precision"),  # type: ignore[attr-defined]
    "precision of products": _attribute(cuda.matmul, "fp32_precision"),
    "oneDNN": _attribute(torch.backends.mkldnn, "enabled"),
    "determinism": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
}


class KernelChoice:
    """The switches as they stand now, except that cuDNN may not choose convolutions by timing them.

    Each thread times them for itself, and may find another to be the fastest. cuDNN's deterministic choices
    are remembered apart, so asking for those also avoids the ones that this thread has already timed.
    """

    def __init__(self) -> None:
        self._values = {name: read() for name, (read, _) in _SWITCHES.items()}
        if self._values["timed convolutions"]:
            self._values |= {"timed convolutions": False, "deterministic convolutions": True}

    @contextmanager
    def applied(self) -> Iterator[None]:
        changed = []
        for name, (read, write) in _SWITCHES.items():
            if (outside := read()) != self._values[name]:
                changed.append((write, outside))
                write(self._values[name])
        try:
            yield
        finally:
            for write, outside in changed:
                write(outside)
