"""A model spec: revpipe --model=examples.own_spec:sorter. docs/own-experiment.md explains it.

The model reads a row of digits and writes them in ascending order.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from revpipe import ReversibleBlock, ReversibleSequence
from revpipe.models.spec import ModelSpec


class Mix(nn.Module):
    """An MLP across the positions (dim 1) or the channels (dim 2). The block adds the skip connection."""

    def __init__(self, length: int, width: int, dim: int) -> None:
        super().__init__()
        size, self.dim = (length, width)[dim - 1], dim
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(size, 4 * size), nn.GELU(), nn.Linear(4 * size, size))
        nn.init.normal_(self.mlp[2].weight, std=0.02)

    def forward(self, x: Tensor) -> Tensor:
        return self.mlp(self.norm(x).transpose(self.dim, 2)).transpose(self.dim, 2)


def sorter(settings) -> ModelSpec:
    depth, width, length = settings.depth or 4, settings.width or 64, settings.context

    def model() -> nn.Module:
        blocks = [ReversibleBlock(Mix(length, width, 1), Mix(length, width, 2)) for _ in range(depth)]
        body = ReversibleSequence(blocks, stream=settings.stream)
        return nn.Sequential(nn.Embedding(10, width), body, nn.Linear(2 * width, 10))  # two streams come out

    def loss_fn(logits: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(logits.flatten(0, 1), target.flatten())

    digits = torch.randint(10, (20_000, length), generator=torch.Generator().manual_seed(0))
    data = TensorDataset(digits, digits.sort().values)
    return ModelSpec(model=model, data=data, loss_fn=loss_fn, score="accuracy", sizes={"width": width})
