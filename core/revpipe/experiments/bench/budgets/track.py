"""Builds contestants within one launch, and times them in turn. Every rank gets the same figures."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from revpipe.distributed.mesh import Mesh
from revpipe.experiments.profiling import Profiling
from revpipe.experiments.run import Run
from revpipe.experiments.settings import Settings


@dataclass
class Entrant:
    name: str
    settings: dict[str, Any]
    peaks: list[int] = field(default_factory=list)  # of activations, by rank
    states: list[int] = field(default_factory=list)  # weights, gradients and optimizer state, by rank
    bytes_sent: int = 0
    seconds: list[float] = field(default_factory=list)

    @property
    def pace(self) -> float:
        return geometric_mean(self.seconds)

    @property
    def total(self) -> int:
        """The fullest rank's memory."""
        return max(map(sum, zip(self.peaks, self.states, strict=True)))


class Track:
    """Each contestant is a profiling run in `folder`, with the `common` settings under its own."""

    def __init__(self, mesh: Mesh, common: dict[str, Any], folder: Path) -> None:
        self.mesh, self.common, self._folder = mesh, common, folder
        self._built: dict[str, Profiling] = {}

    def enter(self, entrant: Entrant, timed: bool = True) -> Profiling:
        """Build it. The step that measures its memory also warms it up."""
        own = {"exp_mode": "profiling", "measure": "memory,time" if timed else "memory", "warmup_steps": 0}
        own |= {"out": str(self._folder / entrant.name), "overwrite": True}
        settings = Settings.parsed({**self.common, **entrant.settings, **own}).resolved(self.mesh.world)
        profiling = Profiling(Run(settings, self.mesh, {}))
        profiling.prepare()
        self._built[entrant.name] = profiling
        summary = profiling.summary
        entrant.peaks, entrant.states = summary["peak_activation_bytes"], summary["state_bytes"]
        entrant.bytes_sent, entrant.seconds = sum(summary.get("bytes_sent_per_step", ())), []
        return profiling

    def round(self, entrants: Sequence[Entrant]) -> None:
        """A step each, in an order that is reversed from one round to the next."""
        for entrant in entrants[:: -1 if len(entrants[0].seconds) % 2 else 1]:
            entrant.seconds.append(self._built[entrant.name].timed_step())

    def clear(self) -> None:
        while self._built:
            self._built.popitem()[1].finish()
        gc.collect()
