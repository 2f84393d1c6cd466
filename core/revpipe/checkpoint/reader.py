"""Reads a checkpoint's tensors without running any code from its files."""

import pickle
import warnings
from enum import Enum, EnumType
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from revpipe import _torch
from revpipe.checkpoint.manifest import listed
from revpipe.errors import ConfigError


def blank(entry: Any) -> Tensor:
    return torch.empty(entry.size, dtype=entry.properties.dtype)


def read_into(path: Path, tensors: dict[str, Tensor]) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            dcp.load(tensors, storage_reader=Reader(path), no_dist=True)
    except CheckpointException as error:
        raise ConfigError(
            f"cannot read {path}: {type(next(iter(error.failures.values()))[0]).__name__}"
        ) from None


def _member(kind: Any, name: str) -> Enum:
    if not isinstance(kind, EnumType) or name not in kind.__members__:
        raise ConfigError(f"the checkpoint's index asks for the attribute {name!r}, which is not data")
    return kind[name]


class _Unpickler(pickle.Unpickler):
    """It builds the plain records of an index file and nothing else."""

    _RECORDS = (
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorStorageMetadata",
        "ChunkStorageMetadata",
        "TensorProperties",
    )
    _ALLOWED = frozenset(
        {
            *(("torch.distributed.checkpoint.metadata", name) for name in _RECORDS),
            *_torch.INDEX_RECORDS,
            ("torch", "Size"),
        }
    )

    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name == "PosixPath":
            return Path
        if (module, name) == ("builtins", "getattr"):  # how some releases of Python pickle an enum's member
            return _member
        if (module, name) in self._ALLOWED or (
            module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        ):
            return super().find_class(module, name)
        raise ConfigError(f"the checkpoint's index asks for {module}.{name}, which is not data")


class Reader(dcp.FileSystemReader):
    """torch's reader unpickles the index, and any entry that is not a tensor, without restriction."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        with (Path(self.path) / ".metadata").open("rb") as file:
            metadata = _Unpickler(file).load()
        listed_files = listed(Path(self.path))
        if not all(
            isinstance(entry, TensorStorageMetadata) for entry in metadata.state_dict_metadata.values()
        ):
            raise ConfigError(f"{self.path} holds entries that are not tensors")
        for piece in metadata.storage_data.values():
            if piece.relative_path not in listed_files:
                raise ConfigError(
                    f"the index of {self.path} names {piece.relative_path!r}, which is not its file"
                )
        return metadata
