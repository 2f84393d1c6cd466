"""Reads safetensors files a tensor at a time, and never more than a few MiB besides."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from revpipe.cutting import kinds
from revpipe.errors import ConfigError
from revpipe.huggingface import folders

_ELEMENTS_AT_ONCE = 2**21  # the pages of a mapped file count as memory until it is closed


class StoredTensors:
    """It reads the tensors in one file or in a model's folder. Making it reads only their descriptions."""

    def __init__(self, path: Path) -> None:
        self.shapes: dict[str, torch.Size] = {}
        self.types: dict[str, str] = {}
        self.made_reversible: bool | None = None  # if the files say
        self._files: dict[str, Path] = {}
        for file in folders.weight_files(path):
            try:
                with safe_open(file, "pt") as opened:
                    self.made_reversible = kinds.from_metadata(opened.metadata())
                    for key in opened.keys():  # noqa: SIM118
                        self._files[key] = file
                        self.shapes[key] = torch.Size(opened.get_slice(key).get_shape())
                        self.types[key] = opened.get_slice(key).get_dtype()
            except (OSError, SafetensorError) as error:
                raise ConfigError(f"{file} is not a whole safetensors file: {error}") from None

    def whole(self, key: str) -> Tensor:
        with safe_open(self._files[key], "pt") as opened:
            return opened.get_tensor(key)

    def pieces(self, key: str) -> Iterator[tuple[Any, Tensor]]:
        """Yield a few rows at a time, with their place."""
        if (shape := self.shapes[key]).numel() <= _ELEMENTS_AT_ONCE:
            yield ..., self.whole(key)
            return
        rows = max(_ELEMENTS_AT_ONCE // shape[1:].numel(), 1)
        for start in range(0, shape[0], rows):
            place = slice(start, min(start + rows, shape[0]))
            with safe_open(self._files[key], "pt") as opened:
                yield place, opened.get_slice(key)[place]

    def are_equal(self, first: str, second: str) -> bool:
        if self.shapes[first] != self.shapes[second]:
            return False
        pairs = zip(self.pieces(first), self.pieces(second), strict=True)
        return first == second or all(one.equal(other.to(one.dtype)) for (_, one), (_, other) in pairs)
