"""Class folders of images, laid out like ImageNet: `train/CLASS/FILE` and `val/CLASS/FILE`.

A class has every image that Pillow opens, in subfolders too. Photos are turned upright, pixels of 16 bits or
floats are scaled to 8 bits, and the alpha channel is dropped unless it alone holds the picture.

One rank lists the files for all that were given the same path. If that path is a copy on each node, a file
that one copy lacks ends the run when it is first read.
"""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFile, ImageOps
from torch import Tensor

from revpipe.errors import ConfigError
from revpipe.experiments.data.augment import Recipe, centre_crop, erasure, training_view
from revpipe.experiments.data.dataset import Split, sha256
from revpipe.experiments.data.pixels import Pixels
from revpipe.experiments.data.splits import splits
from revpipe.experiments.data.walk import Skipped, files_below, visible

_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".gif")
_SPOTS = 128  # the files of each split whose contents a resume compares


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
    """Return each class folder's images, by their paths from `folder`. A folder without any is no class."""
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


def _flat_classes(folder: Path, names: dict[str, str], skipped: Skipped) -> dict[str, list[bytes]]:
    """Return the images by class, in the order that they would have in class folders."""
    classes: dict[str, list[bytes]] = {}
    for entry in visible(folder):
        if not _is_image(entry.path):
            skipped.add("file(s) that are no images", entry.path)
        elif name := names.get(Path(entry.name).stem):
            classes.setdefault(name, []).append(os.fsencode(entry.name))
        else:
            raise ConfigError(f"{entry.path} is not in the list of validation images and their classes")
    if not classes:
        raise ConfigError(f"{folder} has no images")
    return dict(sorted(classes.items()))


@dataclass(frozen=True)
class Listing:
    """The files of both splits, and their classes. ImageNet has 1.3 million, so a launch lists them once.

    They are arrays and not lists, since forked workers would each copy a million strings by touching them.
    """

    folders: dict[Split, Path]
    files: dict[Split, np.ndarray]
    labels: dict[Split, np.ndarray]
    classes: int
    skipped: tuple[str, ...]
    digest: str  # of the names alone

    @staticmethod
    def of(root: Path) -> "Listing":
        (train, held_out, names), skipped = splits(root), Skipped()
        found: dict[Split, dict[str, list[bytes]]] = {
            "train": _classes(train, skipped),
            "test": _classes(held_out, skipped) if names is None else _flat_classes(held_out, names, skipped),
        }
        numbers = {name: label for label, name in enumerate(found["train"])}
        if unknown := found["test"].keys() - numbers.keys():
            raise ConfigError(f"{held_out / min(unknown)} is not one of the classes with images in {train}")
        files, labels = {}, {}
        for split, classes in found.items():
            files[split] = np.array([file for own in classes.values() for file in own])
            each = np.array([numbers[name] for name in classes], np.int64)
            labels[split] = each.repeat([len(own) for own in classes.values()])
        digest = sha256(*(own.tobytes() for own in files.values()))
        folders: dict[Split, Path] = {"train": train, "test": held_out}
        return Listing(folders, files, labels, len(numbers), skipped.messages(), digest)


class ImageFolder:
    """`source` is the folder, or its listing if that is at hand."""

    may_be_sorted = True

    def __init__(self, source: Path | Listing, side: int, recipe: Recipe | None = None) -> None:
        self._listing = listing = source if isinstance(source, Listing) else Listing.of(source)
        self._recipe, self.shape = recipe or Recipe(), (3, side, side)
        self.classes, self.skipped, self.digest = listing.classes, listing.skipped, listing.digest

    def size(self, split: Split) -> int:
        return len(self._listing.files[split])

    def spot_digest(self) -> str:
        """Return one of the contents of a few files, spread over both splits."""
        listing, digests = self._listing, []
        for split, files in listing.files.items():
            for name in files[np.unique(np.linspace(0, len(files) - 1, _SPOTS).astype(int))]:
                file = listing.folders[split] / os.fsdecode(name)
                try:
                    digests.append(sha256(file.read_bytes()))
                except OSError as error:
                    raise ConfigError(f"cannot read the image {file}: {error.strerror}") from None
        return sha256("".join(digests).encode())

    def targets(self, split: Split, indices: np.ndarray) -> Tensor:
        return torch.from_numpy(self._listing.labels[split][indices])

    def inputs(self, split: Split, indices: np.ndarray, keys: list[tuple[int, int]] | None) -> Pixels:
        side, images = self.shape[1], np.empty((len(indices), *self.shape), np.uint8)
        erased, noises = [], [np.empty(0, np.float32)]
        for place, index in enumerate(indices):
            image = _decoded(self._listing.folders[split] / os.fsdecode(self._listing.files[split][index]))
            rng = np.random.default_rng(keys[place]) if keys else None
            view = training_view(image, side, self._recipe, rng) if rng else centre_crop(image, side)
            images[place] = np.asarray(view).transpose(2, 0, 1)
            if rng and rng.random() < self._recipe.erasing and (rectangle := erasure(3, side, rng)):
                top, left, noise = rectangle
                erased.append((place, top, left, noise.shape[1], noise.shape[2]))
                noises.append(noise.ravel())
        return Pixels(torch.from_numpy(images), erased, torch.from_numpy(np.concatenate(noises)))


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
    """Decode an image by its content, since ImageNet has grey and CMYK files, and a PNG called .JPEG."""
    try:
        with Image.open(file) as image:
            ImageOps.exif_transpose(image, in_place=True)  # a camera stores a photo on its side
            return _without_alpha(_in_eight_bits(image) if image.mode[0] in "IF" else image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ConfigError(f"cannot decode the image {file}: {error}") from None
