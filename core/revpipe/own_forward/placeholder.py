"""A tensor with a shape, a type and a device, but no values."""

from typing import Any

import torch
from torch import Tensor

from revpipe import _torch, tree
from revpipe.errors import ConfigError

HIDDEN = (
    "the model's forward passes a tensor where revpipe cannot follow it, such as into a closure, a scripted "
    "function, a buffer or an attribute of a block; update a buffer with copy_, and pass any other tensor as "
    "an argument, in a tuple, list, dict or dataclass"
)
BETWEEN_REVERSIBLE_BLOCKS = (
    "the model's forward uses what one of its reversible blocks returns, but between them there are two "
    "streams and no one hidden state; it may only hand that to the next block"
)


class Placeholder(Tensor):
    """Computing with it raises `complaint`. While `lenient[0]` holds, it gives other placeholders."""

    __torch_function__ = _torch.no_torch_function  # type: ignore[assignment]

    complaint: str
    lenient: list[bool]

    @staticmethod
    def like(
        shape: Any, dtype: torch.dtype, device: torch.device, complaint: str, lenient: list[bool]
    ) -> "Placeholder":
        made = _torch.without_storage(Placeholder, shape, dtype=dtype, device=device)
        made.complaint, made.lenient = complaint, lenient
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        given = [args, kwargs or {}]
        own = next(tensor for tensor in tree.tensors_in(given) if isinstance(tensor, Placeholder))
        if own.lenient[0]:
            args, kwargs = tree.map_tensors(
                given, lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta")
            )
            try:
                result = func(*args, **kwargs)
            except (RuntimeError, NotImplementedError):  # it needs the values
                raise ConfigError(own.complaint) from None
            return tree.map_tensors(
                result, lambda t: Placeholder.like(t.shape, t.dtype, own.device, own.complaint, own.lenient)
            )
        raise ConfigError(own.complaint)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Placeholder({tuple(self.shape)}, {self.dtype})"
