"""The data that the executor, the checker, the simulator and the diagrams all read."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple


class Pass(NamedTuple):
    """One stage's work on one microbatch.

    `kind` is F (forward), B (backward), or the two halves of B: I (input gradient), W (weight gradient).
    """

    stage: int
    kind: str
    microbatch: int

    def __str__(self) -> str:
        return f"{self.stage}{self.kind}{self.microbatch}"


class Message(NamedTuple):
    """What stage `source` hands to its neighbour `target` for one microbatch."""

    source: int
    target: int
    microbatch: int

    @property
    def forward(self) -> bool:
        return self.target > self.source

    def __str__(self) -> str:
        return f"microbatch {self.microbatch} from stage {self.source} to {self.target}"


class Transfer(NamedTuple):
    """`send` or `recv` starts a transfer with `partner`; `release` awaits a send and frees its buffers."""

    kind: str
    message: Message
    partner: int


class Reduce(NamedTuple):
    """The pass that follows completes that stage's gradients, and the replicas average them as it goes."""

    stage: int


Progress = Callable[[int], object]  # is told how many more passes are done
Action = Pass | Transfer | Reduce
Program = tuple[Action, ...]


@dataclass(frozen=True)
class Schedule:
    """Each rank's passes, in the order in which it computes them."""

    name: str
    orders: tuple[tuple[Pass, ...], ...]
    placement: tuple[int, ...]  # the rank of each stage
    microbatches: int
    lag: int = 0  # with which it was generated, if its kind has one

    @property
    def ranks(self) -> int:
        return len(self.orders)

    @property
    def stages(self) -> int:
        return len(self.placement)

    @cached_property
    def immediate(self) -> bool:
        """It is true if every forward of the last stage is followed at once by its own backward."""
        order = self.orders[self.placement[-1]]
        return all(
            after.stage == this.stage and after.microbatch == this.microbatch
            for this, after in zip(order, order[1:], strict=False)  # noqa: RUF007
            if this.kind == "F" and this.stage == self.stages - 1
        )

    @cached_property
    def in_flight(self) -> tuple[int, ...]:
        """For each stage, the most microbatches between their forward and their backward pass."""
        now, most = [0] * self.stages, [1] * self.stages
        for action in (action for order in self.orders for action in order if action.kind != "W"):
            now[action.stage] += 1 if action.kind == "F" else -1
            most[action.stage] = max(most[action.stage], now[action.stage])
        return tuple(most)

    @cached_property
    def splits_backward(self) -> bool:
        return any(action.kind == "W" for order in self.orders for action in order)

    def consumes(self, action: Pass) -> Message | None:
        source = action.stage + (-1 if action.kind == "F" else 1)
        if action.kind == "W" or not 0 <= source < self.stages:
            return None
        return Message(source, action.stage, action.microbatch)

    def produces(self, action: Pass) -> Message | None:
        target = action.stage + (1 if action.kind == "F" else -1)
        if action.kind == "W" or not 0 <= target < self.stages:
            return None
        return Message(action.stage, target, action.microbatch)

    def truncated(self, microbatches: int) -> "Schedule":
        """Return it without the later microbatches. Dropping whole microbatches cannot add a deadlock."""
        if microbatches == self.microbatches:
            return self
        orders = tuple(tuple(p for p in order if p.microbatch < microbatches) for order in self.orders)
        return replace(self, orders=orders, microbatches=microbatches)
