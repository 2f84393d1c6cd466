"""The Vision Transformer, and RevViT (Mangalam et al., "Reversible Vision Transformers")."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from revpipe.errors import ConfigError
from revpipe.models.blocks import transformer
from revpipe.models.catalog import Architecture


class PatchEmbedding(nn.Module):
    def __init__(self, channels: int, side: int, patch: int, width: int) -> None:
        super().__init__()
        self.patch = patch
        self.project = nn.Linear(channels * patch**2, width)
        self.position = nn.Parameter(torch.empty((side // patch) ** 2, width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.position, std=0.2)

    def forward(self, images: Tensor) -> Tensor:
        grid = images.unflatten(3, (-1, self.patch)).unflatten(2, (-1, self.patch))
        patches = grid.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)
        return self.project(patches) + self.position


class PooledHead(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.classify = nn.Linear(width, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.classify(self.norm(tokens.mean(1)))


def vit(arch: Architecture, channels: int, side: int, classes: int) -> nn.Sequential:
    patch = arch.patch_for(side)
    if side % patch:
        raise ConfigError(f"patches of {patch} pixels do not tile images of {side}")
    return nn.Sequential(
        OrderedDict(
            embedding=PatchEmbedding(channels, side, patch, arch.width),
            body=transformer(arch, causal=False),
            head=PooledHead(arch.width * (1 + arch.reversible), classes),
        )
    )
