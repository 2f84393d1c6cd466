"""From a task and its settings to batches, a pipeline and an optimizer."""

import os
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from revpipe.data.batches import Batches
from revpipe.experiments.settings import Settings
from revpipe.experiments.task import Task
from revpipe.pipeline import Pipeline
from revpipe.plan.partition import PARTITIONS
from revpipe.plan.plan import Plan

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(settings: Settings, device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, _DTYPES.get(settings.precision), settings.precision != "fp32")


def batches(task: Task, pipe: Pipeline | None = None) -> Batches:
    """This rank's; without a pipeline, the first replica's whole, made in this process."""
    settings = task.settings
    assert settings.batch_size and settings.data_parallel
    warnings.filterwarnings("ignore", "This DataLoader will create")
    return Batches(
        task.data,
        settings.batch_size,
        settings.replica_microbatches,
        settings.seed,
        replica=pipe.replica if pipe else 0,
        replicas=settings.data_parallel,
        with_inputs=not pipe or pipe.is_first or (pipe.is_last and task.spec.has_own_data),
        workers=settings.workers or 0 if pipe else 0,
        augment=settings.augment,
        mixup=settings.mixup,
        cutmix=settings.cutmix,
        pin=bool(pipe and pipe.device.type == "cuda"),
    )


def sample(task: Task) -> tuple[list[Any], list[Any]]:
    """The first microbatch, for the planner."""
    settings, data = task.settings, task.data
    assert settings.microbatch_size
    inputs, targets = next(Batches(data, settings.microbatch_size, 1, settings.seed).training(range(1)))
    assert inputs and targets
    return inputs, targets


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
    measures = (
        "auto" in (settings.schedule, settings.activations)
        or settings.memory_budget
        or partition(settings) == "time"
    )
    with autocast(settings, device):
        return Pipeline(
            network,
            loss_fn=task.spec.loss_fn,
            loss_weight=task.spec.loss_weight,
            num_microbatches=settings.replica_microbatches,
            schedule=settings.schedule,
            chunks_per_rank=settings.chunks_per_rank,
            activations=settings.activations,
            data_parallel=settings.data_parallel,
            memory_budget=settings.memory_budget,
            timeout=settings.timeout,
            partition=partition(settings),
            sample=sample(task) if measures else None,
            plan=plan or settings.plan,
            device=device,
            compile=settings.compile,
            blocks=task.spec.blocks,
            weights=os.fspath(task.spec.weights) if task.spec.weights else None,
        )


def metrics(pipe: Pipeline) -> dict[str, float]:
    """What the model logged in the last call, under names that no column of ours has."""
    return {f"metric/{name}": value for name, value in pipe.metrics.items()}


def optimizer(task: Task, named: Iterable[tuple[str, nn.Parameter]]) -> torch.optim.AdamW:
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
    return torch.optim.AdamW(options, settings.lr, fused=True)
