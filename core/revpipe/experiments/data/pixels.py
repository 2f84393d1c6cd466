"""Decoded images on their way to the device, as bytes.

As floats, an ImageNet batch of 1,024 is 617 MB, and the loader has one thread to copy it into pinned memory.
So the bytes travel, and the device does the arithmetic.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from revpipe import tree

_MEAN_AND_DEVIATION = torch.tensor([[123.675, 116.28, 103.53], [58.395, 57.12, 57.375]], device="cpu")


class Pixels(NamedTuple):
    images: Tensor  # samples × channels × rows × columns, in uint8
    erased: list[tuple[int, int, int, int, int]]  # each rectangle's sample, top, left, height and width
    noise: Tensor  # the values of those rectangles, one after another

    def normalised(self, device: torch.device) -> Tensor:
        """Return the images as the model takes them."""
        pixels, noise, (mean, deviation) = tree.to_device(
            (self.images, self.noise, _MEAN_AND_DEVIATION.view(2, 3, 1, 1)), device
        )
        images = pixels.float().sub_(mean).div_(deviation)
        pieces = noise.split([3 * height * width for *_, height, width in self.erased])
        for (sample, top, left, height, width), piece in zip(self.erased, pieces, strict=True):
            images[sample, :, top : top + height, left : left + width] = piece.view(3, height, width)
        return images
