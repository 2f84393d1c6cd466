"""Finds the two splits in a folder of images. It imports no torch, since the workflow uses it too.

ImageNet's validation images are distributed in one flat folder, and their classes in a file of their own.
"""

import csv
import io
import tarfile
import zlib
from pathlib import Path
from typing import NamedTuple

from revpipe.errors import ConfigError
from revpipe.experiments.data.walk import visible
from revpipe.files import read_text

_KAGGLE_IMAGES, _KAGGLE_CLASSES = "ILSVRC/Data/CLS-LOC", "LOC_val_solution.csv"
_DEVKIT = "ILSVRC2012_devkit_t12.tar.gz"


class Splits(NamedTuple):
    train: Path
    held_out: Path
    classes: dict[str, str] | None  # of the images in a flat held-out folder, by their names' stems


def splits(root: Path) -> Splits:
    """It opens no image and no class folder, so it is quick on a large data set."""
    if not root.is_dir():
        raise ConfigError(f"the data folder {root} does not exist")
    images = root / _KAGGLE_IMAGES if (root / _KAGGLE_IMAGES).is_dir() else root
    held_out = next((images / n for n in ("val", "validation", "test") if (images / n).is_dir()), None)
    if not (images / "train").is_dir() or held_out is None:
        raise ConfigError(f"{root} must hold the folders train and val, each with a folder for every class")
    if not any(entry.is_dir() for entry in visible(images / "train")):
        raise ConfigError(f"{images / 'train'} has no images in class folders; unpack any archives in it")
    entries = [entry for entry in visible(held_out) if entry.name != "lost+found"]
    if not entries or any(entry.is_dir() for entry in entries):
        return Splits(images / "train", held_out, None)
    if (root / _KAGGLE_CLASSES).is_file():
        return Splits(images / "train", held_out, _from_kaggle(root / _KAGGLE_CLASSES))
    if (root / _DEVKIT).is_file():
        return Splits(images / "train", held_out, _from_devkit(root / _DEVKIT))
    raise ConfigError(
        f"{held_out} has no images in class folders; for ImageNet's flat val, put {_DEVKIT} or Kaggle's "
        f"{_KAGGLE_CLASSES} into {root}"
    )


def _from_kaggle(file: Path) -> dict[str, str]:
    """A prediction is a class and its box, once for each object in the image."""
    rows = csv.DictReader(read_text(file).splitlines(), restval="", skipinitialspace=True)
    try:
        found = {row["ImageId"].strip(): row["PredictionString"].split() for row in rows}
    except (KeyError, csv.Error):
        raise ConfigError(
            f"{file} must begin with the line ImageId,PredictionString, as Kaggle's does"
        ) from None
    return {image: words[0] for image, words in found.items() if words}


def _from_devkit(archive: Path) -> dict[str, str]:
    """It gives each image a number, and `meta.mat` gives each number its folder's name."""
    from scipy.io import loadmat  # slow to import

    try:
        with tarfile.open(archive) as opened:
            meta, numbers = (
                opened.extractfile(f"ILSVRC2012_devkit_t12/data/{name}").read()  # type: ignore[union-attr]
                for name in ("meta.mat", "ILSVRC2012_validation_ground_truth.txt")
            )
        synsets = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        names = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
        return {f"ILSVRC2012_val_{i:08d}": names[int(n)] for i, n in enumerate(numbers.split(), start=1)}
    except (tarfile.TarError, EOFError, zlib.error, OSError, KeyError, ValueError):
        raise ConfigError(f"{archive} is damaged, or is not ImageNet's development kit") from None
