"""A plan: the schedule, the cut, and what each layer keeps for its backward."""

import re
from collections import Counter
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from revpipe.byte_sizes import readable
from revpipe.choices import ACTIVATIONS, MAX_MICROBATCHES, choose, count
from revpipe.errors import ConfigError
from revpipe.files import read_versioned, write_json
from revpipe.schedule.actions import Schedule
from revpipe.schedule.pace import Pace

FORMAT_VERSION = 4


@dataclass(frozen=True)
class Plan:
    """How a Pipeline runs. `pipe.plan` is the one in force, and `Pipeline(plan=...)` repeats it.

    Example:
        >>> plan = Plan("1f1b", 1, bounds=(0, 2, 3), activations=("store", "checkpoint", "store"))
        >>> print(plan)
        schedule 1f1b, 2 stages
          stage 0: layers 0 to 1 (1 store, 1 checkpoint)
          stage 1: layers 2 to 2 (1 store)

    Args:
        schedule: A schedule's name, or the path of its CSV file.
        chunks_per_rank: The number of stages on each rank.
        bounds: Stage s has the layers from `bounds[s]` to `bounds[s + 1] - 1`.
        activations: Each layer's policy, such as `store`, `checkpoint` or `reverse`.
        predicted_seconds: A step's time in the planner's simulation.
        predicted_bytes: The planner's prediction of each rank's peak activation memory.
        num_microbatches: That of a replica, if the planner chose it.
        branch_chunks: For each layer, into how many chunks the planner cuts its microbatch, if it cuts any.
            A branch with 1 keeps the `chunks` of its block.
        explanation: The planner's sentences on what bound the plan, and what more memory would buy.
        tiled: The paths of the modules that run on a few positions at a time.
        predicted_total_bytes: Each rank's peak with its weights, their gradients and AdamW's state.
        lag: Under `tapered-v`, the microbatches by which a rank trails the one above it. The default is 2.
        pace: The relative lengths of the stages' passes and of a transfer, by which receives are posted. By
            default they are estimated from the weights.

    Raises:
        ConfigError: From `load`, for a file that is not a plan, and from a Pipeline that it does not fit.
    """

    schedule: str
    chunks_per_rank: int
    bounds: tuple[int, ...]
    activations: tuple[str, ...]
    predicted_seconds: float | None = None
    predicted_bytes: tuple[int, ...] | None = None
    num_microbatches: int | None = None
    branch_chunks: tuple[int, ...] | None = None
    explanation: tuple[str, ...] = ()
    tiled: tuple[str, ...] = ()
    predicted_total_bytes: tuple[int, ...] | None = None
    lag: int | None = None
    pace: Pace | None = None

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    def save(self, path: str | Path) -> None:
        write_json(Path(path), self.to_dict())

    @staticmethod
    def load(path: str | Path) -> "Plan":
        record = read_versioned(Path(path), FORMAT_VERSION)
        try:
            predicted, number, chunks, totals = map(
                record.get, ("predicted_bytes", "num_microbatches", "branch_chunks", "predicted_total_bytes")
            )
            return Plan(
                str(record["schedule"]),
                int(record["chunks_per_rank"]),
                tuple(map(int, record["bounds"])),
                tuple(choose("activations", policy, ACTIVATIONS) for policy in record["activations"]),
                record.get("predicted_seconds"),
                None if predicted is None else tuple(predicted),
                None if number is None else count("num_microbatches", number, MAX_MICROBATCHES),
                None if chunks is None else tuple(count("branch_chunks", own) for own in chunks),
                tuple(map(str, record.get("explanation", ()))),
                tuple(map(str, record.get("tiled", ()))),
                None if totals is None else tuple(totals),
                None if record.get("lag") is None else count("lag", record["lag"]),
                None if record.get("pace") is None else Pace.checked(*record["pace"]),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise ConfigError(f"{path} is not a plan: {type(error).__name__} {error}") from None

    def check(self, layers: int, stages: int, ranks: int) -> None:
        if len(self.bounds) != stages + 1 and (meant := (len(self.bounds) - 1) * ranks / stages).is_integer():
            raise ConfigError(f"the plan is for a pipeline of {meant:.0f} ranks, but this one has {ranks}")
        fits = len(self.activations) == layers and len(self.bounds) == stages + 1
        if not fits or self.bounds[0] != 0 or self.bounds[-1] != layers:
            raise ConfigError(
                f"the plan is for {len(self.activations)} layers in {len(self.bounds) - 1} stages, "
                f"not {layers} in {stages}"
            )
        if any(start >= end for start, end in pairwise(self.bounds)):
            raise ConfigError(f"the plan's bounds {list(self.bounds)} leave a stage empty")
        for policy in self.activations:
            choose("activations", policy, ACTIVATIONS)
        if self.pace is not None and len(self.pace.passes) != stages:
            raise ConfigError(
                f"the plan has a pace for {len(self.pace.passes)} stages, not {stages}; set it to None"
            )
        if self.branch_chunks is not None and len(self.branch_chunks) != layers:
            raise ConfigError(
                f"the plan has branch_chunks for {len(self.branch_chunks)} layers, not {layers}"
            )

    def owners(self, schedule: Schedule) -> list[int]:
        """Return each layer's pipeline rank."""
        stages = zip(schedule.placement, pairwise(self.bounds), strict=True)
        return [rank for rank, (start, end) in stages for _ in range(start, end)]

    def microbatches(self, asked: int | None) -> int:
        """Return the number to run it with. `asked` is None for `auto`."""
        if not (number := self.num_microbatches or asked):
            raise ConfigError(
                "the plan did not choose num_microbatches, so give the number that it was made for"
            )
        if asked not in (None, number):
            raise ConfigError(
                f"the plan is for {number} microbatches, not {asked}; set num_microbatches to auto"
            )
        return number

    def __str__(self) -> str:
        lines = [f"schedule {self.schedule}, {len(self.bounds) - 1} stages"]
        lines[0] += f", {self.num_microbatches} microbatches" if self.num_microbatches else ""
        lines[0] += f", lag {self.lag}" if self.lag else ""
        chunks = self.branch_chunks or [1] * len(self.activations)
        named = [
            f"{policy} in {n} chunks" if n > 1 else policy
            for policy, n in zip(self.activations, chunks, strict=True)
        ]
        for stage, (start, end) in enumerate(pairwise(self.bounds)):
            policies = ", ".join(f"{n} {policy}" for policy, n in Counter(named[start:end]).items())
            lines.append(f"  stage {stage}: layers {start} to {end - 1} ({policies})")
        if self.tiled:
            names = dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", path, count=1) for path in self.tiled)
            lines.append(f"  in tiles: {', '.join(names)}")
        if self.predicted_seconds is not None and self.predicted_bytes is not None:
            peaks = ", ".join(f"{peak / 2**20:.2f}" for peak in self.predicted_bytes)
            lines.append(f"simulated: {self.predicted_seconds:.3g} s a step; peak MiB by rank {peaks}")
        if self.predicted_total_bytes is not None:
            totals = ", ".join(map(readable, self.predicted_total_bytes))
            lines.append(f"with weights, gradients and optimizer state: {totals}")
        return "\n".join([*lines, *self.explanation])
