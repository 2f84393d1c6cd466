"""From a sample batch to one plan that all ranks share."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from revpipe import tree
from revpipe.distributed.mesh import Mesh
from revpipe.distributed.transport import Transport
from revpipe.errors import ConfigError
from revpipe.layers.activation import Activation
from revpipe.layers.context import Autocast, StepContext
from revpipe.layers.layer import Layer
from revpipe.layers.random_state import random_state_kept
from revpipe.plan.costs import LayerCosts
from revpipe.plan.plan import Plan
from revpipe.plan.probe import measure_layers, measure_link
from revpipe.plan.request import Request
from revpipe.plan.search import Search
from revpipe.plan.untouched import left_as_found
from revpipe.runtime.batch import Cut, split
from revpipe.runtime.objective import Losses, LossFn, Objective
from revpipe.schedule.simulator import Link

Sample = tuple[Any, Any, Mapping[str, Any]]


def _largest_microbatch(mesh: Mesh, sample: Sample, microbatches: int, hosted: bool) -> Sample:
    """The same on all ranks, pieced together from those that were given its parts."""
    with mesh.control.together():
        batch = split(*sample, microbatches)
    cuts = mesh.control.gather(None if batch.sizes is None else Cut(batch.sizes, batch.ready_made))
    with mesh.control.together():
        if batch.uncut:
            batch = split(*sample, microbatches, next(filter(None, mesh.in_replica(cuts)), None))
    parts = {"inputs": batch.inputs, "targets": batch.targets, **{f"={k}": v for k, v in batch.side.items()}}
    sizes = [sum(tensor.numel() for tensor in tree.flatten(inputs)[0]) for inputs in batch.inputs or ()]
    offers = mesh.control.gather(([name for name, pieces in parts.items() if pieces], sizes))
    givers = {name: rank for rank in mesh.pipelines()[0] for name in offers[rank][0]}
    if lacking := ({"inputs"} if hosted else {"inputs", "targets"}) - givers.keys():
        raise ConfigError(f"the planner needs a batch to measure, but no rank was given {min(lacking)}")
    index = int(np.argmax(offers[givers["inputs"]][1]))

    def on_host(pieces: Any) -> Any:
        piece = pieces[index % len(pieces)]
        return tree.map_tensors(
            piece, lambda t: t.detach().to("cpu", copy=True).requires_grad_(t.requires_grad)
        )

    shares = mesh.control.gather(
        {name: on_host(parts[name]) for name, giver in givers.items() if giver == mesh.rank}
    )
    whole = {name: piece for share in shares for name, piece in share.items()}
    return whole.pop("inputs"), whole.pop("targets", None), {name[1:]: piece for name, piece in whole.items()}


def measure(
    mesh: Mesh, layers: Sequence[Layer], microbatches: int, loss_fn: LossFn, sample: Sample, compile: bool
) -> LayerCosts:
    """All ranks measure at once, and so compete for the machine as they will in a step."""
    inputs, target, side = _largest_microbatch(mesh, sample, microbatches, layers[0].host is not None)
    (criterion,) = Losses(Objective(loss_fn), [target], [1.0], None, 1.0, mesh.device).each
    ctx = StepContext(
        mesh.device,
        Autocast.for_layers(mesh.device),
        side,
        (0, 0, 0, 0),
        criterion=criterion,
        local_side=frozenset(side),
    )
    with (
        mesh.control.together(),
        random_state_kept(mesh.device),
        left_as_found(layers, loss_fn),
        torch.inference_mode(False),
        torch.autocast(mesh.device.type, enabled=False, cache_enabled=False),
    ):
        costs = measure_layers(layers, Activation.of(inputs).to(mesh.device), ctx, compile)
    return replace(costs, table=np.mean(mesh.control.gather(costs.table), axis=0))


def make_plan(
    mesh: Mesh,
    layers: Sequence[Layer],
    request: Request,
    loss_fn: LossFn,
    sample: Sample,
    compile: bool,
    settled: Plan | None = None,
    ranks: int | None = None,
    link: Link | None = None,
) -> Plan:
    """For the mesh's own pipeline, unless `ranks` and `link` describe another."""
    costs = measure(mesh, layers, request.microbatches, loss_fn, sample, compile)
    link = link or measure_link(mesh, Transport(mesh), int(np.median(costs.output_bytes)))
    with mesh.control.together():
        plan = (
            Search(layers, request, ranks or mesh.pp_size, costs, link, settled).best()
            if mesh.rank == 0
            else None
        )
    plan = mesh.control.gather(plan)[0]
    assert plan is not None
    return plan
