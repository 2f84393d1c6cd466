"""A Llama, reversible or ordinary: RMSNorm, rotary positions, grouped queries and a gated MLP.

It has no table of positions, so one model takes any context.
"""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revpipe.models.blocks import regularisers, stack
from revpipe.models.catalog import Architecture
from revpipe.models.gpt import TokenHead

ROTARY_BASE, NORM_EPSILON = 500_000.0, 1e-5  # Llama 3's
_INITIAL_STD = 0.02


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=_INITIAL_STD)


def _rotations(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cosines and sines for heads of shape `[batch, heads, positions, channels]`."""
    positions, channels = x.shape[-2:]
    frequencies = ROTARY_BASE ** (torch.arange(0, channels, 2, device=x.device) / -channels)
    angles = torch.arange(positions, device=x.device)[:, None] * frequencies
    return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class RotaryAttention(nn.Module):
    def __init__(self, arch: Architecture, drop: nn.Module) -> None:
        super().__init__()
        self.head_width, self.is_grouped = arch.width // arch.heads, arch.queries_per_key > 1
        self.norm = nn.RMSNorm(arch.width, NORM_EPSILON)
        self.query = nn.Linear(arch.width, arch.width, bias=False)
        self.key = nn.Linear(arch.width, arch.width // arch.queries_per_key, bias=False)
        self.value = nn.Linear(arch.width, arch.width // arch.queries_per_key, bias=False)
        self.out = nn.Linear(arch.width, arch.width, bias=False)
        self.drop = drop

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        query, key, value = (
            linear(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for linear in (self.query, self.key, self.value)
        )
        cos, sin = _rotations(query)
        query, key = _rotated(query, cos, sin), _rotated(key, cos, sin)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=self.is_grouped)
        return self.drop(self.out(mixed.transpose(1, 2).flatten(2)))


class GatedMlp(nn.Module):
    def __init__(self, arch: Architecture, drop: nn.Module) -> None:
        super().__init__()
        inner = round(arch.mlp_ratio * arch.width)
        self.norm = nn.RMSNorm(arch.width, NORM_EPSILON)
        self.gate = nn.Linear(arch.width, inner, bias=False)
        self.up = nn.Linear(arch.width, inner, bias=False)
        self.down = nn.Linear(inner, arch.width, bias=False)
        self.drop = drop

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        return self.drop(self.down(F.silu(self.gate(x)) * self.up(x)))


def llama(arch: Architecture, vocabulary: int) -> nn.Sequential:
    pairs = [
        (RotaryAttention(arch, regularisers(arch, block)), GatedMlp(arch, regularisers(arch, block)))
        for block in range(arch.depth)
    ]
    embedding = Embedding(vocabulary, arch.width)
    head = TokenHead(nn.RMSNorm(arch.width, NORM_EPSILON), arch.width, vocabulary)
    if arch.tied:
        head.logits.weight = embedding.weight
    return nn.Sequential(OrderedDict(embedding=embedding, body=stack(arch, pairs), head=head))
