"""A Pipeline's plan in force, from the first one to the planner's, or to the one that a checkpoint needs."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor, nn

from revpipe import tree
from revpipe.errors import ConfigError, RevpipeWarning
from revpipe.layers.context import Autocast
from revpipe.layers.coupling import set_chunks
from revpipe.layers.layer import Layer
from revpipe.log import logger
from revpipe.plan.pacing import estimated_pace
from revpipe.plan.partition import EstimatedWork
from revpipe.plan.plan import Plan
from revpipe.plan.planning import Planner
from revpipe.plan.sample import Given
from revpipe.plan.tiling import set_tiles
from revpipe.runtime.call import Call
from revpipe.runtime.loss.criteria import Weighting
from revpipe.runtime.loss.mixing import mixes_samples
from revpipe.schedule.table import resolve

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class ReplanNeeded(Exception):
    """A step has found that its loss does not add up as the plan assumes. It is raised on all ranks."""

    def __init__(self, weighting: Weighting) -> None:
        self.weighting = weighting


class CurrentPlan:
    """It holds a Pipeline's plan. Making it needs no other rank, but `measure`, `replan` and `repeat` do."""

    def __init__(self, planner: Planner, given: Plan | str | Path | None, has_sample: bool) -> None:
        self._planner, request = planner, planner.request
        self._sample: tuple[Given, Autocast] | None = None
        self.needs_planning = given is None and request.needs_measuring
        if (
            self.needs_planning
            and not has_sample
            and (request.partition == "time" or not request.microbatches)
        ):
            what = "partition='time'" if request.microbatches else "num_microbatches='auto'"
            raise ConfigError(f"{what} measures the layers, so it needs sample=(inputs, targets)")
        self._is_measured = self.needs_planning
        self._has_told = planner.objective.over_batch  # that the microbatches' losses do not add up
        self._may_mix = self.needs_planning and not request.microbatches  # until a trial shows otherwise
        if self._may_mix:
            _refuse_batch_norm(planner.model.layers)
        if given is None:
            self._take(planner.first_plan(), request.microbatches or 1)
        else:
            plan = given if isinstance(given, Plan) else Plan.load(given)
            self._take(plan, plan.microbatches(request.microbatches))

    def _take(self, plan: Plan, microbatches: int) -> None:
        layers, ranks = self._planner.model.layers, self._planner.mesh.pp_size
        schedule = resolve(plan.schedule, ranks, microbatches, plan.chunks_per_rank, plan.lag)
        plan.check(len(layers), schedule.stages, ranks)
        set_chunks(layers, plan.branch_chunks)
        set_tiles(layers, () if self._planner.compile else plan.tiled)
        self.plan, self.schedule = plan, schedule
        self.pace = plan.pace or estimated_pace(
            EstimatedWork(layers), plan.schedule, plan.bounds, plan.activations
        )

    def _adopt(self, plan: Plan) -> None:
        self._take(plan, plan.microbatches(self._planner.request.microbatches))
        self.needs_planning = False
        if self._planner.mesh.rank == 0:
            logger.info("revpipe: the plan is %s", plan)

    def measure(self, sample: Given, placed: bool) -> None:
        """Have the planner make a plan. If the layers are `placed` already, the cut stays."""
        self._adopt(self._planner.plan(sample, self.plan if placed else None))
        if self.plan.num_microbatches:
            autocast = Autocast.current(self._planner.mesh.device.type)
            self._sample = tree.map_tensors(sample, _on_host), autocast

    def refuse_mixing(self, call: Call) -> None:
        """Refuse a model whose result depends on the number of microbatches, if the planner chose that."""
        if self._may_mix and not call.is_listed:
            if mixes_samples(call):
                raise _mixing_refusal("a layer")
            self._may_mix = False

    def check_weighting(self, weighting: Weighting) -> None:
        """Raise ReplanNeeded if the planner did not reckon with a step that has this weighting."""
        planner = self._planner
        if self._is_measured and weighting.waits and not planner.whole_batch:
            raise ReplanNeeded(weighting)
        if self._is_measured and weighting.merges and planner.request.has_budget:
            raise ConfigError(
                "the loss needs the whole batch, and the model's outputs for microbatches cannot be joined, "
                "so no plan can keep to the budget; pass num_microbatches=1, or loss_weight if a weighted "
                "mean of the microbatches' losses is meant"
            )
        if (weighting.waits or weighting.merges) and not self._has_told and planner.mesh.rank == 0:
            self._has_told = True
            how = "it is called once, on all outputs" if weighting.waits else "a batch runs as one microbatch"
            where = ", in each replica by itself" if planner.mesh.replicas > 1 else ""
            logger.info("revpipe: the microbatches' losses do not add up to the batch's, so %s%s", how, where)

    def replan(self, sample: Given, whole_batch: Weighting, has_begun: bool) -> None:
        """Plan for a loss that waits. Once training `has_begun`, the microbatches stay."""
        self._planner = replace(self._planner, whole_batch=whole_batch)
        if has_begun and (number := self.plan.num_microbatches):
            self._adopt(
                self._planner.plan_for(number, self.plan.branch_chunks, self.plan.tiled, sample, self.plan)
            )
        else:
            self.measure(sample, placed=True)

    def repeat(self, earlier: Plan, replicas: int) -> bool:
        """Go back to the microbatches of a plan for that many replicas. Return whether anything changed."""
        planner, plan = self._planner, self.plan
        number = -(-earlier.microbatches(None) * replicas // planner.mesh.replicas)
        chunks = None if planner.compile else earlier.branch_chunks  # compiling changes the rounding anyway
        tiled = () if planner.compile else earlier.tiled
        if (number, chunks, tiled) == (self.schedule.microbatches, plan.branch_chunks, plan.tiled):
            return False
        if planner.request.microbatches not in (None, number):  # the user has asked for another number
            return False
        try:
            if not self._sample:
                raise ConfigError("it was given a plan or a number")
            sample, autocast = self._sample
            with autocast.applied():
                self._adopt(planner.plan_for(number, chunks, tiled, sample, plan))
        except ConfigError as error:
            self._take(plan, self.schedule.microbatches)
            warnings.warn(
                f"the checkpoint's microbatches and chunks cannot be repeated by this Pipeline ({error}), so "
                "rounding and dropout will differ; to repeat them, pass the checkpoint's plan.json as plan",
                RevpipeWarning,
                stacklevel=4,
            )
        return self.plan is not plan


def _mixing_refusal(what: str) -> ConfigError:
    return ConfigError(
        f"{what} mixes the samples of a microbatch, so the result would depend on what "
        "num_microbatches='auto' chooses; give a number, or the plan of an earlier run"
    )


def _refuse_batch_norm(layers: Sequence[Layer]) -> None:
    for path, part in (part for layer in layers for part in layer.parts):
        for name, module in part.named_modules(prefix=path):
            if isinstance(module, _BATCH_NORMS) and (module.training or not module.track_running_stats):
                raise _mixing_refusal(f"the BatchNorm {name}")


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().requires_grad_(tensor.requires_grad)
