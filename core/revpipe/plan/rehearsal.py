"""Times real steps of a plan, on a copy of the model.

The probe times each layer alone, with its weights in the cache and for a few milliseconds. A step has neither
advantage, its passes vary in length, and it has bookkeeping of its own.
"""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import Any

import torch

from revpipe.cutting.weights import Weights, usages
from revpipe.distributed.mesh import Mesh
from revpipe.errors import StreamError
from revpipe.layers.coupling import set_chunks
from revpipe.layers.layer import Layer
from revpipe.layers.random_state import random_state_kept
from revpipe.measure.timing import seconds
from revpipe.plan.copies import of_one_rank
from revpipe.plan.plan import Plan
from revpipe.plan.sample import Given
from revpipe.plan.untouched import left_as_found
from revpipe.runtime.objective import Objective
from revpipe.runtime.step import Step
from revpipe.runtime.worker import Worker
from revpipe.schedule.actions import Schedule

SECONDS = 12.0  # no further step begins that would end later
_MOST_STEPS = 9


def rehearsed_seconds(
    mesh: Mesh,
    layers: Sequence[Layer],
    objective: Objective,
    plan: Plan,
    schedule: Schedule,
    batch: Given,
    compile: bool,
    progress: Callable[[str], Any],
) -> float | None:
    """A step's median time. None if the copy's values are unfit, as when its weights are not yet read."""
    owners = plan.owners(schedule)
    times: list[float] = []
    indices = [index for index, owner in enumerate(owners) if owner == mesh.pp_rank]
    with (
        random_state_kept(mesh.device),
        left_as_found(layers, objective.loss_fn),
        torch.inference_mode(False),
    ):
        with mesh.control.together():
            twins = of_one_rank(layers, indices, mesh.device)
            set_chunks(twins, plan.branch_chunks)
            own = {index: twins[index].compiled() if compile else twins[index] for index in indices}
        worker = Worker(mesh, twins, own, Weights(usages(twins), own, owners), objective)
        worker.follow(schedule, plan.bounds, plan.activations)
        try:
            while len(times) < 2 or (len(times) < _MOST_STEPS and sum(times) + times[-1] < SECONDS):
                progress(f"timing step {len(times) + 1} of the best plan")
                taken = seconds(mesh.device, partial(Step(worker, "step", len(times), None).run, *batch))
                times.append(max(mesh.control.gather(taken)))
                for _, parameter in worker.weights.named(parameters=True):
                    parameter.grad = None
        except StreamError:  # raised on all ranks
            return None
        finally:
            del worker, twins, own
            gc.collect()  # the real layers are about to need the memory
    return median(times[1:])  # the first one also looks for misuse, and allocates
