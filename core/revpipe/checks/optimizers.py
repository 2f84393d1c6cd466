"""Refuses the ordinary torch calls that cannot be right on the parameters of one stage."""

import sys
from collections.abc import Callable, Iterable
from functools import cache, partial, wraps
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.optim.swa_utils import AveragedModel

from revpipe import _torch
from revpipe.cutting import absent
from revpipe.cutting.weights import Weights
from revpipe.distributed.mesh import Mesh
from revpipe.errors import ConfigError
from revpipe.shards import is_sharded


def refuse_wrappers(model: nn.Module) -> None:
    """FSDP and DistributedDataParallel expect one forward and one backward pass of a whole module."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    sharding = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
    for path, module in model.named_modules():
        if isinstance(module, (*sharding, nn.parallel.DistributedDataParallel)):
            what = "fully_shard or FSDP" if isinstance(module, sharding) else "DistributedDataParallel"
            raise ConfigError(
                f"{path or 'the model'} is under {what}, which a Pipeline cannot run; leave that out, pass "
                "data_parallel, and to save memory use ZeroRedundancyOptimizer over pipe.replica_group"
            )


def _parameters(optimizer: Optimizer) -> Iterable[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


class Guard:
    """While it lives, it sees every optimizer's step and every call of torch's `clip_grad_norm_`."""

    def __init__(self, mesh: Mesh, weights: Weights) -> None:
        self._weights = weights
        ranks = (mesh.rank_of(mesh.pp_rank, replica) for replica in range(mesh.replicas))
        self._copies = {mesh.members[rank] for rank in ranks}
        if mesh.pp_size > 1:
            _guards().add(self)

    def _has_any_of(self, optimizer: Optimizer) -> bool:
        own = {parameter for _, parameter in self._weights.named(parameters=True)}
        return not own.isdisjoint(_parameters(optimizer))

    def check_optimizer(self, optimizer: Any) -> None:
        if isinstance(optimizer, torch.optim.LBFGS) and self._has_any_of(optimizer):
            raise ConfigError(
                "LBFGS takes its direction from all of a model's gradients, but a rank has only its own; use "
                "an optimizer that treats each parameter by itself, such as AdamW"
            )
        sharded = sys.modules.get("torch.distributed.optim")
        if sharded and isinstance(optimizer, sharded.ZeroRedundancyOptimizer):
            self._check_sharded(optimizer)

    def _check_sharded(self, optimizer: Any) -> None:
        if not self._has_any_of(optimizer):
            return
        if any(map(is_sharded, _parameters(optimizer))):
            raise ConfigError(
                "ZeroRedundancyOptimizer cannot step tensor-parallel weights; use a plain optimizer, whose "
                "state is split as those weights are"
            )
        if not set(dist.get_process_group_ranks(optimizer.process_group)) <= self._copies:
            raise ConfigError(
                "ZeroRedundancyOptimizer would copy weights between ranks that hold different layers; "
                "pass it process_group=pipe.replica_group"
            )

    def check_clipping(self, gradients: Iterable[Tensor]) -> None:
        """A norm within one layer is right, unless it was meant for all of the rank's parameters."""
        given, weights = set(map(id, gradients)), self._weights
        own = [usage for usage in weights.own if usage.is_parameter and weights[usage].grad is not None]
        clipped = [usage for usage in own if id(weights[usage].grad) in given]
        if clipped and (len(clipped) == len(own) or len({usage.layers[0] for usage in clipped}) > 1):
            raise ConfigError(
                "torch's clip_grad_norm_ would take the norm of this rank's gradients alone; call "
                "pipe.clip_grad_norm_(max_norm) on every rank"
            )


@cache
def _guards() -> WeakSet[Guard]:
    """Return those that live. The first call hooks into torch."""
    guards: WeakSet[Guard] = WeakSet()

    def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        for guard in guards:
            guard.check_optimizer(optimizer)

    def checked_norm(total_norm: Callable[..., Tensor], gradients: Any, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(gradients, list):
            for guard in guards:
                guard.check_clipping(gradients)
        return total_norm(gradients, *args, **kwargs)

    @wraps(update := AveragedModel.update_parameters)
    def update_own_layers(averaged: AveragedModel, model: nn.Module) -> None:
        absent.follow(averaged.module, model)
        update(averaged, model)

    AveragedModel.update_parameters = update_own_layers  # type: ignore[method-assign, assignment]
    register_optimizer_step_pre_hook(torch.compiler.disable(before_step))
    _torch.wrap_clipping_norm(lambda norm: partial(torch.compiler.disable(checked_norm), norm))
    return guards
