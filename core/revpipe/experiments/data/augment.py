"""The usual ImageNet augmentation, drawn from generators that the caller seeds."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageEnhance, ImageOps

_BICUBIC, _GREY = Image.Resampling.BICUBIC, (124, 116, 104)


class Recipe(NamedTuple):
    magnitude: float = 9.0  # RandAugment's, out of 10
    operations: int = 2  # RandAugment's draws, each of which is applied half the time
    erasing: float = 0.0  # the share of images in which a rectangle is erased


def _affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, _BICUBIC, fillcolor=_GREY)


# RandAugment's operations, at a strength between −1 and 1.
_OPERATIONS: tuple[Callable[[Image.Image, float], Image.Image], ...] = (
    lambda image, s: ImageOps.autocontrast(image),
    lambda image, s: ImageOps.equalize(image),
    lambda image, s: ImageOps.posterize(image, 8 - round(4 * abs(s))),
    lambda image, s: ImageOps.solarize(image, round(256 * (1 - abs(s)))),
    lambda image, s: ImageEnhance.Color(image).enhance(1 + 0.9 * s),
    lambda image, s: ImageEnhance.Contrast(image).enhance(1 + 0.9 * s),
    lambda image, s: ImageEnhance.Brightness(image).enhance(1 + 0.9 * s),
    lambda image, s: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * s),
    lambda image, s: image.rotate(30 * s, _BICUBIC, fillcolor=_GREY),
    lambda image, s: _affine(image, 1, 0.3 * s, 0, 0, 1, 0),
    lambda image, s: _affine(image, 1, 0, 0, 0.3 * s, 1, 0),
    lambda image, s: _affine(image, 1, 0, 0.45 * s * image.width, 0, 1, 0),
    lambda image, s: _affine(image, 1, 0, 0, 0, 1, 0.45 * s * image.height),
)


def centre_crop(image: Image.Image, side: int, share: float = 0.875) -> Image.Image:
    half, x, y = share * min(image.size) / 2, image.width / 2, image.height / 2
    return image.resize((side, side), _BICUBIC, (x - half, y - half, x + half, y + half))


def training_view(image: Image.Image, side: int, recipe: Recipe, rng: Generator) -> Image.Image:
    """Return a random crop of 8 to 100% of the area, a flip, and RandAugment."""
    for _ in range(10):
        area, aspect = rng.uniform(0.08, 1) * image.width * image.height, (4 / 3) ** rng.uniform(-1, 1)
        width, height = math.sqrt(area * aspect), math.sqrt(area / aspect)
        if width <= image.width and height <= image.height:
            x, y = rng.uniform(0, image.width - width), rng.uniform(0, image.height - height)
            box = (x, y, min(x + width, image.width), min(y + height, image.height))
            view = image.resize((side, side), _BICUBIC, box)
            break
    else:
        view = centre_crop(image, side, share=1.0)
    if rng.random() < 0.5:
        view = ImageOps.mirror(view)
    for operation in rng.integers(len(_OPERATIONS), size=recipe.operations):
        if rng.random() < 0.5:
            strength = min(max(rng.normal(recipe.magnitude / 10, 0.05), 0.0), 1.0)
            view = _OPERATIONS[operation](view, strength * float(rng.choice((-1, 1))))
    return view


def erasure(channels: int, side: int, rng: Generator) -> tuple[int, int, np.ndarray] | None:
    """Draw a rectangle of 2 to 33% of an image (Zhong et al.), and return its top, its left and its noise."""
    for _ in range(10):
        area, aspect = rng.uniform(0.02, 1 / 3) * side**2, 0.3 ** rng.uniform(-1, 1)
        height, width = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if max(height, width) < side:
            top, left = rng.integers(side - height + 1), rng.integers(side - width + 1)
            return int(top), int(left), rng.standard_normal((channels, height, width), np.float32)
    return None
