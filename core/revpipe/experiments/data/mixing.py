"""Mixup and CutMix, which blend each sample with its mirror in the microbatch."""

import math
from dataclasses import dataclass

import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor


@dataclass(frozen=True)
class Mix:
    """One microbatch's draw. The labels need no images, so the last rank decodes none."""

    own: float  # each sample's share of its blend
    patch: tuple[slice, slice] | None  # the rows and columns that CutMix pastes

    @staticmethod
    def drawn(side: int, mixup: float, cutmix: float, rng: Generator) -> "Mix":
        pasting = cutmix > 0 and (mixup == 0 or rng.random() < 0.5)
        alpha = cutmix if pasting else mixup
        own = float(rng.beta(alpha, alpha))
        if not pasting:
            return Mix(own, None)
        length = round(side * math.sqrt(1 - own))
        rows, columns = (slice(start, start + length) for start in rng.integers(side - length + 1, size=2))
        return Mix(1 - (length / side) ** 2, (rows, columns))

    def images(self, images: Tensor) -> Tensor:
        """Return the blend. It may overwrite `images`."""
        if self.patch is None:
            return images.flip(0).lerp_(images, self.own)
        images[..., *self.patch] = images[..., *self.patch].flip(0)
        return images

    def labels(self, labels: Tensor, classes: int) -> Tensor:
        soft = F.one_hot(labels, classes).float()
        return self.own * soft + (1 - self.own) * soft.flip(0)
