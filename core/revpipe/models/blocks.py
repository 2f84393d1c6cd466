"""Transformer branches, and the two ways of stacking pairs of branches."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revpipe.models.catalog import Architecture
from revpipe.reversible.modules import ReversibleBlock, ReversibleSequence


class DropPath(nn.Module):
    """It drops a branch's whole output for a random share of the samples."""

    keep: Tensor

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        # A tensor, so that blocks with different rates share one compiled graph.
        self.register_buffer("keep", torch.tensor(1 - rate), persistent=False)

    def reset_parameters(self) -> None:
        self.keep.fill_(1 - self.rate)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        kept = torch.rand(len(x), *[1] * (x.dim() - 1), device=x.device) < self.keep
        return x * (kept / self.keep).to(x.dtype)


def regularisers(arch: Architecture, block: int) -> nn.Module:
    drop_path = arch.drop_path * block / max(arch.depth - 1, 1)
    layers = [
        *([nn.Dropout(arch.dropout)] if arch.dropout else []),
        *([DropPath(drop_path)] if drop_path else []),
    ]
    return nn.Sequential(*layers) if layers else nn.Identity()


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, causal: bool, drop: nn.Module) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.drop = drop

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).unbind(2)
        query, key, value = (part.transpose(1, 2) for part in parts)
        return self.drop(self.out(self.mixed(query, key, value).transpose(1, 2).flatten(2)))

    def mixed(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(query, key, value, is_causal=self.causal)


class Mlp(nn.Module):
    def __init__(self, width: int, drop: nn.Module) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)
        self.drop = drop

    def forward(self, x: Tensor) -> Tensor:
        return self.drop(self.down(F.gelu(self.up(self.norm(x)))))


class ResidualBlock(nn.Module):
    """The ordinary twin of a ReversibleBlock: the same branches on one stream."""

    def __init__(self, f: nn.Module, g: nn.Module) -> None:
        super().__init__()
        self.f, self.g = f, g

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.f(x)
        return x + self.g(x)


def stack(arch: Architecture, pairs: Sequence[tuple[nn.Module, nn.Module]], dim: int = -1) -> nn.Module:
    """Return the blocks. A reversible stack's output is twice as wide along `dim`."""
    if not arch.reversible:
        return nn.Sequential(*(ResidualBlock(f, g) for f, g in pairs))
    blocks = [ReversibleBlock(f, g, chunks=arch.branch_chunks) for f, g in pairs]
    return ReversibleSequence(blocks, stream=arch.stream, dim=dim, fraction_bits=arch.fraction_bits)


def transformer(arch: Architecture, causal: bool) -> nn.Module:
    pairs = [
        (
            Attention(arch.width, arch.heads, causal, regularisers(arch, i)),
            Mlp(arch.width, regularisers(arch, i)),
        )
        for i in range(arch.depth)
    ]
    return stack(arch, pairs)
