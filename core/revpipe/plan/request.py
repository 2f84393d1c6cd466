"""What the user asked of a Pipeline, checked, and the plan that follows from it without measuring."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from revpipe.byte_sizes import bytes_in
from revpipe.choices import ACTIVATIONS, MAX_MICROBATCHES, choose, count, is_auto
from revpipe.errors import ConfigError
from revpipe.layers.layer import Layer
from revpipe.plan import partition as partitions
from revpipe.plan.plan import Plan
from revpipe.policies.registry import uniform
from revpipe.schedule.generators import SCHEDULES, placement, record_of
from revpipe.schedule.table import is_file, resolve


@dataclass(frozen=True)
class Request:
    schedule: str
    microbatches: int | None  # None: the planner chooses
    chunks_per_rank: int
    activations: str
    partition: str | tuple[int | str, ...] | None  # None: by cost, unless the planner finds better
    memory_budget: int | None
    total_memory: int | None

    @staticmethod
    def checked(
        schedule: str | Path,
        microbatches: int | str,
        chunks_per_rank: int,
        activations: str,
        partition: str | Sequence[int | str] | None,
        memory_budget: float | str | None,
        total_memory: float | str | None = None,
    ) -> "Request":
        if isinstance(partition, str):
            partition = choose("partition", partition, partitions.PARTITIONS)
        from_file = isinstance(schedule, str | Path) and is_file(schedule)
        chosen = is_auto(microbatches)
        if chosen and from_file:
            raise ConfigError(f"schedule {schedule} fixes num_microbatches, so that cannot be auto")
        return Request(
            str(schedule) if from_file else choose("schedule", schedule, (*SCHEDULES, "auto")),
            None if chosen else count("num_microbatches", microbatches, MAX_MICROBATCHES),
            count("chunks_per_rank", chunks_per_rank),
            choose("activations", activations, (*ACTIVATIONS, "auto")),
            partition if partition is None or isinstance(partition, str) else tuple(partition),
            None if memory_budget is None else bytes_in("memory_budget", memory_budget),
            None if total_memory is None else bytes_in("total_memory", total_memory),
        )

    @property
    def has_budget(self) -> bool:
        return self.memory_budget is not None or self.total_memory is not None

    @property
    def has_auto(self) -> bool:
        return "auto" in (self.schedule, self.activations) or self.microbatches is None

    @property
    def needs_measuring(self) -> bool:
        return self.has_auto or self.has_budget or self.partition == "time"

    def fixed_bounds(
        self, estimate: partitions.EstimatedWork, places: Sequence[int], taper: float | None
    ) -> tuple[int, ...]:
        """Return the cut, as far as it can be made without measuring. `places` has each stage's rank."""
        layers, stages = estimate.layers, len(places)
        if isinstance(self.partition, tuple):
            return partitions.by_hand(layers, stages, self.partition)
        if self.partition == "even":
            bounds = partitions.even(layers, stages)
        elif self.partition == "parameters":
            bounds = partitions.by_parameters(layers, stages)
        elif taper:
            bounds = estimate.tapered_cut(places, taper)
        else:
            bounds = estimate.equal_cut(stages)
        return partitions.with_work_for_all(layers, bounds)

    def first_plan(self, layers: Sequence[Layer], ranks: int) -> Plan:
        """Return the plan, or while something is left to the planner, the most frugal one."""
        name, chunks = self.schedule, self.chunks_per_rank
        if name == "auto":
            name = "interleaved" if chunks > 1 else "1f1b"
        if is_file(name) and self.microbatches:
            places = resolve(name, ranks, self.microbatches).placement
        else:
            places = placement(name, ranks, chunks)
        bounds = self.fixed_bounds(partitions.EstimatedWork(layers), places, record_of(name).taper)
        return Plan(name, chunks, bounds, self.first_policies(layers))

    def first_policies(self, layers: Sequence[Layer]) -> tuple[str, ...]:
        return uniform(layers, "reverse" if self.activations == "auto" else self.activations)
