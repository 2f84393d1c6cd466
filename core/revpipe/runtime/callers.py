"""Carries backward on into the caller's inputs and side inputs, where they need a gradient."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from revpipe import tree
from revpipe.cutting import absent
from revpipe.distributed.mesh import Mesh
from revpipe.errors import ConfigError
from revpipe.layers.activation import Spec, spec_of
from revpipe.layers.graph import leaves
from revpipe.runtime.worker import Worker


def parameters_behind(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the parameters from which the tensors were computed."""
    found = [*leaves(tensor.grad_fn for tensor in tensors), *(tensor for tensor in tensors if tensor.is_leaf)]
    return [leaf for leaf in found if isinstance(leaf, nn.Parameter)]


def refuse_shared_weights(worker: Worker, tensors: Sequence[Tensor]) -> None:
    """The model's own parameters may go into the arguments only where this rank has their one copy."""
    if worker.mesh.world == 1 or not tensors:
        return
    weights = worker.weights
    copied = {
        id(weights[usage]): usage.name
        for usage in weights.own
        if worker.mesh.replicas > 1 or len(weights.ranks_of(usage)) > 1
    }
    for parameter in parameters_behind(tensors):
        if name := copied.get(id(parameter)) or absent.name_of(parameter):
            raise ConfigError(
                f"an argument of the step was computed from {name}, which rank {worker.mesh.rank} does not "
                "train alone; compute it in a layer of the model"
            )


def merged_specs(mesh: Mesh, names: Collection[str], side: Mapping[str, list[Any]]) -> dict[str, Spec]:
    """Return the specs of those side inputs, once their microbatches are merged. Every rank must ask."""
    own = {name: spec_of(tree.needing_grad(side[name])) for name in names if name in side}
    return {name: spec for one in mesh.in_replica(mesh.gather(own)) for name, spec in one.items() if spec}


def side_gradients(
    worker: Worker,
    specs: Mapping[str, Spec],
    given: Mapping[str, list[Any]],
    caught: Mapping[tuple[str, int], Tensor],
    reached: Collection[tuple[str, int]],
) -> list[tuple[Tensor, Tensor]]:
    """Return each tensor of the side inputs with its gradient, summed over the stages.

    `caught` has this rank's parts, by the side input's name and the tensor's number, and `reached` says which
    any rank has a part of.
    """
    mesh, pairs = worker.mesh, []
    for name, spec in sorted(specs.items()):
        tensors = tree.needing_grad(given.get(name, []))
        if not tensors and name in worker.side_names and name in given:
            raise ConfigError(
                f"the side input {name!r} needs a gradient on other ranks, but not on {mesh.rank}"
            )
        for index, (shape, dtype) in enumerate(spec):
            if (name, index) in reached:
                total = torch.zeros(shape, dtype=dtype, device=mesh.device)
                if (name, index) in caught:
                    total.copy_(caught[name, index])
                mesh.all_reduce(total, mesh.pipeline_group())
                if tensors:
                    pairs.append((tensors[index], total))
    return pairs


def carry_back(pairs: Sequence[tuple[Tensor, Tensor]], gain: float, replicas: int) -> list[Tensor]:
    """Run backward from the caller's tensors, and return the parameters reached.

    The given gradients are `gain` times the loss's. A module outside the pipeline has a copy in each replica.
    As under DistributedDataParallel, each copy gets a gradient such that their mean is the loss's.
    """
    if not pairs:
        return []
    behind = [parameters_behind([tensor]) if replicas > 1 else [] for tensor, _ in pairs]
    grads = [
        grad.to(tensor.device) / (gain / replicas if parameters else gain)
        for (tensor, grad), parameters in zip(pairs, behind, strict=True)
    ]
    torch.autograd.backward([tensor for tensor, _ in pairs], grads)
    return list(dict.fromkeys(parameter for parameters in behind for parameter in parameters))


def average_over_replicas(mesh: Mesh, parameters: Sequence[Tensor]) -> None:
    """Give the copies of those outside parameters the mean of their gradients. Every rank must call this."""
    everyone = mesh.gather(spec_of(list(parameters)))
    first = mesh.pipelines()[0]
    if any(everyone[a] != everyone[b] for own in mesh.pipelines() for a, b in zip(own, first, strict=True)):
        raise ConfigError(
            "the arguments of the step come from other parameters in one replica than in another, so their "
            "gradients cannot be averaged; make those modules layers of the model"
        )
    for parameter in parameters:
        grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        total = mesh.all_reduce(grad.to_dense().to(mesh.device) / mesh.replicas, mesh.replica_group())
        total = total.to(parameter.device)
        parameter.grad = total.to_sparse(grad.sparse_dim()) if grad.is_sparse else total
