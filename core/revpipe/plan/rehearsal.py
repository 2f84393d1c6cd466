"""Times real steps of a plan, on a copy of the model.

The probe times each layer alone, with its weights in the cache and for a few milliseconds. A step has neither
advantage, its passes vary in length, and it has bookkeeping of its own.
"""

import gc
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from itertools import count, islice
from statistics import median_low
from typing import Any

import torch

from revpipe.cutting.weights import Weights, usages
from revpipe.distributed.mesh import Mesh
from revpipe.errors import StreamError
from revpipe.layers.coupling import set_chunks
from revpipe.layers.layer import Layer
from revpipe.layers.random_state import random_state_kept
from revpipe.measure.memory import release_cache
from revpipe.measure.timing import seconds
from revpipe.plan.copies import of_one_rank
from revpipe.plan.losses import expecting
from revpipe.plan.plan import Plan
from revpipe.plan.sample import Given
from revpipe.plan.untouched import Gradients, left_as_found
from revpipe.runtime.call import Call
from revpipe.runtime.loss.criteria import Weighting
from revpipe.runtime.loss.objective import Objective
from revpipe.runtime.step import Step
from revpipe.runtime.worker import Worker
from revpipe.schedule.actions import Schedule

_FEWEST_STEPS, _MOST_STEPS = 2, 9


def median_seconds(
    times: Generator[float, None, None], allowance: float, progress: Callable[[str], Any]
) -> float | None:
    """Of as many steps as fit into the allowance. The lower median, since the first also allocates."""
    taken: list[float] = []
    with closing(times):
        for latest in islice(times, _MOST_STEPS):
            taken.append(latest)
            progress(f"{len(taken)} steps of the best plan timed")
            if len(taken) >= _FEWEST_STEPS and sum(taken) + latest > allowance:
                break
    return median_low(taken) if taken else None


def steps(
    mesh: Mesh,
    layers: Sequence[Layer],
    objective: Objective,
    waiting: Weighting | None,
    plan: Plan,
    schedule: Schedule,
    batch: Given,
    compile: bool,
) -> Generator[float, None, None]:
    """Each one's seconds. There are none if the copy has no room, or if its random weights are unfit."""
    owners = plan.owners(schedule)
    indices = [index for index, owner in enumerate(owners) if owner == mesh.pp_rank]
    if not all(mesh.control.gather(_has_room(mesh.device, [layers[index] for index in indices], plan))):
        return
    with (
        random_state_kept(mesh.device),
        left_as_found(layers, objective) as gradients,
        torch.inference_mode(False),
    ):
        with mesh.control.together():
            twins = of_one_rank(layers, indices, mesh.device)
            set_chunks(twins, plan.branch_chunks)
            own = {index: twins[index].compiled() if compile else twins[index] for index in indices}
        worker = Worker(mesh, twins, own, Weights(usages(twins), own, owners), objective)
        worker.follow(schedule, plan.bounds, plan.activations)
        try:
            for number in count():
                yield max(mesh.control.gather(_timed_step(worker, number, batch, gradients, waiting)))
        except StreamError:  # raised on all ranks
            return
        finally:
            del worker, twins, own
            gc.collect()  # the real layers are about to need the memory
            release_cache(mesh.device)


def _has_room(device: torch.device, layers: Sequence[Layer], plan: Plan) -> bool:
    """A GPU may already hold the real layers."""
    weights = sum(p.nbytes * (1 + p.requires_grad) for layer in layers for p in layer.whole().parameters())
    needed = weights + 2 * max(plan.predicted_bytes or [0])  # with as much again for the allocator's gaps
    return device.type != "cuda" or needed <= torch.cuda.mem_get_info(device)[0]


def _timed_step(
    worker: Worker, number: int, batch: Given, gradients: Gradients, waiting: Weighting | None
) -> float:
    def run() -> None:
        step = Step(Call(worker, "step", number, *batch), None, expecting(waiting))
        step.make_audit = lambda: gradients
        step.run()

    taken = seconds(worker.mesh.device, run)
    for _, parameter in worker.weights.named(parameters=True):
        parameter.grad = None
    return taken
