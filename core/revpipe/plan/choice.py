"""A Pipeline's plan in force, from the first one to the planner's, or to the one that a checkpoint needs."""

import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from revpipe import tree
from revpipe.errors import ConfigError, RevpipeWarning
from revpipe.layers.context import Autocast
from revpipe.layers.coupling import set_chunks
from revpipe.layers.layer import Layer
from revpipe.plan.losses import Unplanned, expecting
from revpipe.plan.plan import Plan
from revpipe.plan.planning import Planner
from revpipe.plan.sample import Given
from revpipe.runtime.loss.criteria import Weighting
from revpipe.schedule.table import resolve


class Choice:
    """Making it needs no other rank, and `measure`, `replan` and `repeat` need all."""

    def __init__(self, planner: Planner, given: Plan | str | Path | None, has_sample: bool) -> None:
        self._planner, request = planner, planner.request
        self._sample: tuple[Given, Autocast] | None = None
        self.is_open = given is None and request.needs_measuring  # the planner has yet to speak
        if self.is_open and not has_sample and (request.partition == "time" or not request.microbatches):
            what = "partition='time'" if request.microbatches else "num_microbatches='auto'"
            raise ConfigError(f"{what} measures the layers, so it needs sample=(inputs, targets)")
        self._is_measured = self.is_open
        self.chooses_microbatches = self.is_open and not request.microbatches
        if self.chooses_microbatches:
            _refuse_batch_norm(planner.layers)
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
        try:
            self._adopt(self._planner.plan(sample, self.plan if placed else None))
        except Unplanned as found:  # by the rehearsal
            self._expect(found.weighting)
            self._adopt(self._planner.plan(sample, self.plan if placed else None))
        if self.plan.num_microbatches:
            self._sample = (
                tree.map_tensors(sample, _on_host),
                Autocast.current(self._planner.mesh.device.type),
            )

    def _expect(self, weighting: Weighting) -> None:
        if not weighting.merges:
            self._planner = replace(self._planner, waiting=weighting)
        elif self._planner.request.memory_budget:
            raise ConfigError(
                "the loss needs the whole batch, and the model's outputs for microbatches cannot be joined, "
                "so no plan can keep to memory_budget; pass num_microbatches=1, or loss_weight if a weighted "
                "mean of the microbatches' losses is meant"
            )
        else:
            self._planner = replace(self._planner, rehearses=False)

    def prepare(self, weighting: Weighting) -> None:
        """Raise Unplanned if a step with that weighting would not keep to the budget."""
        if self._is_measured and self._planner.request.memory_budget:
            expecting(self._planner.waiting)(weighting)

    def replan(self, sample: Given, weighting: Weighting, has_begun: bool) -> None:
        """Plan for that weighting. Once training `has_begun`, the microbatches stay."""
        self._expect(weighting)
        if has_begun and (number := self.plan.num_microbatches):
            self._adopt(self._planner.plan_for(number, self.plan.branch_chunks, sample, self.plan))
        else:
            self.measure(sample, placed=True)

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


def mixing_refusal(what: str) -> ConfigError:
    return ConfigError(
        f"{what} mixes the samples of a microbatch, so the result would depend on what "
        "num_microbatches='auto' chooses; give a number, or the plan of an earlier run"
    )


def _refuse_batch_norm(layers: Sequence[Layer]) -> None:
    for path, part in (part for layer in layers for part in layer.parts):
        for name, module in part.named_modules(prefix=path):
            if isinstance(module, _BatchNorm) and (module.training or not module.track_running_stats):
                raise mixing_refusal(f"the BatchNorm {name}")


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().requires_grad_(tensor.requires_grad)
