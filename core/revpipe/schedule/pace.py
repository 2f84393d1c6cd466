"""How long a schedule's passes and transfers are expected to take, which decides where its transfers go.

It is fixed with the plan, and not measured during training, because the transfers' places decide how many
messages a rank holds, which the plan has promised.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from revpipe.choices import count
from revpipe.errors import ConfigError

KINDS = "FBIW"
_TICKS = 240  # in the longest pass


class Pace(NamedTuple):
    """Its times are whole numbers in a unit of its own, so that rounding breaks no tie between two passes."""

    passes: tuple[tuple[int, ...], ...]  # for each stage, the length of each of KINDS
    transfer: int = 0

    @staticmethod
    def of(stages: Sequence[Mapping[str, float]], transfer: float = 0.0) -> "Pace":
        """Make one from each stage's times by kind of pass, in any one unit."""
        tick = max(max(own.values()) for own in stages) / _TICKS or 1.0
        passes = (tuple(max(round(own.get(kind, 0) / tick), 1) for kind in KINDS) for own in stages)
        return Pace(tuple(passes), round(transfer / tick))

    @staticmethod
    def estimated(work: Iterable[tuple[float, float]], latency: float = 0.0) -> "Pace":
        """Make one from each stage's work in its forward pass and in its reruns.

        Each half of a backward pass is taken to be as long as the forward pass. `latency` is counted in mean
        forward passes.
        """
        stages = [{"F": own, "B": 2 * own + reruns, "I": own + reruns, "W": own} for own, reruns in work]
        return Pace.of(stages, latency * sum(own["F"] for own in stages) / len(stages))

    @staticmethod
    def checked(passes: Iterable[Sequence[object]], transfer: object) -> "Pace":
        """Make one from the two fields, as a file has them."""
        lengths = tuple(tuple(count("the length of a pass", own) for own in stage) for stage in passes)
        if any(len(stage) != len(KINDS) for stage in lengths):
            raise ConfigError(f"a pace has {len(KINDS)} lengths for each stage")
        return Pace(lengths, count("the length of a transfer", transfer, least=0))

    def by_kind(self) -> dict[str, Sequence[int]]:
        return dict(zip(KINDS, zip(*self.passes, strict=True), strict=True))
