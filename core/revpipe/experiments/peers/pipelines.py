"""The peers that pipeline: torch.distributed.pipelining and DeepSpeed."""

import os
from collections.abc import Mapping
from importlib import import_module
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from revpipe.errors import ConfigError
from revpipe.experiments import setup
from revpipe.experiments.peers.checkpointing import POLICIES, under_policy, with_loss
from revpipe.experiments.peers.contestant import Contestant, checked_model, imported, prepare
from revpipe.experiments.peers.loops import plain_loop
from revpipe.experiments.run import Run
from revpipe.plan.partition import EstimatedWork, even
from revpipe.runtime.loss.objective import LossFn

_TORCH_SCHEDULES = {
    "gpipe": "ScheduleGPipe",
    "1f1b": "Schedule1F1B",
    "interleaved": "ScheduleInterleaved1F1B",
    "looped-bfs": "ScheduleLoopedBFS",
    "zb-h1": "ScheduleInterleavedZeroBubble",
    "zb-v": "ScheduleZBVZeroBubble",
    "dualpipe-v": "ScheduleDualPipeV",
}
_SPLIT_BACKWARD = ("zb-h1", "zb-v", "dualpipe-v")


def torch_schedules(policy: str, device: str, compile: bool) -> list[str]:
    """Return the schedules that torch can run with those settings.

    It splits neither a compiled backward nor a selective or nested one. Before 2.13, its V schedules send to
    their own rank, which gloo cannot.
    """
    unfit = list(_SPLIT_BACKWARD) if compile or policy in ("selective", "nested") else []
    unfit += ["zb-v", "dualpipe-v"] if device == "cpu" and torch.__version__ < "2.13" else []
    return [name for name in _TORCH_SCHEDULES if name not in unfit]


def torch_placement(name: str, ranks: int, chunks_per_rank: int) -> list[int]:
    down = list(range(ranks))
    return down + down[::-1] if name.endswith("-v") else down * chunks_per_rank


def torch_schedule(
    name: str,
    modules: Mapping[int, nn.Module],
    stages: int,
    microbatches: int,
    loss_fn: LossFn,
    device: torch.device,
) -> Any:
    """`modules` are this rank's stages by number."""
    pipelining = import_module("torch.distributed.pipelining")
    own = [pipelining.PipelineStage(module, index, stages, device) for index, module in modules.items()]
    try:
        kind = getattr(pipelining, _TORCH_SCHEDULES[name])
        return kind(own[0] if name in ("gpipe", "1f1b") else own, microbatches, loss_fn=loss_fn)
    except (ValueError, RuntimeError) as error:
        raise ConfigError(f"torch refuses this schedule: {' '.join(str(error).split())}") from None


def torch_pipelining(run: Run, network: nn.Module) -> Contestant:
    settings, mesh = run.settings, run.mesh
    if mesh.world == 1:
        return plain_loop(run, network)
    model = checked_model(run, network, POLICIES, "pp")
    layers = model.layers
    possible = torch_schedules(settings.activations, run.device.type, settings.compile)
    if settings.schedule not in possible:
        how = f"activations {settings.activations}{', compiled' if settings.compile else ''}"
        raise ConfigError(f"with {how}, the engine torch has the schedules {', '.join(possible)}")
    places = torch_placement(settings.schedule, mesh.world, settings.chunks_per_rank or 1)

    stages, own = {}, []
    modules, loss_fn = with_loss(run, [layer.module for layer in layers])
    is_even = setup.partition(settings) == "even"
    bounds = even(layers, len(places)) if is_even else EstimatedWork(layers).equal_cut(len(places))
    for index, (start, end) in enumerate(pairwise(bounds)):
        if places[index] == mesh.rank:
            prepare(run, model, layers[start:end])
            own += layers[start:end]
            stages[index] = nn.Sequential(
                *under_policy(modules[start:end], settings.activations, len(places) - index)
            )
    schedule = torch_schedule(
        settings.schedule, stages, len(places), settings.replica_microbatches, loss_fn, run.device
    )
    optimizer = setup.optimizer(run.task, (named for layer in own for named in layer.named_parameters()))

    def step(inputs: list[Tensor], targets: list[Tensor]) -> Tensor | None:
        losses: list[Tensor] = []
        first = [_whole(inputs).to(run.device)] if places[0] == mesh.rank else []
        last = {"target": _whole(targets).to(run.device), "losses": losses} if places[-1] == mesh.rank else {}
        with setup.autocast(settings, run.device):
            schedule.step(*first, **last, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).detach().mean() if losses else None

    return Contestant(step, optimizer)


def _whole(microbatches: list[Tensor]) -> Tensor:
    """Profiling's microbatches are views of one batch, so no copy is charged to the peer."""
    first = microbatches[0]
    return first.as_strided((len(first) * len(microbatches), *first.shape[1:]), first.stride())


def deepspeed_pipeline(run: Run, network: nn.Module) -> Contestant:
    settings = run.settings
    model = checked_model(run, network, ("store", "checkpoint"), "pp")
    layers = model.layers
    if settings.schedule != "1f1b":
        raise ConfigError("the engine deepspeed has only the schedule 1f1b")
    os.environ.setdefault("DS_ACCELERATOR", run.device.type)
    deepspeed = imported("deepspeed")
    deepspeed.init_distributed(dist.get_backend(), verbose=False)
    prepare(run, model, layers)
    modules, loss_fn = with_loss(run, [layer.module for layer in layers])
    module = deepspeed.PipelineModule(
        modules,
        num_stages=run.mesh.world,
        loss_fn=loss_fn,
        partition_method="type:ResidualBlock",
        activation_checkpoint_interval=int(settings.activations == "checkpoint"),
        checkpointable_layers=["ResidualBlock"],
    )
    optimizer = setup.optimizer(run.task, module.named_parameters())
    config = {
        "train_micro_batch_size_per_gpu": settings.microbatch_size,
        "gradient_accumulation_steps": settings.num_microbatches,
        "steps_per_print": 2**30,
        "pipeline": {
            "activation_checkpoint_interval": int(settings.activations == "checkpoint"),
            "use_reentrant": False,
        },
    }
    engine = deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]

    def step(inputs: list[Tensor], targets: list[Tensor]) -> Tensor | None:
        with setup.autocast(settings, run.device):
            return engine.train_batch(zip(inputs, targets, strict=True))

    return Contestant(step, optimizer)
