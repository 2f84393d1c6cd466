"""From a sample batch to one plan that all ranks share."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from revpipe import tree
from revpipe.errors import ConfigError
from revpipe.pipeline.batch import Batch, split
from revpipe.pipeline.ends import BatchEnds, LossFn
from revpipe.pipeline.layers import Layer
from revpipe.pipeline.mesh import Mesh
from revpipe.pipeline.plan import Plan
from revpipe.pipeline.request import Request
from revpipe.pipeline.transport import Transport
from revpipe.planner.costs import LayerCosts
from revpipe.planner.probe import measure_layers, measure_link
from revpipe.planner.search import Search
from revpipe.reversible.replay import Autocast, random_state_kept
from revpipe.schedule.simulator import Link

Sample = tuple[Any, Any, Mapping[str, Any]]


def _largest_microbatch(mesh: Mesh, sample: Sample, microbatches: int) -> Batch:
    """The same on all ranks, pieced together from those that were given its parts."""
    with mesh.together():
        batch = split(*sample, microbatches)
    parts = {"inputs": batch.inputs, "targets": batch.targets, **{f"={k}": v for k, v in batch.side.items()}}
    sizes = [sum(tensor.numel() for tensor in tree.flatten(inputs)[0]) for inputs in batch.inputs or ()]
    offers = mesh.gather(([name for name, pieces in parts.items() if pieces], sizes))[: mesh.ranks]
    givers = {name: rank for rank, (names, _) in enumerate(offers) for name in names}
    if lacking := {"inputs", "targets"} - givers.keys():
        raise ConfigError(f"the planner needs a batch to measure, but no rank was given {min(lacking)}")
    index = int(np.argmax(offers[givers["inputs"]][1]))

    def on_host(pieces: Any) -> Any:
        piece = pieces[index % len(pieces)]
        return tree.map_tensors(
            piece, lambda t: t.detach().to("cpu", copy=True).requires_grad_(t.requires_grad)
        )

    shares = mesh.gather({name: on_host(parts[name]) for name, giver in givers.items() if giver == mesh.rank})
    whole = {name: [piece] for share in shares for name, piece in share.items()}
    inputs, targets = whole.pop("inputs"), whole.pop("targets")
    return Batch((1,), True, inputs, targets, {name[1:]: pieces for name, pieces in whole.items()})


def measure(
    mesh: Mesh, layers: Sequence[Layer], microbatches: int, loss_fn: LossFn, sample: Sample, compile: bool
) -> LayerCosts:
    """All ranks measure at once, and so compete for the machine as they will in a step."""
    batch = _largest_microbatch(mesh, sample, microbatches)
    ends = BatchEnds(batch, mesh.device, (0, 0, 0), Autocast.current(mesh.device), True, loss_fn, [1.0])
    with mesh.together(), random_state_kept(mesh.device), torch.autocast(mesh.device.type, enabled=False):
        costs = measure_layers(layers, ends.enter(0), ends.context(0), compile)
    return replace(costs, table=np.mean(mesh.gather(costs.table), axis=0))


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
    with mesh.together():
        plan = (
            Search(layers, request, ranks or mesh.ranks, costs, link, settled).best()
            if mesh.rank == 0
            else None
        )
    plan = mesh.gather(plan)[0]
    assert plan is not None
    return plan
