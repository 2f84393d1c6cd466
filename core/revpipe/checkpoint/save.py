"""Writes a checkpoint under another name, and renames it when it is whole."""

import hashlib
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.optim import Optimizer

from revpipe import _torch, tree
from revpipe.checkpoint import folders, shares
from revpipe.checkpoint.manifest import FORMAT_VERSION, MANIFEST, PLAN, digests_of
from revpipe.checkpoint.optimizer import group_names, has_groups, packed
from revpipe.checkpoint.protocols import Stateful, Trained, given_objects
from revpipe.cutting import absent
from revpipe.distributed.control import ControlPlane
from revpipe.errors import ConfigError, RankError
from revpipe.files import staging, write_json
from revpipe.fingerprints import is_dense
from revpipe.shards import local


def save_checkpoint(
    path: str | Path,
    pipe: Trained,
    optimizer: Optimizer | None = None,
    *,
    extra: Any = None,
    **stateful: Stateful | None,
) -> None:
    """Write the folder `path`, replacing a checkpoint that is there. Every rank must call this.

    A checkpoint holds the model's state and grids, the state of torch's generators on the CPU and the GPU,
    and what each rank passes here. If the planner chose the number of microbatches, it holds the plan too.
    The model is saved through the state-dict methods and hooks of its modules, including those that contain
    the layers. `revpipe export PATH model.safetensors` makes weights of it that load into the plain model.

    A save is whole or absent, also if it is killed or another job saves to the same path. It follows a
    symbolic link, and other files in the folder stay. What is left of a broken checkpoint is moved into a
    subfolder.

    Args:
        path: The folder, on a file system that all ranks share.
        pipe: The Pipeline.
        optimizer: This rank's optimizer. A ZeroRedundancyOptimizer needs no `consolidate_state_dict`.
        extra: Plain data, such as the place in the data set. `load_checkpoint` returns it.
        stateful: Any objects with `state_dict` and `load_state_dict`, such as a learning-rate scheduler, a
            LossScaler or an averaged model. A rank that has no such object passes None. Their state may hold
            tensors, NumPy arrays, numbers, strings, tuples, lists, sets, plain dicts, and classes that you
            have given to `torch.serialization.add_safe_globals`.

    Raises:
        ConfigError: If a state holds anything else, or the ranks do not share the file system.
        RankError: If a rank could not write its part.
    """
    path, control = Path(path).resolve(), pipe.mesh.control
    with ExitStack() as stack:
        with control.together("save_checkpoint"):
            share, tensors = _share(pipe, given_objects(optimizer, stateful), extra)
            buffers, partial = _buffer_digests(pipe, tensors), path
            if control.rank == 0:
                folders.refuse_working_directory(path)
                partial = stack.enter_context(staging(path.with_name(f".{path.name}.partial")))
                folders.prepare(path)
        names, everyone = zip(*control.gather((partial.name, buffers)), strict=True)
        partial = path.with_name(f".{path.name}.partial{names[0].rpartition('.partial')[2]}")
        for key, digest in buffers.items():
            if any(other.get(key, digest) != digest for other in everyone):
                share.model[key.removeprefix("model/")] = tensors.pop(key)
        with control.together():
            if not partial.is_dir():
                raise ConfigError(
                    f"{path.parent} is not on a file system that all ranks share, or their paths differ"
                )
        with _checkpoint_errors(control):
            dcp.save(tensors, storage_writer=dcp.FileSystemWriter(partial), **_ranks(control))
        with control.together():
            shares.write(share, partial / shares.file_name(pipe.mesh.position))
            if control.rank == 0 and pipe.plan.num_microbatches:
                pipe.plan.save(partial / PLAN)
        listings = control.gather({file.name for file in partial.glob("*")})
        digests = control.gather(digests_of(control, partial, sorted(set().union(*listings))))
        with control.together():
            files = {name: digest for own in digests for name, digest in own.items()}
            if not all(files.values()):
                raise ConfigError(f"the ranks do not see each other's files in {path.parent}")
            if control.rank == 0:
                write_json(partial / MANIFEST, {"format_version": FORMAT_VERSION, "sha256": files})
                folders.replace(path, partial)


def _share(pipe: Trained, objects: Mapping[str, Any], extra: Any) -> tuple[shares.Share, dict[str, Tensor]]:
    """Return this rank's other state, and the tensors that are saved by name."""
    names = [name for usage in pipe.weights.own for name in usage.names]
    share = shares.Share(pipe.steps, torch.get_rng_state(), extra, {}, {}, pipe.mesh.replicas, names)
    share.grids, share.made_reversible = pipe.fraction_bits, pipe.model_state.made_reversible
    if pipe.mesh.device.type == "cuda":
        share.gpu_random = torch.cuda.get_rng_state(pipe.mesh.device)
    state, tensors = pipe.model_state.state_dict(), {}
    share.versions = dict(_torch.versions_in(state))
    for key, value in state.items():
        if isinstance(value, Tensor) and is_dense(local(value)) and not key.endswith(_torch.EXTRA_STATE):
            tensors[f"model/{key}"] = value
        else:
            share.model[key] = value
    if logic := pipe.model_state.container_logic:
        share.objects[shares.CONTAINERS] = logic.state_dict()
    for keyword, item in objects.items():
        if has_groups(item):
            share.optimizers[keyword], own = packed(pipe, keyword, item)
            tensors |= own
            continue
        with absent.as_blanks():
            share.objects[keyword] = item.state_dict()
        if isinstance(scheduled := getattr(item, "optimizer", None), Optimizer):
            share.groups[keyword] = group_names(pipe, scheduled)
    return share, tensors


def _buffer_digests(pipe: Trained, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Replicas have equal parameters. A buffer may be each one's own, and is then saved in each share."""
    parameters = {f"model/{name}" for usage in pipe.weights.own if usage.is_parameter for name in usage.names}
    return {
        key: (tensor.shape, hashlib.sha256(tree.as_bytes(tensor.cpu().contiguous()).numpy().data).digest())
        for key, tensor in tensors.items()
        if pipe.mesh.replicas > 1 and key.startswith("model/") and key not in parameters and is_dense(tensor)
    }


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
