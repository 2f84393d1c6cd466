"""CIFAR-10 and CIFAR-100 (Krizhevsky), in their Python or their binary version, unpacked or not."""

import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from revpipe.errors import ConfigError
from revpipe.experiments.data.array_pickle import read_dict
from revpipe.experiments.data.dataset import Split, sha256

_SHAPE, _PIXELS, _PADDING = (3, 32, 32), 3072, 4


class _Layout(NamedTuple):
    classes: int
    files: tuple[str, ...]  # the last is held out; the binary version's end in .bin
    label: str  # the key in a pickle
    label_bytes: int  # before each image of the binary version; the last is the class
    mean: tuple[float, ...]
    deviation: tuple[float, ...]


_LAYOUTS = {
    "cifar-10": _Layout(
        10,
        (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"),
        "labels",
        1,
        (125.3, 123.0, 113.9),
        (63.0, 62.1, 66.7),
    ),
    "cifar-100": _Layout(100, ("train", "test"), "fine_labels", 2, (129.3, 124.1, 112.4), (68.2, 65.4, 70.4)),
}


def _contents(name: str, path: Path) -> list[tuple[str, bytes]]:
    """Return the names and bytes of the layout's files.

    `path` is their folder, an archive, or the folder above.
    """
    wanted = _LAYOUTS[name].files
    below = sorted(path.glob(f"{name}-*"), key=lambda p: (p.is_file(), p.name)) if path.is_dir() else []
    for place in (path, *below):
        packed = _unpacked(place, wanted) if place.is_file() else {}
        for suffix in (".bin", ""):
            files = [place / f"{stem}{suffix}" for stem in wanted]
            there = [file.name in packed or file.is_file() for file in files]
            if all(there):
                return [(str(f), packed[f.name] if packed else f.read_bytes()) for f in files]
            if any(there):
                raise ConfigError(f"{place} lacks {name.upper()}'s {files[there.index(False)].name}")
    raise ConfigError(f"{path} does not hold {name.upper()}: it has no {wanted[0]} or {wanted[0]}.bin")


def _unpacked(archive: Path, stems: tuple[str, ...]) -> dict[str, bytes]:
    """Unpack those files into memory, so that no name in the archive becomes a path."""
    found = {}
    try:
        with tarfile.open(archive) as opened:
            for member in opened:
                name = PurePosixPath(member.name).name
                if member.isfile() and name.removesuffix(".bin") in stems:
                    found[name] = opened.extractfile(member).read()  # type: ignore[union-attr]
    except (tarfile.TarError, EOFError, zlib.error, OSError):
        raise ConfigError(f"{archive} is not a whole tar archive; name one, or CIFAR's folder") from None
    return found


def _samples(file: str, raw: bytes, layout: _Layout) -> tuple[np.ndarray, np.ndarray]:
    if file.endswith(".bin"):
        if not raw or len(raw) % (layout.label_bytes + _PIXELS):
            raise ConfigError(f"{file} is damaged or cut short")
        records = np.frombuffer(raw, np.uint8).reshape(-1, layout.label_bytes + _PIXELS)
        images, labels = records[:, layout.label_bytes :], records[:, layout.label_bytes - 1]
    else:
        try:
            batch = read_dict(raw)
            images, labels = np.asarray(batch["data"]), np.asarray(batch[layout.label])
        except KeyError as error:
            raise ConfigError(f"{file} is not a batch of CIFAR-{layout.classes}: it has no {error}") from None
        except ValueError as error:
            raise ConfigError(f"cannot read {file}: {error}") from None
    whole = labels.ndim == 1 and labels.dtype.kind in "iu" and images.shape == (len(labels), _PIXELS)
    if not (whole and len(labels) and 0 <= labels.min() <= labels.max() < layout.classes):
        raise ConfigError(f"the images and labels in {file} are not those of CIFAR-{layout.classes}")
    return images.reshape(-1, *_SHAPE), labels.astype(np.int64)


class Cifar:
    """Training images are shifted by up to four pixels and flipped, as is usual."""

    shape, skipped = _SHAPE, ()

    def __init__(self, name: str, path: Path) -> None:
        layout = _LAYOUTS[name]
        *train, test = (_samples(file, raw, layout) for file, raw in _contents(name, path))
        images, labels = map(np.concatenate, zip(*train, strict=True))
        self._samples = {"train": (images, labels), "test": test}
        self._mean, self._deviation = (torch.tensor(v).view(3, 1, 1) for v in (layout.mean, layout.deviation))
        self.classes = layout.classes
        self.digest = sha256(*(array.tobytes() for array in (images, labels, *test)))

    def size(self, split: Split) -> int:
        return len(self._samples[split][1])

    def targets(self, split: Split, indices: np.ndarray) -> Tensor:
        return torch.from_numpy(self._samples[split][1][indices])

    def inputs(self, split: Split, indices: np.ndarray, keys: list[tuple[int, int]] | None) -> Tensor:
        images = self._samples[split][0][indices]
        if keys:
            padded = np.pad(images, [(0, 0), (0, 0), (_PADDING,) * 2, (_PADDING,) * 2])
            images = np.stack([_view(image, key) for image, key in zip(padded, keys, strict=True)])
        return (torch.from_numpy(images.astype(np.float32)) - self._mean) / self._deviation


def _view(padded: np.ndarray, key: tuple[int, int]) -> np.ndarray:
    rng = np.random.default_rng(key)
    top, left = rng.integers(2 * _PADDING + 1, size=2)
    view = padded[:, top : top + _SHAPE[1], left : left + _SHAPE[2]]
    return view[:, :, ::-1] if rng.random() < 0.5 else view
