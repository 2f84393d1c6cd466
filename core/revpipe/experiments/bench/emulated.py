"""revpipe's schedules and torch's on more ranks than there are cores.

Times are emulated: the executors and the transfers are real, but the branches wait in place of computing.
Peaks are measured on a real transformer of the same depth, with the same number of microbatches.
"""

import gc
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from revpipe.distributed.mesh import Mesh
from revpipe.experiments.bench.scripts import Table, on_each_rank
from revpipe.experiments.emulation import Wait, stage_seconds, waiting_blocks
from revpipe.experiments.peers.checkpointing import under_policy
from revpipe.experiments.peers.pipelines import torch_placement, torch_schedule, torch_schedules
from revpipe.measure.memory import peak_bytes
from revpipe.measure.timing import seconds
from revpipe.models import architecture
from revpipe.models.blocks import transformer
from revpipe.own_forward.model import layered
from revpipe.pipeline import Pipeline
from revpipe.plan.links import Links, measure_links
from revpipe.plan.partition import EstimatedWork
from revpipe.schedule.generators import SCHEDULES
from revpipe.schedule.lowering import lower
from revpipe.schedule.simulator import lower_bound
from revpipe.schedule.transfers import Link, Simulation, StageCost

ROUNDS, RANKS = 1, (4, 8, 16)
_WAIT = 0.02  # seconds
_BLOCKS, _MICROBATCHES = 4, 4  # for each rank
_TOKENS, _WIDTH = 64, 32  # of a microbatch
_MAIN = ("1f1b", "interleaved", "tapered-v", "zb-v")  # revpipe's others run only on up to `_ALL_UP_TO` ranks
_ALL_UP_TO, _DEEPER_UP_TO = 8, 4


class Entry(NamedTuple):
    engine: str
    schedule: str
    chunks: int
    policy: str


class Trainer(NamedTuple):
    step: Callable[[], object]
    parameters: list[nn.Parameter]
    pipe: Pipeline | None = None


def _entries(ranks: int) -> list[Entry]:
    names = [name for name in SCHEDULES if name in _MAIN or ranks <= _ALL_UP_TO]
    ours = [Entry("revpipe", name, SCHEDULES[name].usual_chunks, "reverse") for name in names]
    ours.insert(names.index("tapered-v") + 1, Entry("revpipe", "tapered-v", 3, "reverse"))
    theirs = [
        Entry("torch", name, 1 if name in ("gpipe", "1f1b") else 2, "checkpoint")
        for name in torch_schedules("checkpoint", "cpu", compile=False)
    ]
    return [*ours, *theirs, Entry("torch", "1f1b", 1, "store")]


def _trainer(mesh: Mesh, entry: Entry, blocks: int, body: Callable[[Any], nn.Module]) -> Trainer:
    """`body` makes the blocks of an architecture."""
    is_ours, microbatches = entry.engine == "revpipe", _MICROBATCHES * mesh.world
    arch = architecture(
        "revgpt-tiny" if is_ours else "gpt-tiny", depth=blocks * mesh.world, width=_WIDTH, heads=1
    )
    torch.manual_seed(0)
    with torch.device("meta" if is_ours else "cpu"):  # or a first step would free the other ranks' weights
        model = nn.Sequential(nn.Linear(1, _WIDTH), body(arch), nn.Linear((1 + is_ours) * _WIDTH, 1))
    x = torch.randn(microbatches, _TOKENS, 1)
    if is_ours:
        options: dict[str, Any] = {
            "schedule": entry.schedule,
            "chunks_per_rank": entry.chunks,
            "device": "cpu",
        }
        pipe = Pipeline(model, loss_fn=nn.MSELoss(), num_microbatches=microbatches, **options)
        return Trainer(partial(pipe.step, x, x), list(pipe.parameters()), pipe)
    layers, places = layered(model, None).layers, torch_placement(entry.schedule, mesh.world, entry.chunks)
    stages = {
        index: nn.Sequential(*under_policy([layer.module for layer in layers[start:end]], entry.policy))
        for index, (start, end) in enumerate(pairwise(EstimatedWork(layers).equal_cut(len(places))))
        if places[index] == mesh.rank
    }
    schedule = torch_schedule(entry.schedule, stages, len(places), microbatches, F.mse_loss, mesh.device)
    first, last = [x] if places[0] == mesh.rank else [], {"target": x} if places[-1] == mesh.rank else {}
    parameters = [parameter for stage in stages.values() for parameter in stage.parameters()]
    return Trainer(partial(schedule.step, *first, **last, return_outputs=False), parameters)


def _peak_kib(mesh: Mesh, entry: Entry, blocks: int) -> str:
    """Return the fullest rank's in a first step, so that buffers which an engine keeps are counted."""
    trainer = _trainer(mesh, entry, blocks, partial(transformer, causal=True))
    for parameter in trainer.parameters:
        parameter.grad = torch.zeros_like(parameter)
    grads = [parameter.grad for parameter in trainer.parameters]  # held, or the meter would see them freed
    gc.collect()
    peak = peak_bytes(mesh.device, trainer.step)
    del grads
    return f"{max(mesh.gather(peak)) / 1024:.0f}"


def _predictions(pipe: Pipeline, wait: float, links: Links) -> tuple[float, float]:
    """Return the lower bound and the simulated time, from the waits alone and from the measured links."""
    plan, schedule, stream = pipe.plan, pipe.schedule, 4 * _TOKENS * _WIDTH
    costs = [
        StageCost(lengths, forward_message=2 * stream, backward_message=4 * stream)
        for lengths in stage_seconds(plan, wait, reversible=True)
    ]
    simulation = Simulation(schedule, lower(schedule, pipe.pace), costs, links.along(schedule.placement))
    return lower_bound(schedule, costs, Link()), max(simulation.ends)


def _row(mesh: Mesh, entry: Entry, rounds: int, wait_seconds: float, links: Links) -> dict[str, str]:
    wait = Wait(0.0)
    trainer = _trainer(mesh, entry, _BLOCKS, partial(waiting_blocks, wait=wait))
    trainer.step()  # a first step makes checks and buffers of its own
    wait.seconds, times = wait_seconds, []
    gc.collect()
    for _ in range(rounds):
        mesh.gather(None)
        times.append(max(mesh.gather(seconds(mesh.device, trainer.step))))
    bound, simulated = _predictions(trainer.pipe, wait_seconds, links) if trainer.pipe else (0, 0)
    is_deepened = mesh.world <= _DEEPER_UP_TO
    return {
        "Engine": entry.engine,
        "Schedule": entry.schedule + (f", {entry.chunks} chunks" if entry.chunks > 2 else ""),
        "Activations": entry.policy,
        "Emulated s": f"{median(times):.2f}",
        "Simulated s": f"{simulated:.2f}" if simulated else "",
        "Bound s": f"{bound:.2f}" if bound else "",
        "Measured peak KiB": _peak_kib(mesh, entry, _BLOCKS),
        **({"Three times as deep": _peak_kib(mesh, entry, 3 * _BLOCKS)} if is_deepened else {}),
    }


def table(mesh: Mesh, rounds: int, scale: float) -> Table:
    """`scale` is a factor on the waits."""
    links = measure_links(mesh, 4 * _TOKENS * _WIDTH)
    return [_row(mesh, entry, rounds, _WAIT * scale, links) for entry in _entries(mesh.world)]


if __name__ == "__main__":
    on_each_rank(table)
