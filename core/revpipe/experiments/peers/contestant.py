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
        """Return the parameters that this rank trains."""
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def state_by_kind(self) -> dict[str, int]:
        """Return the bytes of the parameters, of their gradients and of the optimizer's state."""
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
    reversible = "reverse" in policies
    assert settings.batch_size
    needs = {
        "a reversible model" if reversible else "an ordinary model": arch.reversible == reversible,
        f"activations {' or '.join(policies)}": settings.activations in policies,
    }
    if par_mode == "dp":
        needs["par-mode dp on several ranks"] = 1 < world == settings.data_parallel
        needs["a batch of one size for each rank"] = settings.batch_size % world == 0
    elif par_mode == "pp":
        needs["par-mode pp"] = world > 1 and settings.data_parallel == 1
        needs["a GPU for each rank"] = run.device.type != "cuda" or run.mesh.nccl
        needs["--tied=false"] = not (arch.is_language_model and arch.tied)
    else:
        needs["one process"] = world == 1
    if par_mode != "dp":
        needs["microbatches of one size"] = settings.batch_size % settings.replica_microbatches == 0
    if reversible:
        needs["a transformer"] = arch.family != "resnet"
    if unmet := [need for need, is_met in needs.items() if not is_met]:
        raise ConfigError(f"the engine {settings.engine} needs {unmet[0]}")
    return run.task.layered(network)


def prepare(run: Run, model: LayeredModel, layers: list[Layer]) -> None:
    materialize(model, layers, run.device, run.settings.seed)
    if run.settings.compile:
        for layer in layers:
            layer.compiled()
