"""Corpora that are already tokenised: `.npy` arrays, or `.bin` files of bare little-endian integers.

The files are mapped where they lie. They are read through once, for their digest and their largest token.
"""

import hashlib
import re
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from revpipe.distributed.control import ALONE, ControlPlane
from revpipe.errors import ConfigError
from revpipe.experiments.data.dataset import Split, sha256
from revpipe.experiments.data.digest import shared_out
from revpipe.experiments.data.walk import Skipped, files_below

Shards = dict[Split, list[tuple[Path, np.ndarray]]]

_SUFFIXES = (".bin", ".npy")
_PIECE = 2**22  # tokens
_HELD_OUT = {"val", "valid", "validation", "dev", "eval"}
_HEADER_BYTES, _HEADER_TYPES = 1024, {20240520: "uint16", 20240801: "uint32"}  # llm.c's, by magic number
_MOST_TOKENS = 2**24  # in a vocabulary; a larger number comes from reading a file as the wrong type


def shards(path: Path, kind: str | None, skipped: Skipped) -> Shards:
    """`path` is a file or a folder of them. `kind` is the type of the integers in a bare file."""
    if not path.is_dir():
        return {"train": [(path, _mapped(path, kind))], "test": []}
    found: dict[str, list[Path]] = {"train": [], "val": [], "test": []}
    for file in map(Path, files_below(path, skipped)):
        if file.suffix.lower() not in _SUFFIXES:
            skipped.add("file(s) that are not .bin or .npy", file)
            continue
        words = set(re.findall("[a-z]+", str(file.relative_to(path)).lower()))
        held_out = "val" if words & _HELD_OUT else "test" if "test" in words else None
        found[held_out if held_out and "train" not in words else "train"].append(file)
    if found["val"]:
        for file in found["test"]:
            skipped.add("test file(s), since the validation files are the held-out data", file)
    train, test = found["train"], found["val"] or found["test"]
    if not train:
        raise ConfigError(f"{path} holds no .bin or .npy files to train on")
    return {"train": [(f, _mapped(f, kind)) for f in train], "test": [(f, _mapped(f, kind)) for f in test]}


def _mapped(file: Path, kind: str | None) -> np.ndarray:
    if not file.is_file():
        raise ConfigError(f"{file} is not a regular file, so it cannot be mapped")
    if file.suffix.lower() not in _SUFFIXES:
        raise ConfigError(f"{file} is not a .bin or .npy file; save its tokens with numpy.save")
    try:
        with file.open("rb") as stream:
            start = stream.read(12)
        return _array(file) if start.startswith(np.lib.format.MAGIC_PREFIX) else _bare(file, start, kind)
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None


def _array(file: Path) -> np.ndarray:
    try:
        array = np.load(file, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise ConfigError(f"{file} is cut short, or is no plain array of integers ({error})") from None
    if array.dtype.kind not in "iu":
        raise ConfigError(f"{file} holds {array.dtype}, and tokens are integers")
    if not array.flags.c_contiguous:
        raise ConfigError(f"{file} is in Fortran order; save numpy.ascontiguousarray of it")
    return array.reshape(-1)


def _bare(file: Path, start: bytes, kind: str | None) -> np.ndarray:
    size, offset = file.stat().st_size, 0
    if file.suffix.lower() == ".npy" or not size:
        raise ConfigError(f"{file} is {'not a NumPy file' if size else 'empty'}")
    magic, _, number = struct.unpack("<3I", start.ljust(12, b"\0"))
    if magic in _HEADER_TYPES:
        kind, offset = _HEADER_TYPES[magic], _HEADER_BYTES
        if size != offset + number * np.dtype(kind).itemsize:
            raise ConfigError(f"{file} is damaged or cut short: its header promises {number} tokens")
    if kind is None:
        raise ConfigError(f"{file} does not say what type its tokens have; pass --token-type, such as uint16")
    dtype = np.dtype(kind).newbyteorder("<")
    if (size - offset) % dtype.itemsize:
        raise ConfigError(f"{file} is cut short, or does not hold {dtype.name}; see --token-type")
    return np.memmap(file, dtype, "r", offset)


def _survey(piece: tuple[Path, np.ndarray]) -> tuple[bytes, int]:
    """Return the piece's digest, whatever its type, and its largest token."""
    file, tokens = piece
    low, high = int(tokens.min()), int(tokens.max())
    if low < 0 or high >= _MOST_TOKENS:
        raise ConfigError(f"{file} has the token {low if low < 0 else high}; is --token-type right?")
    return hashlib.sha256(tokens.astype("<u4").data).digest(), high


class Tokens:
    """Windows of `context` tokens, each within one file. Without held-out files, the last tenth is held out.

    Every rank makes this at the same time.
    """

    def __init__(
        self,
        files: Shards,
        context: int,
        vocabulary: int | None = None,
        skipped: Sequence[str] = (),
        control: ControlPlane = ALONE,
    ) -> None:
        listed = [*files["train"], *files["test"]]
        self.shape, self.skipped = (context,), tuple(skipped)
        self._arrays = [array for _, array in listed]
        self._starts = np.cumsum([0, *(max(len(array) - 1, 0) // context for array in self._arrays)])
        pieces = [(file, a[i : i + _PIECE]) for file, a in listed for i in range(0, len(a), _PIECE)]
        surveys = shared_out(pieces, _survey, control)

        total = int(self._starts[-1])
        cut = int(self._starts[len(files["train"])]) if files["test"] else total - max(total // 10, 1)
        if cut < 1 or cut == total:
            file, array = files["train" if cut < 1 else "test"][0]
            needed = context * (1 if files["test"] else 2) + 1
            raise ConfigError(f"{file} has {len(array)} tokens; a context of {context} needs {needed}")
        self._windows = {"train": range(cut), "test": range(cut, total)}
        self.digest = sha256(str(cut).encode(), *(digest for digest, _ in surveys))
        largest = max(high for _, high in surveys)
        self.classes = vocabulary or largest + 1
        if largest >= self.classes:
            raise ConfigError(f"the corpus has the token {largest}, beyond a vocabulary of {vocabulary}")

    def size(self, split: Split) -> int:
        return len(self._windows[split])

    def _read(self, split: Split, indices: np.ndarray, shift: int) -> Tensor:
        windows, context = indices + self._windows[split].start, self.shape[0]
        files = np.searchsorted(self._starts, windows, "right") - 1
        starts = (windows - self._starts[files]) * context + shift
        rows = [
            self._arrays[file][start : start + context] for file, start in zip(files, starts, strict=True)
        ]
        return torch.from_numpy(np.array(rows, np.int64))

    def inputs(self, split: Split, indices: np.ndarray, keys: list[tuple[int, int]] | None) -> Tensor:
        return self._read(split, indices, 0)

    def targets(self, split: Split, indices: np.ndarray) -> Tensor:
        return self._read(split, indices, 1)
