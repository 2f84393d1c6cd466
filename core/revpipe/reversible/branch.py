"""The half step, the unit of all reversible work: (a, b) becomes (b, a + branch(b)).

Two of them make a block. A branch that treats the slices of one dimension independently can run in
chunks, so that only one chunk's activations are alive when it is rebuilt.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from revpipe import tree
from revpipe.errors import ConfigError
from revpipe.reversible.side import Call, call


@dataclass(frozen=True)
class Branch:
    module: nn.Module
    name: str
    chunks: int = 1
    chunk_dim: int = 0
    call: Call = call

    def pieces(self, whole: Tensor) -> tuple[Tensor, ...]:
        """Views of the chunks."""
        return (whole,) if self.chunks == 1 else whole.chunk(self.chunks, self.chunk_dim)

    def joined(self, pieces: list[Tensor]) -> Tensor:
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, self.chunk_dim)

    def side_piece(self, side: Mapping[str, Any], index: int) -> Mapping[str, Any]:
        """Side inputs are per sample, so they follow chunks of the batch and no others."""
        if self.chunks == 1 or self.chunk_dim != 0:
            return side
        return tree.map_tensors(dict(side), lambda t: self.pieces(t)[index] if t.dim() else t)

    def __call__(self, value: Tensor, side: Mapping[str, Any]) -> Tensor:
        shape = value.shape
        update = self.call(self.module, value, side)
        if not isinstance(update, Tensor) or update.shape != shape:
            gave = tuple(update.shape) if isinstance(update, Tensor) else f"a {type(update).__name__}"
            raise ConfigError(f"{self.name} must keep its input's shape {tuple(shape)}, but gave {gave}")
        return update


def check_stream_input(value: object, name: str) -> Tensor:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        gave = value.dtype if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise ConfigError(f"{name} takes one floating-point tensor, not {gave}; pass the rest as side inputs")
    return value
