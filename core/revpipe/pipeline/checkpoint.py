"""Checkpoints that do not depend on the cut, are whole or absent, and run no code when loaded.

A checkpoint is a folder. Tensors are in torch.distributed.checkpoint's format, under their names in
the uncut model. `state.pt` has the small rest, and `checkpoint.json` the version and each file's digest.
"""

import hashlib
import io
import os
import pickle
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum, EnumType
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.optim import Optimizer

from revpipe.errors import ConfigError, RankError
from revpipe.files import read_versioned, write_atomically, write_json
from revpipe.pipeline.mesh import Mesh
from revpipe.pipeline.pipeline import Pipeline

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...


def save_checkpoint(
    path: str | Path,
    pipe: Pipeline,
    optimizer: Optimizer | None = None,
    *,
    extra: Any = None,
    **stateful: Stateful,
) -> None:
    """Write the folder `path`, replacing a checkpoint that is there. Every rank must call this.

    `stateful` objects (a learning-rate scheduler, a LossScaler) and `extra` (plain data, such as the place
    in the data) must be the same on all ranks: rank 0's are saved.
    """
    path, mesh = Path(path).absolute(), pipe.mesh
    partial, replaced = path.with_name(f".{path.name}.partial"), _replaced(path)
    with mesh.together():
        tensors, options = _optimizer_state(pipe, optimizer) if optimizer else ({}, {})
        for name, value in pipe.state_dict().items():
            if not isinstance(value, Tensor):
                raise ConfigError(f"cannot save {name}: a module's extra state must be a tensor")
            tensors[f"model/{name}"] = value
        if mesh.rank == 0:
            if path.exists() and not (path / MANIFEST).exists() and (path.is_file() or any(path.iterdir())):
                raise ConfigError(f"{path} exists and is not a checkpoint; choose another path")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
    everyone = mesh.gather((options, torch.get_rng_state()))
    try:
        with _checkpoint_errors(mesh):
            dcp.save(tensors, storage_writer=dcp.FileSystemWriter(partial), **_ranks(mesh))
        with mesh.together():
            if mesh.rank == 0:
                state = {
                    "steps": pipe.steps,
                    "random": [random for _, random in everyone],
                    "optimizer": {k: v for options, _ in everyone for k, v in options.items()}
                    if optimizer
                    else None,
                    "stateful": {name: item.state_dict() for name, item in stateful.items()},
                    "extra": extra,
                }
                write_atomically(partial / "state.pt", _serialised(state))
        listings = mesh.gather({file.name for file in partial.glob("*")})
        digests = mesh.gather(_digests(mesh, partial, sorted(listings[0])))
        with mesh.together():
            if mesh.rank == 0:
                files = {name: digest for share in digests for name, digest in share.items()}
                if set().union(*listings) != listings[0] or not all(files.values()):
                    raise ConfigError(f"{path.parent} is not on a file system that all ranks share")
                write_json(partial / MANIFEST, {"format_version": FORMAT_VERSION, "sha256": files})
                if path.exists():
                    shutil.rmtree(replaced, ignore_errors=True)
                    path.rename(replaced)
                partial.rename(path)
                _sync(path.parent)
                shutil.rmtree(replaced, ignore_errors=True)
    finally:
        if mesh.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)


def load_checkpoint(
    path: str | Path, pipe: Pipeline, optimizer: Optimizer | None = None, **stateful: Stateful
) -> Any:
    """Restore what `save_checkpoint` wrote, on any number of ranks, and return its `extra`."""
    mesh = pipe.mesh
    with mesh.together():
        path = verify(Path(path), mesh)
    with mesh.together():
        try:
            state = torch.load(path / "state.pt", map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:  # torch's message would advise running the file's code
            raise ConfigError(f"{path / 'state.pt'} holds something that is not data") from None
        saved = _Reader(path).read_metadata().state_dict_metadata
        weights = {f"model/{name}": tensor for name, tensor in pipe.state_dict().items()}
        for key, tensor in weights.items():
            found = getattr(saved.get(key), "size", None)
            if found != tensor.shape:
                has = "lacks it" if found is None else f"has {tuple(found)}"
                raise ConfigError(
                    f"{path} is of another model: {key[6:]} is {tuple(tensor.shape)} here, but it {has}"
                )
        known = {name for usage in pipe.weights.usages for name in usage.names}
        if surplus := [key[6:] for key in saved if key.startswith("model/") and key[6:] not in known]:
            raise ConfigError(f"{path} is of another model: it has {surplus[0]}, which this one lacks")
        held = {*state["stateful"], *(["optimizer"] if state["optimizer"] is not None else [])}
        if lacking := {*stateful, *(["optimizer"] if optimizer else [])} - held:
            raise ConfigError(f"{path} holds no {min(lacking)}")
    with mesh.together():
        if optimizer:
            _load_optimizer(path, saved, state["optimizer"], pipe, optimizer)
        _read(path, weights)
        for name, item in stateful.items():
            item.load_state_dict(state["stateful"][name])
    pipe.steps = state["steps"]
    torch.set_rng_state(state["random"][mesh.rank if len(state["random"]) == mesh.world else 0])
    return state["extra"]


def read_model(path: str | Path) -> dict[str, Tensor]:
    """The uncut model's state dict, in one process."""
    path = verify(Path(path))
    saved = _Reader(path).read_metadata().state_dict_metadata
    tensors = {key: _blank(entry) for key, entry in saved.items() if key.startswith("model/")}
    _read(path, tensors)
    return {key.removeprefix("model/"): tensor for key, tensor in tensors.items()}


def verify(path: Path, mesh: Mesh | None = None) -> Path:
    """Check this rank's share of the files against their digests, and return the folder to read."""
    if not path.exists() and _replaced(path).exists():  # a save was killed between its two renames
        path = _replaced(path)
    if not (path / MANIFEST).is_file():
        raise ConfigError(f"{path} is not a checkpoint: it has no {MANIFEST}")
    expected = read_versioned(path / MANIFEST, FORMAT_VERSION)["sha256"]
    for name, digest in _digests(mesh, path, sorted(expected)).items():
        if digest != expected[name]:
            raise ConfigError(f"{path / name} is missing, damaged or cut short")
    return path


def _replaced(path: Path) -> Path:
    return path.with_name(f".{path.name}.replaced")


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _digests(mesh: Mesh | None, folder: Path, names: list[str]) -> dict[str, str | None]:
    def digest(file: Path) -> str | None:
        if not file.is_file():
            return None
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    return {name: digest(folder / name) for name in (names[mesh.rank :: mesh.world] if mesh else names)}


def _serialised(state: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    try:
        torch.save(state, buffer)
        torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        raise ConfigError(
            "extra and the state dicts may hold only tensors, Python numbers, strings and containers"
        ) from None
    return buffer.getvalue()


def _ranks(mesh: Mesh) -> dict[str, Any]:
    return {"no_dist": True} if mesh.world == 1 else {"process_group": mesh.control}


@contextmanager
def _checkpoint_errors(mesh: Mesh) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            with mesh.waiting_for():
                yield
    except CheckpointException as error:  # a BaseException, raised on all ranks
        rank, (cause, _) = min(error.failures.items())
        while cause.__context__ and not isinstance(cause, OSError):
            cause = cause.__context__
        raise RankError(f"rank {rank} could not write the checkpoint: {cause}") from None


def _names(pipe: Pipeline, optimizer: Optimizer) -> list[str]:
    names = {id(parameter): name for name, parameter in pipe.named_parameters()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if any(id(parameter) not in names for parameter in parameters):
        raise ConfigError("the optimizer has parameters that are not among pipe.parameters()")
    return [names[id(parameter)] for parameter in parameters]


def _optimizer_state(pipe: Pipeline, optimizer: Optimizer) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Its tensors, and for each parameter its group's options and the rest of its state."""
    names, packed = _names(pipe, optimizer), optimizer.state_dict()
    tensors: dict[str, Tensor] = {}
    options, kind = {}, type(optimizer).__name__
    for group in packed["param_groups"]:
        shared = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        for index in group["params"]:
            state = packed["state"].get(index, {})
            held = [key for key, value in state.items() if isinstance(value, Tensor)]
            tensors |= {f"optimizer/{names[index]}/{key}": state[key] for key in held}
            plain = {key: value for key, value in state.items() if key not in held}
            options[names[index]] = {"group": shared, "plain": plain, "tensors": held, "class": kind}
    return tensors, options


def _load_optimizer(
    path: Path, saved: Mapping[str, Any], options: dict[str, Any], pipe: Pipeline, optimizer: Optimizer
) -> None:
    names, packed = _names(pipe, optimizer), optimizer.state_dict()
    tensors: dict[str, Tensor] = {}
    packed["state"] = {}
    for group in packed["param_groups"]:
        for index in group["params"]:
            if (entry := options.get(names[index])) is None:
                raise ConfigError(f"{path} holds no optimizer state for {names[index]}")
            if entry["class"] != (kind := type(optimizer).__name__):
                raise ConfigError(f"{path} holds the state of {entry['class']}, not of {kind}")
            group.update(entry["group"])
            state = dict(entry["plain"])
            for key in entry["tensors"]:
                full = f"optimizer/{names[index]}/{key}"
                state[key] = tensors[full] = _blank(saved[full])
            if state:
                packed["state"][index] = state
    _read(path, tensors)
    optimizer.load_state_dict(packed)


def _blank(entry: Any) -> Tensor:
    return torch.empty(entry.size, dtype=entry.properties.dtype)


def _read(path: Path, tensors: dict[str, Tensor]) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            dcp.load(tensors, storage_reader=_Reader(path), no_dist=True)
    except CheckpointException as error:
        raise ConfigError(
            f"cannot read {path}: {type(next(iter(error.failures.values()))[0]).__name__}"
        ) from None


def _member(kind: Any, name: str) -> Enum:
    if not isinstance(kind, EnumType) or name not in kind.__members__:
        raise ConfigError(f"the checkpoint's index asks for the attribute {name!r}, which is not data")
    return kind[name]


class _Unpickler(pickle.Unpickler):
    """Builds the plain records of an index file and nothing else."""

    _RECORDS = (
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorStorageMetadata",
        "ChunkStorageMetadata",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
    )
    _ALLOWED = frozenset(
        {
            *(("torch.distributed.checkpoint.metadata", name) for name in _RECORDS),
            ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
            ("torch.serialization", "_get_layout"),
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


class _Reader(dcp.FileSystemReader):
    """torch's reader unpickles the index, and any entry that is not a tensor, without restriction."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        with (Path(self.path) / ".metadata").open("rb") as file:
            metadata = _Unpickler(file).load()
        if not all(
            isinstance(entry, TensorStorageMetadata) for entry in metadata.state_dict_metadata.values()
        ):
            raise ConfigError(f"{self.path} holds entries that are not tensors")
        return metadata
