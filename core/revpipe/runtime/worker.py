"""What one rank keeps from step to step: its stages, its programs, and its links to the other ranks."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor

from revpipe.cutting.foreign import Foreign
from revpipe.cutting.weights import Weights
from revpipe.distributed.copies import Copies
from revpipe.distributed.mesh import Mesh
from revpipe.distributed.replicas import Replicas
from revpipe.distributed.tied import TiedWeights
from revpipe.distributed.transport import Transport
from revpipe.layers.layer import Layer
from revpipe.runtime.objective import Objective
from revpipe.runtime.replay.needs import Needs
from revpipe.runtime.replay.stage import make_stage
from revpipe.runtime.roles import roles
from revpipe.schedule.actions import Program, Schedule
from revpipe.schedule.generators import forward_only, generate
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
        self.copies, self.foreign = Copies(mesh, weights), Foreign(weights.usages, model, layers, mesh.rank)
        self.transport, self.has_host = Transport(mesh), model[0].host is not None
        self.side_names = frozenset().union(*(layer.keywords for layer in layers.values()))
        self.all_side_names = frozenset().union(*(layer.keywords for layer in model))
        self.local_side = self.side_names.difference(
            *(layer.keywords for layer in model if layer.index not in layers)
        )
        # What the steps so far have shown:
        self.outside: list[Tensor] | None = None  # the tensors besides the model's that get a gradient
        self.uneven_loss = False  # a step's gradient had to be rescaled at its end
        self.outside_checked = False  # whether outside modules' gradients are averaged over the replicas
        self.needs = Needs()
        self.warned: set[str] = set()
        self._model = model

    def follow(self, schedule: Schedule, bounds: Sequence[int], policies: Sequence[str]) -> None:
        """Build this rank's stages. The plan must keep the layers on their ranks. All ranks call this."""
        self.schedule = schedule
        self.transport.connect(pairwise(schedule.placement))
        self._programs: dict[tuple[bool, int], tuple[Schedule, Program]] = {}
        spans = [slice(start, end) for start, end in pairwise(bounds)]
        self.stages = {
            stage: make_stage(
                [self.layers[index] for index in range(start, end)],
                policies[start:end],
                after_inverted=stage > 0
                and roles(self._model[spans[stage - 1]], policies[spans[stage - 1]])[-1].needs_output,
                immediate=stage == schedule.stages - 1 and schedule.immediate,
                whole_backward=not schedule.splits_backward,
                scope_of=self.tied.scope,
                needs=self.needs,
            )
            for stage, (start, end) in enumerate(pairwise(bounds))
            if schedule.placement[stage] == self.mesh.pp_rank
        }

    def can_train_on(self, microbatches: int) -> bool:
        """A schedule from a file cannot be made longer."""
        return microbatches <= self.schedule.microbatches or not is_file(self.schedule.name)

    def program(self, training: bool, microbatches: int) -> tuple[Schedule, Program]:
        """This rank's passes and transfers for a batch of that many microbatches."""
        if (training, microbatches) not in self._programs:
            schedule = self.schedule
            if not training or not microbatches:
                schedule = forward_only(schedule.placement, microbatches)
            elif microbatches <= schedule.microbatches:
                schedule = schedule.truncated(microbatches)
            else:
                schedule = generate(
                    schedule.name, schedule.ranks, microbatches, schedule.stages // schedule.ranks
                )
            if len(self._programs) >= _CACHED_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            self._programs[training, microbatches] = schedule, lower(schedule)[self.mesh.pp_rank]
        return self._programs[training, microbatches]
