"""Class folders of images, laid out like ImageNet: `train/CLASS/FILE` and `val/CLASS/FILE`."""

import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from revpipe.data.augment import centre_crop, training_view
from revpipe.data.dataset import Split, sha256
from revpipe.errors import ConfigError

_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".gif")
_MEAN, _DEVIATION = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted(
            (entry for entry in entries if not entry.name.startswith(".")), key=lambda entry: entry.name
        )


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
        labels = {e.name: label for label, e in enumerate(e for e in _visible(root / "train") if e.is_dir())}
        self.shape, self.classes = (3, side, side), len(labels)
        # Arrays, not lists: forked workers would each copy a million strings by touching them.
        self._files: dict[Split, np.ndarray] = {}
        self._labels: dict[Split, np.ndarray] = {}
        for split, folder in self._folders.items():
            files: list[bytes] = []
            own: list[int] = []
            for entry in (entry for entry in _visible(folder) if entry.is_dir()):
                if entry.name not in labels:
                    raise ConfigError(f"{entry.path} is not one of the classes in {root / 'train'}")
                names = [file.name for file in _visible(Path(entry)) if file.name.lower().endswith(_SUFFIXES)]
                files += (os.fsencode(f"{entry.name}/{name}") for name in names)
                own += [labels[entry.name]] * len(names)
            if not files:
                raise ConfigError(f"{folder} has no images in class folders")
            self._files[split], self._labels[split] = np.array(files), np.array(own, np.int64)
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


def _decoded(file: Path) -> Image.Image:
    """By content, not by name: ImageNet has grey and CMYK files, and a PNG called .JPEG."""
    try:
        with Image.open(file) as image:
            if image.mode.startswith("I;16"):  # converting would clip it to white
                return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
            return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ConfigError(f"cannot decode the image {file}: {error}") from None
