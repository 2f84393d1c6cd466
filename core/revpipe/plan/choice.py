"""A Pipeline's plan in force, from the first one to the planner's, or to the one that a checkpoint needs."""

import sys
import warnings
from pathlib import Path

from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from revpipe import tree
from revpipe.errors import ConfigError, RevpipeWarning
from revpipe.layers.context import Autocast
from revpipe.layers.coupling import set_chunks
from revpipe.plan.plan import Plan
from revpipe.plan.planning import Planner
from revpipe.plan.sample import Given
from revpipe.schedule.table import resolve


class Choice:
    """Making it needs no other rank, and `measure` and `repeat` need all."""

    def __init__(self, planner: Planner, given: Plan | str | Path | None, has_sample: bool) -> None:
        self._planner, request = planner, planner.request
        self._sample: tuple[Given, Autocast] | None = None
        self.is_open = given is None and request.needs_measuring  # the planner has yet to speak
        if self.is_open and not has_sample and (request.partition == "time" or not request.microbatches):
            what = "partition='time'" if request.microbatches else "num_microbatches='auto'"
            raise ConfigError(f"{what} measures the layers, so it needs sample=(inputs, targets)")
        if given is None:
            self._take(request.first_plan(planner.layers, planner.mesh.pp_size), request.microbatches or 1)
        else:
            plan = given if isinstance(given, Plan) else Plan.load(given)
            self._take(plan, plan.microbatches(request.microbatches))

    def _take(self, plan: Plan, microbatches: int) -> None:
        layers, ranks = self._planner.layers, self._planner.mesh.pp_size
        schedule = resolve(plan.schedule, ranks, microbatches, plan.chunks_per_rank)
        plan.check(len(layers), schedule.stages, ranks)
        set_chunks(layers, plan.branch_chunks)
        self.plan, self.schedule = plan, schedule

    def _adopt(self, plan: Plan) -> None:
        self._take(plan, plan.microbatches(self._planner.request.microbatches))
        self.is_open = False
        if self._planner.mesh.rank == 0:
            print(f"revpipe plan: {plan}", file=sys.stderr)

    def measure(self, sample: Given, placed: bool) -> None:
        """If the layers are `placed` already, the cut stays."""
        self._adopt(self._planner.plan(sample, self.plan if placed else None))
        if not self.plan.num_microbatches:
            return
        self._sample = tree.map_tensors(sample, _on_host), Autocast.current(self._planner.mesh.device.type)
        modules = (module for layer in self._planner.layers for module in layer.whole().modules())
        if any(isinstance(module, _BatchNorm) and module.training for module in modules):
            warnings.warn(
                f"BatchNorm takes its statistics over a microbatch, so the planner's choice of "
                f"{self.plan.num_microbatches} microbatches bears on what the model learns",
                RevpipeWarning,
                stacklevel=3,
            )

    def repeat(self, earlier: Plan, replicas: int) -> bool:
        """Go back to the microbatches of a plan for that many replicas. Returns whether anything changed."""
        planner, plan = self._planner, self.plan
        number = -(-earlier.microbatches(None) * replicas // planner.mesh.replicas)
        chunks = None if planner.compile else earlier.branch_chunks  # compiling changes the rounding anyway
        if (number, chunks) == (self.schedule.microbatches, plan.branch_chunks):
            return False
        if planner.request.microbatches not in (None, number):  # the user has asked for another number
            return False
        try:
            if not self._sample:
                raise ConfigError("it was given a plan or a number")
            sample, autocast = self._sample
            with autocast.applied():
                self._adopt(planner.plan_for(number, chunks, sample, plan))
        except ConfigError as error:
            set_chunks(planner.layers, plan.branch_chunks)
            warnings.warn(
                f"the checkpoint's microbatches and chunks cannot be repeated by this Pipeline ({error}), so "
                "rounding and dropout will differ; to repeat them, pass the checkpoint's plan.json as plan",
                RevpipeWarning,
                stacklevel=4,
            )
        return self.plan is not plan


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().requires_grad_(tensor.requires_grad)
