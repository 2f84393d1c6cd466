"""What every data set offers, and the one that lives in memory."""

import hashlib
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from revpipe.experiments.data.pixels import Pixels

Split = Literal["train", "test"]


class Dataset(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def classes(self) -> int: ...
    @property
    def digest(self) -> str: ...
    @property
    def skipped(self) -> tuple[str, ...]:
        """Messages that count what was left out."""

    def size(self, split: Split) -> int: ...
    def targets(self, split: Split, indices: np.ndarray) -> Tensor: ...

    def inputs(
        self, split: Split, indices: np.ndarray, keys: list[tuple[int, int]] | None
    ) -> Tensor | Pixels:
        """`keys` seed each sample's augmentation; None asks for none."""


@dataclass(frozen=True)
class Arrays:
    """Samples as bytes. Images are normalised when they are asked for; tokens are left as they are."""

    samples: dict[Split, tuple[np.ndarray, np.ndarray]]
    classes: int
    digest: str
    normal: tuple[float, float] | None = None  # the pixels' mean and standard deviation
    skipped: tuple[str, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.samples["train"][0].shape[1:]

    def size(self, split: Split) -> int:
        return len(self.samples[split][0])

    def targets(self, split: Split, indices: np.ndarray) -> Tensor:
        return torch.from_numpy(self.samples[split][1][indices].astype(np.int64))

    def inputs(self, split: Split, indices: np.ndarray, keys: list[tuple[int, int]] | None) -> Tensor:
        chosen = self.samples[split][0][indices]
        if self.normal is None:
            return torch.from_numpy(chosen.astype(np.int64))
        return (torch.from_numpy(chosen.astype(np.float32)) - self.normal[0]) / self.normal[1]


def sha256(*parts: bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()
