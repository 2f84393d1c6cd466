"""Picks this process's device and backend, makes process groups, and lets them finish at exit."""

import atexit
import os
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from revpipe import _torch
from revpipe.choices import choose
from revpipe.errors import ConfigError

DEVICES = ("auto", "cpu", "cuda")
_chosen: torch.device | None = None  # by the last call of `init_distributed`


def init_distributed(device: str = "auto", timeout: float = 600.0) -> torch.device:
    """Join the ranks that torchrun started, if it did, and return this rank's device.

    The backend is NCCL (RCCL on ROCm) where each rank has a GPU to itself, and gloo otherwise. Under gloo,
    GPU tensors travel through the host's memory. The device becomes the default of every Pipeline in this
    process.

    On NCCL, pipelines with the same ranks and `timeout` share their process groups, because each group takes
    GPU memory that cannot be given back. A rank's failure therefore closes all of those pipelines. One that
    you build afterwards gets new groups.

    Args:
        device: `cpu`, `cuda` (also for ROCm), or `auto`, which takes a GPU if there is one.
        timeout: The seconds that the default process group waits for another rank. It waits at least 60.

    Raises:
        ConfigError: If `cuda` finds no GPU, or one of several nodes has fewer GPUs than ranks.
    """
    return join_ranks(device, timeout)


def join_ranks(device: str, timeout: float = 600.0, rendezvous: str = "env://") -> torch.device:
    """`rendezvous` is the address at which the ranks meet, as for torch's `init_method`."""
    global _chosen
    device = choose("device", device, DEVICES)
    # Slurm sets CUDA_VISIBLE_DEVICES even where there is no GPU, so only torch is asked.
    gpus = torch.cuda.device_count() if device != "cpu" and torch.cuda.is_available() else 0
    if device == "cuda" and not gpus:
        newest = (torch.version.cuda or "").startswith("13.")
        hint = "; its CUDA 13 needs driver 580 or newer, and torch's cu126 builds only 525" if newest else ""
        raise ConfigError(f"device is cuda, but torch {torch.__version__} finds no GPU{hint}")
    chosen = (
        torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % gpus) if gpus else torch.device("cpu")
    )
    if gpus:
        torch.cuda.set_device(chosen)
    world = int(os.environ.get("WORLD_SIZE", "1"))
    if (world > 1 or rendezvous != "env://") and not dist.is_initialized():
        own_gpu = gpus >= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        if gpus and not own_gpu and os.environ["WORLD_SIZE"] != os.environ["LOCAL_WORLD_SIZE"]:
            # The other nodes would wait for this one on NCCL.
            raise ConfigError(f"this node has {gpus} GPUs for {os.environ['LOCAL_WORLD_SIZE']} ranks")
        patience, rank = timedelta(seconds=max(timeout, 60)), int(os.environ.get("RANK", "-1"))
        dist.init_process_group("nccl" if own_gpu else "gloo", rendezvous, patience, world, rank)
    _chosen = chosen
    return chosen


def select_device(model: nn.Module, asked: torch.device | str | None) -> torch.device:
    """Return the device for a Pipeline of that model. A GPU becomes the current one."""
    device = _default_device(model) if asked is None else torch.device(asked)
    if device.type != "cuda":
        return device
    torch.cuda.set_device(torch.cuda.current_device() if device.index is None else device)
    return torch.device("cuda", torch.cuda.current_device())


def _default_device(model: nn.Module) -> torch.device:
    """Return the model's GPU, or else that of `init_distributed`, or else this rank's GPU under NCCL."""
    for parameter in model.parameters():
        if parameter.device.type not in ("cpu", "meta"):
            return parameter.device
    if _chosen is not None:
        return _chosen
    started = dist.is_available() and dist.is_initialized()
    if started and "cuda:nccl" in dist.get_backend_config() and torch.cuda.is_available():
        index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        return torch.device("cuda", index % torch.cuda.device_count())
    return torch.device("cpu")


def new_group(ranks: list[int], timeout: timedelta, backend: str, members_only: bool = False) -> Any:
    """Make a group. Gloo's threads get Linux's batch policy, so they never interrupt the one that computes.

    With a rank on every core, they otherwise stall it for milliseconds at each message. Unless it is made by
    its `members_only`, all ranks of the job must ask for the group.
    """
    if members_only:
        with _torch.group_named_apart(ranks):
            return new_group(ranks, timeout, backend) if dist.get_rank() in ranks else None
    polite = False
    if backend == "gloo" and hasattr(os, "SCHED_BATCH") and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            polite = True
    try:
        return dist.new_group(ranks, timeout, backend)
    finally:
        if polite:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


@atexit.register
def _let_gloo_finish() -> None:
    """Wait until gloo's threads are asleep, for ten seconds at most.

    Such a thread frees a collective's tensors after the caller has gone on. If Python shuts down meanwhile,
    the process aborts, and a job that succeeded counts as failed. Torch has no call that waits for them.
    """
    deadline = time.monotonic() + 10
    running = f"({_torch.GLOO_THREAD}) R".encode()
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # the thread has ended
            while running in (thread / "stat").read_bytes() and time.monotonic() < deadline:
                time.sleep(0.005)
