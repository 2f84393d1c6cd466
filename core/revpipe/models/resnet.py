"""RevNet (Gomez et al.) and its ordinary twin: up to three stacks with BatchNorm, downsampled between."""

from collections import OrderedDict

from torch import Tensor, nn

from revpipe.errors import ConfigError
from revpipe.models.blocks import regularisers, stack
from revpipe.models.catalog import Architecture


class Convolution(nn.Module):
    """BatchNorm, ReLU and a 3×3 convolution."""

    def __init__(self, before: int, after: int, stride: int = 1) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(before)
        self.convolve = nn.Conv2d(before, after, 3, stride, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.convolve(self.norm(x).relu())


class AveragedHead(nn.Module):
    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels)
        self.classify = nn.Linear(channels, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.classify(self.norm(x).relu().mean((2, 3)))


def resnet(arch: Architecture, channels: int, side: int, classes: int) -> nn.Sequential:
    if arch.branch_chunks > 1:
        raise ConfigError("BatchNorm couples a microbatch's samples, so its branches cannot run in chunks")
    stride = 4 if side > 64 else 1
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        stem=nn.Conv2d(channels, arch.width, 2 * stride + 1, stride, stride)
    )
    levels, width = min(3, arch.depth), arch.width

    def branch(block: int) -> nn.Module:
        return nn.Sequential(Convolution(width, width), Convolution(width, width), regularisers(arch, block))

    for level in range(levels):
        if level:
            layers[f"down{level}"] = Convolution(width * (1 + arch.reversible), 2 * width, stride=2)
            width *= 2
        blocks = range(level * arch.depth // levels, (level + 1) * arch.depth // levels)
        layers[f"level{level}"] = stack(arch, [(branch(i), branch(i)) for i in blocks], dim=1)
    layers["head"] = AveragedHead(width * (1 + arch.reversible), classes)
    return nn.Sequential(layers)
