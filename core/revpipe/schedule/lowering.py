"""Adds the transfers to a schedule, so that it is safe on NCCL.

NCCL matches messages by order alone, and a send may block until its receive is posted. So all
transfers get one global order (by the time at which a dry run produces them) and every rank issues
its share in that order. The earliest unfinished transfer can then always complete.

A send follows the pass that makes its message. The receive precedes the pass during which the dry run makes
that message, so that it travels while the rank computes. The dry run's pace bears on a program's speed and on
its buffers, but never on its safety. A quick stage gets no further ahead of a slow one in it than the
schedule needs, or their messages would pile up.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence

from revpipe.schedule.actions import Action, Message, Pass, Program, Reduce, Schedule, Transfer
from revpipe.schedule.generators import record_of
from revpipe.schedule.pace import Pace
from revpipe.schedule.timing import start_times

# A message that is made after this share of a backward pass is received after that pass, which spares a
# buffer at the peak of memory. That holds only if transfers are not known to take time.
_TOO_LATE = 0.75


def lower(schedule: Schedule, pace: Pace | None = None) -> tuple[Program, ...]:
    """Return each rank's program: its passes and its transfers. By default the ranks are equally loaded."""
    run = _DryRun(schedule, pace or _usual_pace(schedule))
    # By rank, and by the number of the pass that they precede:
    transfers: list[dict[int, list[Action]]] = [defaultdict(list) for _ in schedule.orders]
    releases: list[dict[int, list[Action]]] = [defaultdict(list) for _ in schedule.orders]
    latest = [0] * schedule.ranks  # the place of each rank's last transfer so far
    for message in run.in_global_order():
        sender, receiver = schedule.placement[message.source], schedule.placement[message.target]
        latest[sender] = run.maker[message] + 1
        latest[receiver] = max(run.place_of_receive(message), latest[receiver])
        transfers[sender][latest[sender]].append(Transfer("send", message, receiver))
        transfers[receiver][latest[receiver]].append(Transfer("recv", message, sender))
        place = run.place_of_release(message, latest[receiver])
        releases[sender][place].append(Transfer("release", message, receiver))
    return tuple(map(_merged, schedule.orders, transfers, releases))


def _merged(
    order: Sequence[Pass], transfers: Mapping[int, list[Action]], releases: Mapping[int, list[Action]]
) -> Program:
    program: list[Action] = []
    for place in range(len(order) + 1):
        program += (*transfers.get(place, ()), *releases.get(place, ()), *order[place : place + 1])
    return tuple(program)


def with_reductions(program: Program) -> Program:
    """Return it with a Reduce before the last pass that adds to each stage's gradients."""
    lasts = {
        action.stage: place
        for place, action in enumerate(program)
        if isinstance(action, Pass) and action.kind in "BW"
    }
    actions = list(program)
    for stage in sorted(lasts, key=lasts.__getitem__, reverse=True):
        actions.insert(lasts[stage], Reduce(stage))
    return tuple(actions)


def _usual_pace(schedule: Schedule) -> Pace:
    taper = record_of(schedule.name).taper or 1
    return Pace.estimated((1 if stage < schedule.ranks else taper, 0) for stage in range(schedule.stages))


def _gates(schedule: Schedule, spare: int) -> dict[Pass, tuple[int, int]]:
    """Return the `gates` by which no more messages wait between two stages than at the usual pace.

    `spare` more are allowed. The run at the usual pace passes these gates, so they cannot deadlock.
    """
    starts, ranks = start_times(schedule, _usual_pace(schedule).by_kind()), schedule.placement
    # By the stages that a message is from and to:
    makers: dict[tuple[int, int], list[tuple[Pass, float]]] = defaultdict(list)
    takers: dict[tuple[int, int], list[int]] = defaultdict(list)
    for order, began in zip(schedule.orders, starts, strict=True):
        for place, action in enumerate(order):
            if made := schedule.produces(action):
                makers[made[:2]].append((action, began[place]))
            if taken := schedule.consumes(action):
                takers[taken[:2]].append(place)
    gates: dict[Pass, tuple[int, int]] = {}
    for (source, target), own in makers.items():
        if (rank := ranks[target]) != ranks[source]:
            places = takers[source, target]
            times = [starts[rank][place] for place in places]
            waiting = max(number - bisect_left(times, start) for number, (_, start) in enumerate(own))
            later = own[waiting + spare + 1 :]
            gates |= {action: (rank, place) for (action, _), place in zip(later, places, strict=False)}
    return gates


class _DryRun:
    """When each pass would run at that pace. A *place* is the number of a pass in its order."""

    def __init__(self, schedule: Schedule, pace: Pace) -> None:
        self._schedule, self._ranks = schedule, schedule.placement
        self._transfer = pace.transfer
        lengths, delays = pace.by_kind(), [pace.transfer] * schedule.stages
        gates = _gates(schedule, spare=1 if pace.transfer else 0)
        self._starts = start_times(schedule, lengths, delays, delays, gates=gates)
        self._ends: list[list[float]] = [[] for _ in schedule.orders]
        # For a message to be received during each pass:
        self._deadlines: list[list[float]] = [[] for _ in schedule.orders]
        self._made: dict[Message, float] = {}  # those that go to another rank
        self.maker: dict[Message, int] = {}
        self._taker: dict[Message | None, int] = {}
        for rank, order in enumerate(schedule.orders):
            for place, (action, start) in enumerate(zip(order, self._starts[rank], strict=True)):
                length = lengths[action.kind][action.stage]
                self._ends[rank].append(start + length)
                share = 1 if pace.transfer or action.kind == "F" else _TOO_LATE
                self._deadlines[rank].append(start + share * length)
                self._taker[schedule.consumes(action)] = place
                if (message := schedule.produces(action)) and self._ranks[message.target] != rank:
                    self._made[message], self.maker[message] = start + length, place

    def in_global_order(self) -> list[Message]:
        """Among messages that are made at once, no send has to wait for a header.

        So gradients come first, and a rank's own activation comes before the one that it receives.
        """
        return sorted(self._made, key=lambda own: (self._made[own], own.forward, -own.source))

    def place_of_receive(self, message: Message) -> int:
        """A gradient that is made just as a forward pass ends is received during that pass."""
        rank, made = self._ranks[message.target], self._made[message]
        place = bisect_right(self._deadlines[rank], made)
        ends_forward = place and self._schedule.orders[rank][place - 1].kind == "F"
        return (
            place - 1
            if ends_forward and not message.forward and self._ends[rank][place - 1] == made
            else place
        )

    def place_of_release(self, message: Message, receive: int) -> int:
        """Return the first place at which the sender need not wait, if the receive is posted at `receive`.

        The message gets at least one pass to travel. It is freed before a backward pass, which is the peak of
        memory, only if the sender waits for the receiver there anyway.
        """
        sender, receiver = self._ranks[message.source], self._ranks[message.target]
        posted = self._ends[receiver][receive - 1] if receive else 0.0
        place = bisect_left(self._starts[sender], max(self._made[message], posted) + self._transfer)
        following = self.maker[message] + 1
        if following < len(self._starts[sender]) and not self._is_answered(message, following):
            return max(place, following + 1)
        return max(place, following) if self._transfer else following

    def _is_answered(self, message: Message, following: int) -> bool:
        """Say whether the sender next waits for a gradient, by when the receiver is ready for the message."""
        awaited = self._schedule.consumes(self._schedule.orders[self._ranks[message.source]][following])
        if not awaited or awaited.forward or self._ranks[awaited.source] != self._ranks[message.target]:
            return False
        return self._taker[message] <= self.maker[awaited] + 1
