"""What one rank keeps from step to step: its stages, its programs, and its links to the other ranks."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

from torch import Tensor, nn

from revpipe.cutting.absent import OtherRanks
from revpipe.cutting.weights import Weights
from revpipe.distributed.copies import Copies
from revpipe.distributed.mesh import Mesh
from revpipe.distributed.replicas import Replicas
from revpipe.distributed.tied import TiedWeights
from revpipe.distributed.transport import Transport
from revpipe.errors import ConfigError
from revpipe.layers.layer import Layer
from revpipe.layers.snapshot import Snapshots
from revpipe.layers.state import version
from revpipe.runtime.grids import Grids
from revpipe.runtime.loss.objective import Objective
from revpipe.runtime.loss.weigher import Weigher
from revpipe.runtime.replay.needs import Needs
from revpipe.runtime.replay.stage import make_stage
from revpipe.runtime.roles import roles
from revpipe.runtime.stage import Stage
from revpipe.schedule.actions import Program, Schedule
from revpipe.schedule.generators import forward_only, generate, waiting
from revpipe.schedule.lowering import lower
from revpipe.schedule.table import is_file

_CACHED_PROGRAMS = 16


class Worker:
    """`layers` are this rank's by index, and `model` has all of them."""

    def __init__(
        self,
        mesh: Mesh,
        model: Sequence[Layer],
        layers: dict[int, Layer],
        weights: Weights,
        objective: Objective,
    ) -> None:
        self.mesh, self.layers, self.weights, self.objective = mesh, layers, weights, objective
        mesh.pipeline_group()  # now, while all ranks are here and activations have not yet filled the GPU
        self.replicas, self.tied = Replicas(mesh, weights), TiedWeights(mesh, weights)
        self.copies, self.other_ranks = (
            Copies(mesh, weights),
            OtherRanks(weights.usages, model, layers, mesh.rank),
        )
        self.transport, self.has_host = Transport(mesh), model[0].host is not None
        self.side_names = frozenset().union(*(layer.keywords for layer in layers.values()))
        self.all_side_names = frozenset().union(*(layer.keywords for layer in model))
        self.local_side = self.side_names.difference(
            *(layer.keywords for layer in model if layer.index not in layers)
        )
        # What the steps so far have shown:
        self.outside: list[Tensor] | None = None  # the tensors besides the model's that get a gradient
        self.weighers = {call: Weigher(objective) for call in ("step", "evaluate")}
        self.weighers["weigh"] = self.weighers["step"]
        self.grids, self.needs = Grids(model, layers), Needs()
        self._model, host = model, model[0].host
        self.held = host.model if host else nn.ModuleList(layer.whole() for layer in layers.values())
        self.snapshots = Snapshots(self.held, None if objective.repeatable else objective.loss_fn)
        self.await_load((), "")

    def await_load(self, tensors: Collection[Tensor], refusal: str) -> None:
        """Refuse every call until something has been loaded into this rank's share of those tensors."""
        own = (tensor for _, tensor in self.weights.named(parameters=True) if tensor in tensors)
        self._unloaded, self._refusal = [(tensor, version(tensor)) for tensor in own], refusal

    def refuse_unloaded(self) -> None:
        if self._unloaded and all(version(tensor) == before for tensor, before in self._unloaded):
            raise ConfigError(self._refusal)

    def follow(self, schedule: Schedule, bounds: Sequence[int], policies: Sequence[str]) -> None:
        """Build this rank's stages. The plan must keep the layers on their ranks. All ranks call this."""
        self.schedule = schedule
        self.transport.connect(pairwise(schedule.placement))
        self.is_first, self.is_last = (schedule.placement[end] == self.mesh.pp_rank for end in (0, -1))
        self._programs: dict[tuple[bool, int, bool], tuple[Schedule, Program]] = {}
        self._bounds, self._policies = bounds, policies
        self._stages = {False: self._build(schedule)}

    def stages(self, waits: bool) -> dict[int, Stage]:
        """Return this rank's. With `waits`, they are for a loss that waits for all outputs."""
        if waits not in self._stages:
            self._stages[waits] = self._build(waiting(self.schedule))
        return self._stages[waits]

    def _build(self, schedule: Schedule) -> dict[int, Stage]:
        policies, spans = self._policies, [slice(start, end) for start, end in pairwise(self._bounds)]
        return {
            stage: make_stage(
                [self.layers[index] for index in range(own.start, own.stop)],
                policies[own],
                after_inverted=stage > 0
                and roles(self._model[spans[stage - 1]], policies[spans[stage - 1]])[-1].needs_output,
                immediate=stage == schedule.stages - 1 and schedule.immediate,
                whole_backward=not schedule.splits_backward,
                scope_of=self.tied.scope,
                needs=self.needs,
            )
            for stage, own in enumerate(spans)
            if schedule.placement[stage] == self.mesh.pp_rank
        }

    @contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        flags = [(module, module.training) for module in self.held.modules()]
        for layer in self.layers.values():
            layer.whole().eval()
        for module, _ in flags:  # a model's own forward may ask, on any rank
            module.training = False
        try:
            yield
        finally:
            for module, training in flags:
                module.training = training

    def can_train_on(self, microbatches: int) -> bool:
        """A schedule from a file cannot be made longer."""
        return microbatches <= self.schedule.microbatches or not is_file(self.schedule.name)

    def program(self, training: bool, microbatches: int, waits: bool) -> tuple[Schedule, Program]:
        """This rank's passes and transfers for a batch of that many microbatches."""
        if (key := (training, microbatches, waits)) not in self._programs:
            schedule = self.schedule
            if not training or not microbatches:
                schedule = forward_only(schedule.placement, microbatches)
            elif microbatches <= schedule.microbatches:
                schedule = schedule.truncated(microbatches)
            else:
                schedule = generate(
                    schedule.name, schedule.ranks, microbatches, schedule.stages // schedule.ranks
                )
            schedule = waiting(schedule) if waits and training else schedule
            if len(self._programs) >= _CACHED_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            self._programs[key] = schedule, lower(schedule)[self.mesh.pp_rank]
        return self._programs[key]
