"""What the profiling experiment steps, and what all peers need to become one."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from revpipe import shards, tree
from revpipe.checkpoint import zero
from revpipe.cutting.materialize import materialize
from revpipe.cutting.model import LayeredModel
from revpipe.errors import ConfigError
from revpipe.experiments.run import Run
from revpipe.layers.layer import Layer
from revpipe.pipeline import Pipeline


@dataclass(frozen=True)
class Contestant:
    """`step` trains on one batch, optimizer included, and gives the loss on the ranks that know it."""

    step: Callable[[list[Tensor], list[Tensor]], Tensor | None]
    optimizer: torch.optim.Optimizer
    pipe: Pipeline | None = None

    def parameters(self) -> list[Tensor]:
        """Those that this rank trains."""
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def state_by_kind(self) -> dict[str, int]:
        """In bytes."""
        moments = tree.tensors_in(list(zero.own_part(self.optimizer).state.values()))
        kinds = {"parameters": self.parameters(), "gradients": self.parameters(), "optimizer": moments}
        return {kind: sum(shards.local(tensor).nbytes for tensor in own) for kind, own in kinds.items()}


def imported(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise ConfigError(f"the engine {name} is not installed; `make install-peers` installs it") from None


def checked_model(run: Run, network: nn.Module, policies: tuple[str, ...], par_mode: str) -> LayeredModel:
    """`par_mode` is none, pp or dp. A peer runs the ordinary model, unless it reverses."""
    settings, arch, world = run.settings, run.settings.architecture, run.mesh.world
    reversible, pipelined = "reverse" in policies, par_mode == "pp"
    assert settings.batch_size
    for wrong, need in (
        (arch.reversible != reversible, "a reversible model" if reversible else "an ordinary model"),
        (settings.activations not in policies, f"activations {' or '.join(policies)}"),
        (par_mode == "none" and world > 1, "one process"),
        (pipelined and (world == 1 or settings.data_parallel != 1), "par-mode pp"),
        (par_mode == "dp" and not 1 < world == settings.data_parallel, "par-mode dp on several ranks"),
        (pipelined and run.device.type == "cuda" and not run.mesh.nccl, "a GPU for each rank"),
        (pipelined and arch.family == "gpt" and arch.tied, "--tied=false"),
        (par_mode == "dp" and settings.batch_size % world, "a batch of one size for each rank"),
        (
            par_mode != "dp" and settings.batch_size % settings.replica_microbatches,
            "microbatches of one size",
        ),
        (reversible and arch.family == "resnet", "a transformer"),
    ):
        if wrong:
            raise ConfigError(f"the engine {settings.engine} needs {need}")
    return run.task.layered(network)


def prepare(run: Run, model: LayeredModel, layers: list[Layer]) -> None:
    materialize(model, layers, run.device, run.settings.seed)
    if run.settings.compile:
        for layer in layers:
            layer.compiled()
