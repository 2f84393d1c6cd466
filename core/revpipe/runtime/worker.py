"""What one rank keeps from step to step: its stages, its programs, and its links to the other ranks."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import pairwise

import torch
from torch import Tensor

from revpipe._torch import version
from revpipe.checks.copies import EqualCopies
from revpipe.cutting.absent import OtherRanks
from revpipe.cutting.model import LayeredModel
from revpipe.cutting.stage import Stage, StageOptions
from revpipe.cutting.weights import Weights
from revpipe.distributed.buckets import Averaging
from revpipe.distributed.mesh import Mesh
from revpipe.distributed.replicas import Replicas
from revpipe.distributed.tied import TiedWeights
from revpipe.distributed.transport import Transport
from revpipe.errors import ConfigError
from revpipe.layers.graph import in_this_thread
from revpipe.layers.layer import Layer
from revpipe.layers.random_state import random_state_kept
from revpipe.layers.snapshot import Snapshots
from revpipe.policies.layout import segments
from revpipe.runtime.executor import Executor
from revpipe.runtime.grids import Grids
from revpipe.runtime.loss.objective import Objective
from revpipe.runtime.loss.weigher import Weigher
from revpipe.runtime.microbatches import Ending, Microbatches, Work
from revpipe.schedule.actions import Program, Schedule
from revpipe.schedule.generators import forward_only, forwards_first, generate
from revpipe.schedule.lowering import lower, with_reductions
from revpipe.schedule.pace import Pace
from revpipe.schedule.table import is_file

_CACHED_PROGRAMS = 16


class Worker:
    """`layers` are this rank's by index."""

    def __init__(
        self,
        mesh: Mesh,
        model: LayeredModel,
        layers: dict[int, Layer],
        weights: Weights,
        objective: Objective,
    ) -> None:
        self.mesh, self.model, self.layers = mesh, model, layers
        self.weights, self.objective = weights, objective
        mesh.pipeline_group()  # now, while all ranks are here and activations have not yet filled the GPU
        self.replicas = Replicas(mesh, weights)
        self.tied = TiedWeights(mesh, weights)
        self.transport = Transport(mesh)
        self.equal_copies = EqualCopies(mesh, weights)
        self.other_ranks = OtherRanks(weights.usages, model.layers, layers, mesh.rank)
        self.modules = model.run_with(layers.values())
        self.snapshots = Snapshots(self.modules, None if objective.repeatable else objective.loss_fn)

        def names(takers: Iterable[Layer]) -> frozenset[str]:
            return frozenset().union(*map(model.keywords, takers))

        # The side inputs that the first layer takes, that later ones take, and that this rank's take:
        self.input_names, self.later_names = names(model.layers[:1]), names(model.layers[1:])
        self.side_names = names(layers.values())
        self._local_side = self.side_names - names(
            other for other in model.layers if other.index not in layers
        )
        # What the steps so far have shown:
        self.outside: list[Tensor] | None = None  # the tensors besides the model's that get a gradient
        self.grids = Grids(model.layers, layers)
        self._weighers = {training: Weigher(objective) for training in (True, False)}
        self.await_load((), "")

    def weigher(self, training: bool) -> Weigher:
        """A model may compute otherwise in eval mode, so each mode has its own."""
        return self._weighers[training]

    def await_load(self, tensors: Collection[Tensor], refusal: str) -> None:
        """Refuse every call until something has been loaded into this rank's share of those tensors."""
        own = (tensor for _, tensor in self.weights.named(parameters=True) if tensor in tensors)
        self._unloaded, self._refusal = [(tensor, version(tensor)) for tensor in own], refusal

    def refuse_unfit_model(self) -> None:
        """Refuse a call if the model was changed in a way that the stages cannot follow, or awaits a load."""
        if change := self.weights.change():
            raise ConfigError(change)
        if self._unloaded and all(version(tensor) == before for tensor, before in self._unloaded):
            raise ConfigError(self._refusal)

    def build_stages(
        self, schedule: Schedule, bounds: Sequence[int], policies: Sequence[str], pace: Pace
    ) -> None:
        """Build this rank's stages. The plan must keep the layers on their ranks. All ranks call this."""
        self.schedule = schedule
        self.transport.connect(pairwise(schedule.placement))
        self.is_first, self.is_last = (schedule.placement[end] == self.mesh.pp_rank for end in (0, -1))
        self._programs: dict[tuple[bool, int, bool], tuple[Schedule, Program]] = {}
        self._bounds, self._policies, self._pace = bounds, policies, pace
        self._stages = {False: self._build(schedule)}  # by whether the loss waits for all outputs

    def _build(self, schedule: Schedule) -> dict[int, Stage]:
        stages, after_inverted = {}, False
        for number, (start, stop) in enumerate(pairwise(self._bounds)):
            policies = self._policies[start:stop]
            if schedule.placement[number] == self.mesh.pp_rank:
                immediate = number == schedule.stages - 1 and schedule.immediate
                options = StageOptions(
                    after_inverted,
                    immediate,
                    schedule.splits_backward,
                    self.tied.scope,
                    schedule.in_flight[number],
                )
                stages[number] = self.model.stage(
                    [self.layers[i] for i in range(start, stop)], policies, options
                )
            after_inverted = segments(self.model.layers[start:stop], policies)[-1].needs_output
        return stages

    def run(self, work: Work, ending: Ending, averaging: Averaging | None = None) -> Microbatches:
        """Run this rank's program on that work. All ranks call this."""
        device = self.mesh.device
        schedule, program = self._program(work.has_backward, len(work.sizes), work.waits)
        if work.waits not in self._stages:
            self._stages[work.waits] = self._build(forwards_first(self.schedule))
        microbatches = Microbatches(work, ending, device, self._local_side)
        # Backward runs outside autocast, as torch asks; it is switched on for each forward and rerun.
        with (
            self.mesh.watchdog.reporting_errors(),
            random_state_kept(device),
            in_this_thread(),
            torch.autocast(device.type, enabled=False, cache_enabled=False),
            self.tied.catching_strays() if work.has_backward else nullcontext(),
        ):
            stages = self._stages[work.waits]
            Executor(schedule, program, stages, self.transport, microbatches, averaging).run()
        return microbatches

    @contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        flags = [(module, module.training) for module in self.modules.modules()]
        for layer in self.layers.values():
            layer.whole().eval()
        for module, _ in flags:  # the modules around the layers may ask too
            module.training = False
        try:
            yield
        finally:
            for module, training in flags:
                module.training = training

    def can_train_on(self, microbatches: int) -> bool:
        """A schedule from a file cannot be made longer."""
        return microbatches <= self.schedule.microbatches or not is_file(self.schedule.name)

    def _program(self, has_backward: bool, microbatches: int, waits: bool) -> tuple[Schedule, Program]:
        """Return this rank's passes and transfers for a batch of that many microbatches."""
        if (key := (has_backward, microbatches, waits)) not in self._programs:
            schedule = self.schedule
            if not has_backward or not microbatches:
                schedule = forward_only(schedule.placement, microbatches)
            elif microbatches <= schedule.microbatches:
                schedule = schedule.truncated(microbatches)
            else:
                chunks = schedule.stages // schedule.ranks
                schedule = generate(schedule.name, schedule.ranks, microbatches, chunks, schedule.lag)
            schedule = forwards_first(schedule) if waits and has_backward else schedule
            if len(self._programs) >= _CACHED_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            self._programs[key] = schedule, with_reductions(lower(schedule, self._pace)[self.mesh.pp_rank])
        return self._programs[key]
