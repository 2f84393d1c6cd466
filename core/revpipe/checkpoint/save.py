"""Writes a checkpoint under another name, and renames it when it is whole."""

import io
import os
import pickle
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.optim import Optimizer

from revpipe.checkpoint.manifest import FORMAT_VERSION, MANIFEST, digests_of, replaced_path
from revpipe.checkpoint.optimizer import optimizer_state
from revpipe.checkpoint.protocols import Stateful, Trained
from revpipe.distributed.control import ControlPlane
from revpipe.errors import ConfigError, RankError
from revpipe.files import write_atomically, write_json


def save_checkpoint(
    path: str | Path,
    pipe: Trained,
    optimizer: Optimizer | None = None,
    *,
    extra: Any = None,
    **stateful: Stateful,
) -> None:
    """Write the folder `path`, replacing a checkpoint that is there. Every rank must call this.

    `stateful` objects (a learning-rate scheduler, a LossScaler) and `extra` (plain data, such as the place
    in the data) must be the same on all ranks: rank 0's are saved.
    """
    path, control = Path(path).absolute(), pipe.mesh.control
    partial, replaced = path.with_name(f".{path.name}.partial"), replaced_path(path)
    with control.together():
        tensors, options = optimizer_state(pipe, optimizer) if optimizer else ({}, {})
        for name, value in pipe.state_dict().items():
            if not isinstance(value, Tensor):
                raise ConfigError(f"cannot save {name}: a module's extra state must be a tensor")
            tensors[f"model/{name}"] = value
        if control.rank == 0:
            if path.exists() and not (path / MANIFEST).exists() and (path.is_file() or any(path.iterdir())):
                raise ConfigError(f"{path} exists and is not a checkpoint; choose another path")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
    everyone = control.gather((options, torch.get_rng_state()))
    try:
        with _checkpoint_errors(control):
            dcp.save(tensors, storage_writer=dcp.FileSystemWriter(partial), **_ranks(control))
        with control.together():
            if control.rank == 0:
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
        listings = control.gather({file.name for file in partial.glob("*")})
        digests = control.gather(digests_of(control, partial, sorted(listings[0])))
        with control.together():
            if control.rank == 0:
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
        if control.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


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


def _ranks(control: ControlPlane) -> dict[str, Any]:
    return {"no_dist": True} if control.world == 1 else {"process_group": control.group}


@contextmanager
def _checkpoint_errors(control: ControlPlane) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            with control.watchdog.waiting_for():
                yield
    except CheckpointException as error:  # a BaseException, raised on all ranks
        rank, (cause, _) = min(error.failures.items())
        while cause.__context__ and not isinstance(cause, OSError):
            cause = cause.__context__
        raise RankError(f"rank {rank} could not write the checkpoint: {cause}") from None
