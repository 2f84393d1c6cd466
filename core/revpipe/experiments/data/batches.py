"""Batches as a pure function of (seed, batch number), so that the place in the data is one integer.

Training reads an endless chain of shuffled epochs. A batch is shared out among the replicas, and each
share comes as a list of microbatches, which are also what worker processes make.
"""

import gc
import os
import signal
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from revpipe.errors import ConfigError
from revpipe.experiments.data.dataset import Dataset, Split
from revpipe.experiments.data.mixing import Mix
from revpipe.experiments.data.pairs import Pairs
from revpipe.experiments.data.pixels import Pixels

Data = Dataset | Pairs
ReplicaBatch = tuple[list[Any] | None, list[Any] | None]


class _Microbatch(NamedTuple):
    """A worker makes it. It holds tensors, or a user's nests of them."""

    inputs: Any  # None if this rank needs none
    targets: Any
    mix: Mix | None = None  # that the inputs still need

    def finished(self, device: torch.device) -> "_Microbatch":
        """Do the arithmetic on the inputs. Pixels go to the device for it."""
        inputs = self.inputs.normalised(device) if isinstance(self.inputs, Pixels) else self.inputs
        return _Microbatch(self.mix.images(inputs) if self.mix else inputs, self.targets)


@lru_cache(maxsize=2)
def _shuffled(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng((seed, epoch, 0)).permutation(size)


@lru_cache(maxsize=2)
def _spread(size: int, count: int) -> np.ndarray:
    """Return one index from each of `count` equal stretches. It is the same in every run."""
    bounds = np.arange(count + 1) * size // count
    return np.random.default_rng(0).integers(bounds[:-1], bounds[1:])


def _parts(whole: range, count: int) -> list[range]:
    bounds = [-(-len(whole) * i // count) for i in range(count + 1)]
    return [whole[start:end] for start, end in pairwise(bounds)]


@dataclass(frozen=True)
class Batches:
    dataset: Data
    batch_size: int  # over all replicas
    microbatches: int  # of one replica
    seed: int = 0
    replica: int = 0
    replicas: int = 1
    with_inputs: bool = True  # only the first stage needs images decoded. Pairs come whole or not at all
    workers: int = 0
    augment: bool = False
    mixup: float = 0.0
    cutmix: float = 0.0
    device: torch.device = torch.device("cpu")  # that will take the batches  # noqa: RUF009
    tested: int | None = None  # the number of test samples, if they are spread over all

    def training(self, numbers: range) -> Iterator[ReplicaBatch]:
        size = self.batch_size
        return self._shares("train", range(numbers.start * size, numbers.stop * size))

    def test(self, most: int | None = None) -> Iterator[ReplicaBatch]:
        """If the samples may be sorted by class, the `most` are spread over all of them."""
        size = self.dataset.size("test")
        count = min(size, most or size)
        spread = count < size and getattr(self.dataset, "may_be_sorted", False)
        return replace(self, tested=count if spread else None)._shares("test", range(count))

    def _cut(self, positions: range) -> Iterator[list[range]]:
        for start in range(0, len(positions), self.batch_size):
            own = _parts(positions[start : start + self.batch_size], self.replicas)[self.replica]
            yield [part for part in _parts(own, self.microbatches) if part]

    def _shares(self, split: Split, positions: range) -> Iterator[ReplicaBatch]:
        if isinstance(self.dataset, Pairs) and not self.with_inputs:
            yield from ((None, None) for _ in self._cut(positions))
            return
        keys = ((split, part) for parts in self._cut(positions) for part in parts)
        made: Iterator[_Microbatch | ConfigError] = map(self.__getitem__, keys)
        if self.with_inputs and self.workers:
            loader: DataLoader = DataLoader(
                self,  # type: ignore[arg-type]
                batch_size=None,
                sampler=keys,
                num_workers=self.workers,
                prefetch_factor=max(2, -(-2 * self.microbatches // self.workers)),
                pin_memory=self.device.type == "cuda",
                # A forked worker starts with one thread, so it can block a signal in all.
                multiprocessing_context="fork" if sys.platform == "linux" else None,
                worker_init_fn=_outlive_sigterm if sys.platform == "linux" else None,
                generator=torch.Generator(),
            )
            # A forked worker would collect this process's garbage too. Freeing a pinned tensor calls CUDA,
            # which aborts a forked process.
            gc.collect()
            made = iter(loader)
        for parts in self._cut(positions):
            inputs, targets = [], []
            for item in islice(made, len(parts)):
                if isinstance(item, ConfigError):
                    raise item
                if item.inputs is not None:
                    inputs.append(item.finished(self.device).inputs)
                targets.append(item.targets)
            yield inputs if self.with_inputs else None, targets

    def __getitem__(self, key: tuple[Split, range]) -> _Microbatch | ConfigError:
        """An error is returned, since one raised in a worker arrives wrapped in a traceback."""
        (split, positions), data = key, self.dataset
        indices = np.array(positions)
        if split == "train":
            size = data.size(split)
            indices = np.array([_shuffled(size, self.seed, p // size)[p % size] for p in positions])
        elif self.tested:
            indices = _spread(data.size(split), self.tested)[indices]
        if isinstance(data, Pairs):
            seed = self.seed if split == "train" else 0  # all runs are scored on the same samples
            try:
                return _Microbatch(*data.microbatch(split, indices, [(seed, p) for p in positions]))
            except ConfigError as error:
                return error
        keys = [(self.seed, p + 2**40) for p in positions] if self.augment and split == "train" else None
        try:
            inputs = data.inputs(split, indices, keys) if self.with_inputs else None
        except ConfigError as error:
            return error
        made = _Microbatch(inputs, data.targets(split, indices))
        if split == "train" and (self.mixup or self.cutmix):
            rng = np.random.default_rng((self.seed, positions.start, 1))
            mix = Mix.drawn(data.shape[-1], self.mixup, self.cutmix, rng)
            made = _Microbatch(
                inputs, mix.labels(made.targets, data.classes), mix if self.with_inputs else None
            )
        if isinstance(inputs, Pixels) and self.device.type != "cpu":
            return made
        return made.finished(torch.device("cpu"))


def _outlive_sigterm(worker: int) -> None:
    """Slurm signals every process of a job, and the rank must get to save its checkpoint first.

    The rank's own SIGTERM still counts: at exit it sends one to each worker, and waits without end.
    """
    rank = os.getppid()

    def listen() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != rank:
            pass
        os._exit(0)

    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=listen, daemon=True).start()
