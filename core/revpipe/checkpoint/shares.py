"""A rank's share of a checkpoint: all that it passed, besides the tensors that are saved by name."""

import io
import os
import pickle
from collections import defaultdict, deque
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from revpipe.checkpoint.manifest import listed
from revpipe.errors import ConfigError

CONTAINERS = "state dict of the model"  # the keyword of its ContainerLogic


@dataclass
class Share:
    steps: int
    random: Tensor
    extra: Any
    objects: dict[str, Any]  # their state dicts, by keyword
    optimizers: dict[str, dict[str, Any]]  # by keyword, as `optimizer.packed` gives them
    # Format version 1 has none of these:
    replicas: int = 1
    tensors: list[str] | None = None  # the names of the model's that the rank held
    model: dict[str, Any] = field(default_factory=dict)  # its entries that are not saved by name
    versions: dict[str, Any] | None = None  # of its modules
    groups: dict[str, list[list[str | None]]] = field(default_factory=dict)  # of each scheduler's optimizer
    # Nor has version 2 these:
    grids: dict[str, int] = field(default_factory=dict)  # each stream's fraction_bits, if they follow it
    made_reversible: bool | None = None
    gpu_random: Tensor | None = None  # the state of the generator on the rank's GPU, if it had one


def file_name(rank: int) -> str:
    return f"rank-{rank}.pt"


def _more_data() -> AbstractContextManager[None]:
    """Return types that hold only data, besides those that torch loads by default."""
    dtypes = {type(np.dtype(code)) for code in "?bhilqBHILQefdFDSU"}
    builders = (np.zeros(1).__reduce__()[0], np.float64(0).__reduce__()[0])
    containers = (list, dict, defaultdict, deque, frozenset, range, slice)
    wanted: list[Any] = [np.ndarray, np.dtype, *dtypes, *builders, *containers, int, float]
    known = torch.serialization.get_safe_globals()  # leaving the context would remove these too
    return torch.serialization.safe_globals([item for item in wanted if item not in known])


def _loaded(file: Path | io.BytesIO) -> Any:
    with _more_data():
        return torch.load(file, map_location="cpu", weights_only=True, mmap=isinstance(file, Path))


def write(share: Share, file: Path) -> None:
    """What would not load is refused now."""
    with file.open("wb") as stream:
        try:
            torch.save(vars(share), stream)
            stream.flush()
            _loaded(file)
        except (pickle.PickleError, AttributeError, TypeError):
            parts = {"extra": share.extra, **share.objects, **share.optimizers, **share.model}
            raise ConfigError(
                f"cannot save {next(name for name, part in parts.items() if not _is_data(part))}: a "
                "checkpoint holds only tensors, arrays, numbers, strings, tuples, lists, sets, plain dicts, "
                "and the classes that torch.serialization.add_safe_globals was given"
            ) from None
        except RuntimeError as error:  # torch's writer hides a full disk behind an error of its own
            raise error.__context__ or error from None
        os.fsync(stream.fileno())


def _is_data(value: Any) -> bool:
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        _loaded(io.BytesIO(buffer.getvalue()))
    except (pickle.PickleError, AttributeError, TypeError):
        return False
    return True


class Shares:
    """It reads the ranks' shares of a checkpoint, each when it is first asked for."""

    def __init__(self, path: Path) -> None:
        self._path, files = path, listed(path)
        self._old = self._read("state.pt") if "state.pt" in files else None
        self.world = (
            len(self._old["random"]) if self._old else sum(name.startswith("rank-") for name in files)
        )
        self.of = cache(self._of)

    def _read(self, name: str) -> Any:
        try:
            return _loaded(self._path / name)
        except (pickle.UnpicklingError, RuntimeError):  # torch's message would advise running the file's code
            raise ConfigError(
                f"{self._path / name} holds something that is not data; if it is a class of your own, give "
                "it to torch.serialization.add_safe_globals"
            ) from None

    def _of(self, rank: int) -> Share:
        if not (old := self._old):
            return Share(**self._read(file_name(rank)))
        optimizers = (
            {} if old["optimizer"] is None else {"optimizer": _packed_from_version_1(old["optimizer"])}
        )
        return Share(old["steps"], old["random"][rank], old["extra"], old["stateful"], optimizers)

    def all(self) -> list[Share]:
        return [self.of(rank) for rank in range(1 if self._old else self.world)]


def _packed_from_version_1(options: dict[str, Any]) -> dict[str, Any]:
    """Convert version 1's one table for all ranks into an optimizer with a group for each parameter."""
    entries = list(options.values())
    return {
        "class": entries[0]["class"] if entries else "",
        "names": list(options),
        "tensors": {index: entry["tensors"] for index, entry in enumerate(entries)},
        "state_dict": {
            "state": {index: entry["plain"] for index, entry in enumerate(entries)},
            "param_groups": [{**entry["group"], "params": [index]} for index, entry in enumerate(entries)],
        },
    }
