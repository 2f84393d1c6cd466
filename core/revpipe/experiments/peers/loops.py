"""The peers that run whole models in a loop over microbatches: torch alone, DDP, FSDP2 and revlib."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from revpipe.experiments import setup
from revpipe.experiments.peers.checkpointing import POLICIES, under_policy, with_loss
from revpipe.experiments.peers.contestant import Contestant, checked_model, imported, prepare
from revpipe.experiments.run import Run
from revpipe.runtime.loss.objective import LossFn


def _model(run: Run, network: nn.Module, par_mode: str = "dp") -> tuple[nn.Sequential, LossFn]:
    model = checked_model(run, network, POLICIES, par_mode)
    prepare(run, model, model.layers)
    modules, loss_fn = with_loss(run, [layer.module for layer in model.layers])
    return nn.Sequential(*under_policy(modules, run.settings.activations)), loss_fn


def _accumulating(
    run: Run, model: nn.Module, loss_fn: LossFn, unsynced: Callable[[], AbstractContextManager[Any]]
) -> Contestant:
    """Make a contestant of a loop in which all microbatches but the last run within `unsynced`."""
    optimizer = setup.optimizer(run.task, model.named_parameters())

    def step(inputs: list[Tensor], targets: list[Tensor]) -> Tensor:
        total, samples = torch.zeros((), device=run.device), sum(map(len, inputs))
        for x, y in zip(inputs, targets, strict=True):
            with nullcontext() if x is inputs[-1] else unsynced():
                with setup.autocast(run.settings, run.device):
                    loss = loss_fn(model(x), y) * (len(x) / samples)
                loss.backward()
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)  # they stay views of DDP's buckets
        if run.mesh.world > 1:
            torch.distributed.all_reduce(total)
        return total / run.mesh.world

    return Contestant(step, optimizer)


def plain_loop(run: Run, network: nn.Module) -> Contestant:
    return _accumulating(run, *_model(run, network, "none"), nullcontext)


def ddp(run: Run, network: nn.Module) -> Contestant:
    module, loss_fn = _model(run, network)
    model = DistributedDataParallel(module, gradient_as_bucket_view=True)
    return _accumulating(run, model, loss_fn, model.no_sync)


def fsdp(run: Run, network: nn.Module) -> Contestant:
    """It reduces after every microbatch, since to wait would leave each rank with the whole gradient."""
    from torch.distributed.fsdp import fully_shard  # slow to import

    model, loss_fn = _model(run, network)
    mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, run.device.type)  # type: ignore[arg-type]
    for module in (*list(model)[1:-1], model):  # the ends may share a weight, so they stay together
        fully_shard(module, mesh=mesh)
    return _accumulating(run, model, loss_fn, nullcontext)


class _TwoStreams(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.repeat(1, 1, 2)


def revlib_sequence(run: Run, network: nn.Module) -> Contestant:
    model = checked_model(run, network, ("reverse",), "none")
    prepare(run, model, model.layers)
    (embedding, *branches, head), loss_fn = with_loss(run, [layer.module for layer in model.layers])
    body = imported("revlib").ReversibleSequential(*branches, split_dim=-1)
    return _accumulating(run, nn.Sequential(embedding, _TwoStreams(), body, head), loss_fn, nullcontext)
