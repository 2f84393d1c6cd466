"""From settings to data, a model, a pipeline and an optimizer."""

import sys
import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revpipe import models
from revpipe.data.batches import Batches
from revpipe.data.dataset import Dataset
from revpipe.data.digits import digits
from revpipe.data.fashion import fashion_mnist
from revpipe.data.folder import ImageFolder
from revpipe.data.text import text
from revpipe.distributed.control import ControlPlane
from revpipe.errors import ConfigError
from revpipe.experiments.settings import Settings
from revpipe.loss import ChunkedCrossEntropy
from revpipe.pipeline import Pipeline
from revpipe.plan.partition import PARTITIONS
from revpipe.plan.plan import Plan

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def dataset(settings: Settings, control: ControlPlane) -> Dataset:
    """Every rank calls this, and the first says what was left out."""
    path = Path(settings.data_dir) if settings.data_dir else None
    control.agree({"use of --data-dir": path is not None})
    with control.together():
        is_text = settings.dataset == "text"
        data = (
            text(path, settings.context, control.gather, control.rank) if is_text else _images(settings, path)
        )
    for message in data.skipped if control.rank == 0 else ():
        print(f"revpipe: {message}", file=sys.stderr)
    return data


def _images(settings: Settings, path: Path | None) -> Dataset:
    if settings.dataset == "digits":
        if path:
            raise ConfigError("the digits need no data-dir; name the data set in it with --dataset")
        return digits()
    if path and not path.exists():
        raise ConfigError(f"data-dir {path} does not exist")
    if settings.dataset == "fashion-mnist":
        return fashion_mnist(path)
    assert path
    return ImageFolder(path, settings.image_size)


def model(settings: Settings, data: Dataset) -> nn.Sequential:
    """On the meta device: each rank gives memory to its own layers only."""
    torch.manual_seed(settings.seed)
    with torch.device("meta"):
        return models.build(settings.architecture, data.shape, data.classes)


def loss_fn(settings: Settings) -> Callable[[Tensor, Tensor], Tensor]:
    if settings.dataset == "text":
        return ChunkedCrossEntropy()
    return partial(F.cross_entropy, label_smoothing=settings.label_smoothing)


def autocast(settings: Settings, device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, _DTYPES.get(settings.precision), settings.precision != "fp32")


def batches(settings: Settings, data: Dataset, pipe: Pipeline | None = None) -> Batches:
    """This rank's; without a pipeline, the first replica's whole, made in this process."""
    assert settings.batch_size and settings.data_parallel
    warnings.filterwarnings("ignore", "This DataLoader will create")
    return Batches(
        data,
        settings.batch_size,
        settings.replica_microbatches,
        settings.seed,
        replica=pipe.replica if pipe else 0,
        replicas=settings.data_parallel,
        with_inputs=pipe.is_first if pipe else True,
        workers=settings.workers or 0 if pipe else 0,
        augment=settings.augment,
        mixup=settings.mixup,
        cutmix=settings.cutmix,
        pin=bool(pipe and pipe.device.type == "cuda"),
    )


def sample(settings: Settings, data: Dataset) -> tuple[list[Tensor], list[Tensor]]:
    """The first microbatch, for the planner."""
    assert settings.microbatch_size
    inputs, targets = next(Batches(data, settings.microbatch_size, 1, settings.seed).training(range(1)))
    assert inputs
    return inputs, targets


def partition(settings: Settings) -> str | list[int] | list[str] | None:
    if settings.partition is None:
        return None
    if (keyword := settings.partition.lower()) in PARTITIONS:
        return keyword
    items = settings.partition.split(",")
    return list(map(int, items)) if all(item.isdecimal() for item in items) else items


def pipeline(
    settings: Settings, data: Dataset, device: torch.device, network: nn.Module, plan: Plan | None = None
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
            loss_fn=loss_fn(settings),
            loss_weight=len,  # nothing is padded, and counting targets would stall a GPU
            num_microbatches=settings.replica_microbatches,
            schedule=settings.schedule,
            chunks_per_rank=settings.chunks_per_rank,
            activations=settings.activations,
            data_parallel=settings.data_parallel,
            memory_budget=settings.memory_budget,
            timeout=settings.timeout,
            partition=partition(settings),
            sample=sample(settings, data) if measures else None,
            plan=plan or settings.plan,
            device=device,
            compile=settings.compile,
        )


def optimizer(settings: Settings, named: Iterable[tuple[str, nn.Parameter]]) -> torch.optim.AdamW:
    groups: dict[bool, list[nn.Parameter]] = {}
    for name, parameter in named:
        groups.setdefault(parameter.dim() > 1 and not name.endswith("position"), []).append(parameter)
    options = [
        {"params": own, "weight_decay": settings.weight_decay * decays} for decays, own in groups.items()
    ]
    return torch.optim.AdamW(options, settings.lr, fused=True)
