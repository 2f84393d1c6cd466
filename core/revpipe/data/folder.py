"""Class folders of images, laid out like ImageNet: `train/CLASS/FILE` and `val/CLASS/FILE`."""

import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFile
from torch import Tensor

from revpipe.data.augment import centre_crop, training_view
from revpipe.data.dataset import Split, sha256
from revpipe.data.walk import Skipped, files_below, visible
from revpipe.errors import ConfigError

_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".gif")
_MEAN, _DEVIATION = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


def _is_image(file: str) -> bool:
    """One with a usual name is taken on trust, and named if it turns out to be damaged."""
    if file.lower().endswith(_SUFFIXES):
        return True
    try:
        with Image.open(file) as image:
            # Pillow knows these formats, but needs another program to decode them.
            return not (isinstance(image, ImageFile.StubImageFile) or image.format in ("EPS", "MPEG"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return False


def _classes(folder: Path, skipped: Skipped) -> dict[str, list[bytes]]:
    """Each class folder's images, by their paths from `folder`. A folder without any is no class."""
    classes: dict[str, list[bytes]] = {}
    for entry in visible(folder):
        if not entry.is_dir():
            skipped.add("file(s) outside the class folders", entry.path)
            continue
        for file in files_below(entry.path, skipped):
            if _is_image(file):
                classes.setdefault(entry.name, []).append(os.fsencode(entry.name + file[len(entry.path) :]))
            else:
                skipped.add("file(s) that are no images", file)
        if entry.name not in classes:
            skipped.add("folder(s) without images", entry.path)
    if not classes:
        raise ConfigError(f"{folder} has no images in class folders")
    return classes


class ImageFolder:
    def __init__(self, root: Path, side: int) -> None:
        held_out = next(
            (root / name for name in ("val", "validation", "test") if (root / name).is_dir()), None
        )
        if not (root / "train").is_dir() or held_out is None:
            raise ConfigError(
                f"{root} must hold the folders train and val, each with a folder for every class"
            )
        self._folders: dict[Split, Path] = {"train": root / "train", "test": held_out}
        skipped = Skipped()
        found = {split: _classes(folder, skipped) for split, folder in self._folders.items()}
        labels = {name: label for label, name in enumerate(found["train"])}
        self.shape, self.classes, self.skipped = (3, side, side), len(labels), skipped.messages()
        if unknown := found["test"].keys() - labels.keys():
            raise ConfigError(
                f"{held_out / min(unknown)} is not one of the classes with images in {root / 'train'}"
            )
        # Arrays, not lists: forked workers would each copy a million strings by touching them.
        self._files: dict[Split, np.ndarray] = {}
        self._labels: dict[Split, np.ndarray] = {}
        for split, classes in found.items():
            self._files[split] = np.array([file for files in classes.values() for file in files])
            own = np.array([labels[name] for name in classes], np.int64)
            self._labels[split] = own.repeat([len(files) for files in classes.values()])
        self.digest = sha256(*(files.tobytes() for files in self._files.values()))  # of the names alone

    def size(self, split: Split) -> int:
        return len(self._files[split])

    def targets(self, split: Split, indices: np.ndarray) -> Tensor:
        return torch.from_numpy(self._labels[split][indices])

    def inputs(self, split: Split, indices: np.ndarray, keys: list[tuple[int, int]] | None) -> Tensor:
        side, views = self.shape[1], []
        for place, index in enumerate(indices):
            image = _decoded(self._folders[split] / os.fsdecode(self._files[split][index]))
            view = (
                training_view(image, side, np.random.default_rng(keys[place]))
                if keys
                else centre_crop(image, side)
            )
            views.append(np.asarray(view))
        pixels = (torch.from_numpy(np.stack(views)).float() - torch.tensor(_MEAN)) / torch.tensor(_DEVIATION)
        return pixels.permute(0, 3, 1, 2).contiguous()


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Converting would clip deeper pixels to white, and take floats from 0 to 1 for black."""
    pixels = np.asarray(image)
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PPM", "PNG")):
        return Image.fromarray((pixels >> 8).astype(np.uint8))
    low, high = pixels.min(), pixels.max()
    if image.mode == "F" and -0.1 <= low <= high <= 1.1:  # resampling overshoots a little
        return Image.fromarray((pixels.clip(0, 1) * 255).round().astype(np.uint8))
    if not 0 <= low <= high <= 255 or (high < 16 and (pixels % 1).any()):
        raise ValueError(f"its values run from {low} to {high}; save it with 8 or 16 bits")
    return image


def _without_alpha(image: Image.Image) -> Image.Image:
    """Alpha is dropped, as is usual, unless it is all that the image has: a drawing on a clear ground."""
    colour = image.convert("RGB")
    if not image.has_transparency_data or colour.getcolors(1) is None:
        return colour
    if len((drawing := image.convert("RGBA")).getcolors(256) or ()) == 1:
        return colour
    ground = Image.new("RGBA", image.size, "white" if np.asarray(colour).mean() < 128 else "black")
    return Image.alpha_composite(ground, drawing).convert("RGB")


def _decoded(file: Path) -> Image.Image:
    """By content, not by name: ImageNet has grey and CMYK files, and a PNG called .JPEG."""
    try:
        with Image.open(file) as image:
            return _without_alpha(_in_eight_bits(image) if image.mode[0] in "IF" else image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ConfigError(f"cannot decode the image {file}: {error}") from None
