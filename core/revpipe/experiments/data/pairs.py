"""A user's map-style data set of `(inputs, target)` pairs.

The first stage's rank needs a sample's inputs and the last stage's its target, and each fetches the sample
itself. So the random generators are seeded for each sample. Both ranks then draw the same crop or mask,
and so does a resumed run.
"""

import hashlib
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset, default_collate

from revpipe import tree
from revpipe.distributed.control import ControlPlane
from revpipe.errors import ConfigError
from revpipe.experiments.data.dataset import Split, sha256
from revpipe.experiments.data.digest import shared_out
from revpipe.experiments.data.user_code import blamed
from revpipe.layers.random_state import GLOBAL_GENERATORS, RandomState, seed_of

_DIGESTED = 64  # samples of each split
_MOST_COMPARED, _MOST_BYTES, _GROUPS = 2**15, 2**28, 64  # likewise, for a resume


def seed_generators(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))


@contextmanager
def _generators_kept() -> Iterator[None]:
    state = RandomState([torch.default_generator, *GLOBAL_GENERATORS])
    try:
        yield
    finally:
        state.restore()


def _plain(value: Any) -> Any:
    """A tokenizer's output is a mapping but no dict."""
    return {key: _plain(item) for key, item in value.items()} if isinstance(value, Mapping) else value


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def _kind(value: Any) -> str:
    return f"a {type(value).__name__}" + (f" of {len(value)}" if isinstance(value, tuple | list) else "")


class Pairs:
    classes, skipped, may_be_sorted = None, (), True

    def __init__(
        self, train: Any, test: Any = None, collate: Callable[[list[Any]], Any] | None = None
    ) -> None:
        self._collate = collate
        self._sets = {"train": train, "test": train if test is None else test}
        self._indices: dict[Split, Any] = {"train": range(len(train)), "test": range(len(self._sets["test"]))}
        if test is None:
            if len(train) < 2:
                raise ConfigError("the spec's data has one sample, so none can be held out; give test_data")
            order, cut = np.random.default_rng(0).permutation(len(train)), max(len(train) // 10, 1)
            self._indices = {"train": np.sort(order[cut:]), "test": np.sort(order[:cut])}
        inputs, _ = self.microbatch("train", [0], [(0,)])
        self.shape = tuple(inputs.shape[1:]) if isinstance(inputs, Tensor) else None
        self.digest = self._digest()
        if self._digest() != self.digest:
            raise ConfigError(
                "the spec's data gives another sample each time it is asked, so inputs and targets would not "
                "match between ranks; draw from the global generators of torch, NumPy or Python"
            )

    def size(self, split: Split) -> int:
        return len(self._indices[split])

    def microbatch(
        self, split: Split, indices: Sequence[int] | np.ndarray, keys: Sequence[tuple[int, ...]]
    ) -> tuple[Any, Any]:
        """`keys` seed what each sample draws."""
        name, samples = "test_data" if self._sets[split] is not self._sets["train"] else "data", []
        with _generators_kept():
            for index, key in zip(indices, keys, strict=True):
                number = int(self._indices[split][index])
                seed_generators(seed_of((split, *key)))
                with blamed(f"sample {number} of the spec's {name}"):
                    samples.append(self._sets[split][number])
                if not (self._collate or _is_pair(samples[-1])):
                    raise ConfigError(
                        f"sample {number} of the spec's {name} is {_kind(samples[-1])}, not a pair "
                        "(inputs, target); return pairs, or give a collate_fn that makes one"
                    )
            if self._collate:
                with blamed("the spec's collate_fn"):
                    batch = self._collate(samples)
            else:
                batch = _stacked(samples, name)
        if not _is_pair(batch):
            raise ConfigError(f"the spec's collate_fn gave {_kind(batch)}, not a pair (inputs, targets)")
        inputs, targets = map(_plain, batch)
        for part, value in (("inputs", inputs), ("targets", targets)):
            if not tree.tensors_in(value):
                raise ConfigError(f"the {part} in the spec's {name} hold no tensors, arrays or numbers")
        return inputs, targets

    def _digest(self) -> str:
        """Return a digest of the sizes and of evenly spaced samples. To fetch all could take hours."""
        digest = hashlib.sha256()
        for split, indices in self._indices.items():
            digest.update(f"{split} {len(indices)}".encode())
            spaced = np.unique(np.linspace(0, len(indices) - 1, _DIGESTED).astype(int)).tolist()
            samples = (self.microbatch(split, [index], [(index,)]) for index in spaced)
            whole = self._sets[split].tensors if isinstance(self._sets[split], TensorDataset) else ()
            _add(digest, [whole, *samples])
        return digest.hexdigest()

    def thorough_digest(self, control: ControlPlane) -> str:
        """Return a digest of every sample, or of as many as a few seconds can fetch. All ranks call this."""
        groups: list[tuple[Split, np.ndarray]] = []
        for split, indices in self._indices.items():
            if not isinstance(self._sets[split], TensorDataset):  # the first digest has all of those
                size = sum(
                    t.numel() * t.itemsize for t in tree.tensors_in(self.microbatch(split, [0], [(0,)]))
                )
                most = min(_MOST_COMPARED, max(_MOST_BYTES // max(size, 1), _DIGESTED))
                chosen = np.random.default_rng(0).permutation(len(indices))[:most]
                groups += [(split, group) for group in np.array_split(np.sort(chosen), _GROUPS)]

        def of_group(group: tuple[Split, np.ndarray]) -> bytes:
            digest, (split, indices) = hashlib.sha256(), group
            for index in indices.tolist():
                _add(digest, self.microbatch(split, [index], [(index,)]))
            return digest.digest()

        return sha256(*shared_out(groups, of_group, control))


def _add(digest: Any, value: Any) -> None:
    for tensor in tree.tensors_in(value):
        dense = tensor.detach().cpu().to_dense().contiguous()
        digest.update(f"{dense.dtype} {tuple(dense.shape)}".encode())
        digest.update(tree.as_bytes(dense).numpy().data)


def _stacked(samples: list[Any], name: str) -> Any:
    try:
        return default_collate([tuple(map(_plain, sample)) for sample in samples])
    except (RuntimeError, TypeError, KeyError) as error:
        raise ConfigError(
            f"the samples of the spec's {name} cannot be stacked ({error}); give the spec a collate_fn"
        ) from None
