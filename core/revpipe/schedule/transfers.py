"""When each pass would run, if transfers wait as they do on a real network.

It replays the lowered programs as the executor does. A rank posts its transfers in their order, and the
receive of an activation not before that is made, since its shapes are unknown until then. Meanwhile the rank
goes on computing. A transfer begins once both ranks have posted it. A rank waits only for the message that a
pass takes, and for a send that it releases.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from revpipe.schedule.actions import Message, Pass, Program, Reduce, Schedule


@dataclass(frozen=True)
class StageCost:
    """One stage's costs for one microbatch."""

    seconds: dict[str, float]  # of each kind of pass
    peak: dict[str, int] = field(default_factory=lambda: dict.fromkeys("FBIW", 0))  # bytes while it runs
    held: int = 0  # from forward to backward
    held_for_w: int = 0  # from I to W
    forward_message: int = 0  # what it sends
    backward_message: int = 0
    ahead: float = 0.0  # the seconds of a backward pass that need no message


@dataclass(frozen=True)
class Link:
    latency: float = 0.0
    bandwidth: float = float("inf")  # bytes a second
    occupies: bool = False  # the ranks' own processors do the copying, at both ends
    serial: bool = False  # the transfers between two ranks take turns, whichever way they go, as on NCCL

    def delay(self, size: int) -> float:
        return self.latency + size / self.bandwidth


def message_bytes(costs: Sequence[StageCost], message: Message | None) -> int:
    if message is None:
        return 0
    sender = costs[message.source]
    return sender.forward_message if message.forward else sender.backward_message


class Simulation:
    """`links[s]` joins the stages s and s + 1. `starts` are laid out like the schedule's orders."""

    def __init__(
        self,
        schedule: Schedule,
        programs: Sequence[Program],
        costs: Sequence[StageCost],
        links: Sequence[Link],
    ) -> None:
        self._schedule, self._costs, self._links = schedule, costs, links
        self.starts: list[list[float]] = [[] for _ in programs]
        self.ends = [0.0] * len(programs)
        self._busy_until: dict[frozenset[int], float] = {}  # by pair of ranks
        self._queued: list[deque[tuple[Message, int, float]]] = [deque() for _ in programs]
        self._last_posted = [0.0] * len(programs)
        self._arrivals: dict[Message, float] = {}
        self._remaining = [deque(program) for program in programs]
        self._woken = set(range(len(programs)))
        while self._woken:
            self._advance(self._woken.pop())
        assert not any(self._remaining)

    def _advance(self, rank: int) -> None:
        """Run the rank until it waits for a transfer whose end is not yet known."""
        actions, now, places = self._remaining[rank], self.ends[rank], self._schedule.placement
        while actions:
            action = actions[0]
            if isinstance(action, Pass):
                cost, message = self._costs[action.stage], self._schedule.consumes(action)
                if message and places[message.source] != rank:
                    if message not in self._arrivals:
                        break
                    now = max(now, self._arrivals[message] - (0.0 if message.forward else cost.ahead))
                self.starts[rank].append(now)
                now += cost.seconds[action.kind]
            elif isinstance(action, Reduce):
                pass  # its time is not simulated
            elif action.kind == "release":
                if action.message not in self._arrivals:
                    break
                now = max(now, self._arrivals[action.message])
            else:
                self._queued[rank].append((action.message, action.partner, now))
                self._match(rank)
                if (link := self._links[min(action.message[:2])]).occupies:
                    now += link.delay(message_bytes(self._costs, action.message))
            actions.popleft()
        self.ends[rank] = now

    def _match(self, first: int) -> None:
        """Time the transfers that both their ranks have come to. All ranks post them in one order."""
        ranks = [first]
        while ranks:
            own = self._queued[rank := ranks.pop()]
            while own and (other := self._queued[own[0][1]]) and other[0][0] == own[0][0]:
                message, partner, reached = own.popleft()
                begin = self._post(message, {rank: reached, partner: other.popleft()[2]})
                link, pair = self._links[min(message[:2])], frozenset((rank, partner))
                if link.serial:
                    begin = max(begin, self._busy_until.get(pair, 0.0))
                end = begin + link.delay(message_bytes(self._costs, message))
                self._arrivals[message] = self._busy_until[pair] = end
                self._woken |= pair
                ranks.append(partner)

    def _post(self, message: Message, reached: dict[int, float]) -> float:
        """Return when both ranks have posted it. `reached` says when each came to it in its program."""
        made = reached[self._schedule.placement[message.source]] if message.forward else 0.0
        for rank, time in reached.items():
            self._last_posted[rank] = max(self._last_posted[rank], time, made)
        return max(self._last_posted[rank] for rank in reached)
