"""From a task and its settings to batches, a pipeline and an optimizer."""

import os
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.optim import AdamW, Optimizer

from revpipe.distributed.mesh import Mesh
from revpipe.experiments.data.batches import Batches
from revpipe.experiments.settings import Settings
from revpipe.experiments.task import Task
from revpipe.huggingface.models import initialisers
from revpipe.log import logger
from revpipe.pipeline import Pipeline
from revpipe.plan.partition import PARTITIONS
from revpipe.plan.plan import Plan
from revpipe.plan.planning import Planner
from revpipe.plan.request import Request
from revpipe.runtime.loss.objective import Objective
from revpipe.schedule.transfers import Link

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(settings: Settings, device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, _DTYPES.get(settings.precision), settings.precision != "fp32")


def batches(task: Task, pipe: Pipeline | None = None, replica: int = 0) -> Batches:
    """Return this rank's batches, or without a pipeline all of that replica's, made in this process."""
    settings = task.settings
    assert settings.batch_size and settings.data_parallel
    warnings.filterwarnings("ignore", "This DataLoader will create")
    return Batches(
        task.data,
        settings.batch_size,
        pipe.num_microbatches if pipe else settings.replica_microbatches,
        settings.seed,
        replica=pipe.replica if pipe else replica,
        replicas=settings.data_parallel,
        with_inputs=not pipe or pipe.is_first or (pipe.is_last and task.spec.has_own_data),
        workers=settings.workers or 0 if pipe else 0,
        augment=settings.augment,
        mixup=settings.mixup,
        cutmix=settings.cutmix,
        device=pipe.device if pipe else torch.device("cpu"),
    )


def sample(task: Task) -> tuple[Any, Any]:
    """Return the planner's sample: the first microbatch in a list, or a batch if it is to cut that."""
    settings = task.settings
    assert settings.batch_size and settings.data_parallel
    size = settings.microbatch_size or -(-settings.batch_size // settings.data_parallel)
    inputs, targets = next(Batches(task.data, size, 1, settings.seed).training(range(1)))
    assert inputs and targets
    return (inputs, targets) if settings.microbatch_size else (inputs[0], targets[0])


def partition(settings: Settings) -> str | list[int] | list[str] | None:
    if settings.partition is None:
        return None
    if (keyword := settings.partition.lower()) in PARTITIONS:
        return keyword
    items = settings.partition.split(",")
    return list(map(int, items)) if all(item.isdecimal() for item in items) else items


def pipeline(
    task: Task, settings: Settings, device: torch.device, network: nn.Module, plan: Plan | None = None
) -> Pipeline:
    assert settings.data_parallel and settings.chunks_per_rank
    with autocast(settings, device):
        return Pipeline(
            network,
            loss_fn=task.spec.loss_fn,
            loss_weight=task.spec.loss_weight,
            loss_over=task.spec.loss_over,
            num_microbatches=settings.asked_microbatches,
            schedule=settings.schedule,
            chunks_per_rank=settings.chunks_per_rank,
            activations=settings.activations,
            data_parallel=settings.data_parallel,
            memory_budget=settings.memory_budget,
            total_memory=settings.total_memory,
            timeout=settings.timeout,
            partition=partition(settings),
            sample=sample(task) if request(settings).needs_measuring else None,
            plan=plan or settings.plan,
            device=device,
            compile=settings.compile,
            blocks=task.spec.blocks,
            weights=os.fspath(task.spec.weights) if task.spec.weights else None,
        )


def request(settings: Settings) -> Request:
    assert settings.chunks_per_rank
    return Request.checked(
        settings.schedule,
        settings.asked_microbatches,
        settings.chunks_per_rank,
        settings.activations,
        partition(settings),
        settings.memory_budget,
        settings.total_memory,
    )


def planner(task: Task, mesh: Mesh, ranks: int, link: Link | None = None) -> Planner:
    """Return a planner for a pipeline of that many ranks, with a model of its own."""
    settings, model = task.settings, task.layered(task.model())
    asked = request(settings)
    asked.first_plan(model.layers, ranks)  # refuses impossible cuts before anything is measured
    objective = Objective.checked(task.spec.loss_fn, task.spec.loss_weight, task.spec.loss_over)
    return Planner(mesh, model, asked, objective, settings.compile, initialisers, ranks, link)


def metrics(pipe: Pipeline) -> dict[str, float]:
    """Return what the model logged in the last call, under names that no column of ours has."""
    return {f"metric/{name}": value for name, value in pipe.metrics.items()}


def optimizer(task: Task, named: Iterable[tuple[str, nn.Parameter]], shared_by: Any = None) -> Optimizer:
    """Return an AdamW. With a process group as `shared_by`, each of its ranks keeps a part of the state."""
    settings, endings = task.settings, task.spec.no_decay
    exempt = endings if isinstance(endings, str) else tuple(endings)
    groups: dict[bool, list[nn.Parameter]] = {}
    for name, parameter in named:
        if parameter.requires_grad:
            groups.setdefault(parameter.dim() > 1 and not name.endswith(exempt), []).append(parameter)
    options = [
        {"params": own, "weight_decay": settings.weight_decay * decays}
        for decays, own in (groups or {False: []}).items()  # all of a rank's layers may be frozen
    ]
    if shared_by is None:
        return AdamW(options, settings.lr, fused=True)
    from torch.distributed.optim import ZeroRedundancyOptimizer  # slow to import

    return ZeroRedundancyOptimizer(options, AdamW, shared_by, lr=settings.lr, fused=True)


def pipeline_optimizer(task: Task, pipe: Pipeline) -> Optimizer:
    sharded = task.settings.par_mode == "fsdp" and pipe.mesh.replicas > 1
    if sharded and pipe.mesh.rank == 0:
        logger.warning(
            "par-mode fsdp shards the optimizer's state here, and not the weights; "
            "profiling an ordinary built-in model uses torch's FSDP2"
        )
    return optimizer(task, pipe.named_parameters(), pipe.replica_group if sharded else None)
