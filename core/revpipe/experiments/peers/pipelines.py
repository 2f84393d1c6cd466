"""Other libraries on the same model, data, loss and optimizer, for the profiling experiment."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from revpipe.cutting.materialize import materialize
from revpipe.errors import ConfigError
from revpipe.experiments import setup
from revpipe.experiments.run import Run
from revpipe.layers.layer import Layer
from revpipe.models.blocks import ResidualBlock
from revpipe.pipeline import Pipeline
from revpipe.plan.partition import by_cost

_TORCH_SCHEDULES = {
    "gpipe": "ScheduleGPipe",
    "1f1b": "Schedule1F1B",
    "interleaved": "ScheduleInterleaved1F1B",
    "looped-bfs": "ScheduleLoopedBFS",
    "zb-h1": "ScheduleInterleavedZeroBubble",
    "zb-v": "ScheduleZBVZeroBubble",
    "dualpipe-v": "ScheduleDualPipeV",
}
SPLIT_BACKWARD = ("zb-h1", "zb-v", "dualpipe-v")


@dataclass(frozen=True)
class Contestant:
    """`step` trains on one batch, optimizer included, and gives the loss on the ranks that know it."""

    step: Callable[[list[Tensor], list[Tensor]], Tensor | None]
    optimizer: torch.optim.Optimizer
    pipe: Pipeline | None = None


class _Checkpointed(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: Tensor) -> Tensor:
        return checkpoint(self.block, x, use_reentrant=False)


def _imported(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise ConfigError(f"the engine {name} is not installed; `make install-peers` installs it") from None


def _check(
    run: Run, network: nn.Module, reversible: bool, modes: tuple[str, ...], pipelined: bool
) -> list[Layer]:
    settings, arch = run.settings, run.settings.architecture
    assert settings.batch_size and settings.num_microbatches
    for wrong, need in (
        (arch.reversible != reversible, "a reversible model" if reversible else "an ordinary model"),
        (settings.activations not in modes, f"activations {' or '.join(modes)}"),
        (
            pipelined != (run.mesh.world > 1) or settings.data_parallel != 1,
            "par-mode pp" if pipelined else "one process",
        ),
        (pipelined and arch.family == "gpt" and arch.tied, "--tied=false"),
        (settings.batch_size % settings.num_microbatches, "microbatches of one size"),
        (reversible and arch.family == "resnet", "a transformer"),
    ):
        if wrong:
            raise ConfigError(f"the engine {settings.engine} needs {need}")
    return run.task.layers(network)


def _prepare(run: Run, layers: list[Layer]) -> None:
    materialize(layers, run.device, run.settings.seed)
    for layer in layers if run.settings.compile else ():
        layer.compiled()


def torch_pipelining(run: Run, network: nn.Module) -> Contestant:
    settings, mesh = run.settings, run.mesh
    layers = _check(run, network, False, ("store", "checkpoint"), pipelined=True)
    if settings.schedule not in _TORCH_SCHEDULES:
        raise ConfigError(f"the engine torch has the schedules {', '.join(_TORCH_SCHEDULES)}")
    if settings.compile and settings.schedule in SPLIT_BACKWARD:
        raise ConfigError(f"the engine torch cannot split a compiled backward, as {settings.schedule} needs")
    pipelining, places = import_module("torch.distributed.pipelining"), list(range(mesh.world))
    places = (
        places + places[::-1]
        if settings.schedule.endswith("-v")
        else places * (settings.chunks_per_rank or 1)
    )

    def wrapped(module: nn.Module) -> nn.Module:
        return (
            _Checkpointed(module)
            if settings.activations == "checkpoint" and isinstance(module, ResidualBlock)
            else module
        )

    stages, own = [], []
    for index, (start, end) in enumerate(pairwise(by_cost(layers, len(places)))):
        if places[index] == mesh.rank:
            _prepare(run, layers[start:end])
            own += layers[start:end]
            module = nn.Sequential(*(wrapped(layer.module) for layer in layers[start:end]))
            stages.append(pipelining.PipelineStage(module, index, len(places), run.device))
    single = settings.schedule in ("gpipe", "1f1b")
    try:
        kind = getattr(pipelining, _TORCH_SCHEDULES[settings.schedule])
        schedule = kind(
            stages[0] if single else stages, settings.num_microbatches, loss_fn=run.task.spec.loss_fn
        )
    except (ValueError, RuntimeError) as error:
        raise ConfigError(f"torch refuses this schedule: {' '.join(str(error).split())}") from None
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
    layers = _check(run, network, False, ("store", "checkpoint"), pipelined=True)
    if settings.schedule != "1f1b":
        raise ConfigError("the engine deepspeed has only the schedule 1f1b")
    os.environ.setdefault("DS_ACCELERATOR", run.device.type)
    deepspeed = _imported("deepspeed")
    deepspeed.init_distributed(dist.get_backend(), verbose=False)
    _prepare(run, layers)
    module = deepspeed.PipelineModule(
        [layer.module for layer in layers],
        num_stages=run.mesh.world,
        loss_fn=run.task.spec.loss_fn,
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


def revlib_sequence(run: Run, network: nn.Module) -> Contestant:
    settings, loss_fn = run.settings, run.task.spec.loss_fn
    layers = _check(run, network, True, ("reverse",), pipelined=False)
    _prepare(run, layers)
    embedding, *branches, head = (layer.module for layer in layers)
    body = _imported("revlib").ReversibleSequential(*branches, split_dim=-1)
    optimizer = setup.optimizer(run.task, network.named_parameters())

    def step(inputs: list[Tensor], targets: list[Tensor]) -> Tensor | None:
        total = torch.zeros((), device=run.device)
        for x, y in zip(inputs, targets, strict=True):
            with setup.autocast(settings, run.device):
                loss = loss_fn(
                    head(body(embedding(x.to(run.device)).repeat(1, 1, 2))), y.to(run.device)
                ) / len(inputs)
            loss.backward()
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        return total

    return Contestant(step, optimizer)


PEERS = {"torch": torch_pipelining, "deepspeed": deepspeed_pipeline, "revlib": revlib_sequence}
