"""Adds the transfers to a schedule, so that it is safe on NCCL.

NCCL matches messages by order alone, and a send may block until its receive is posted. So all
transfers get one global order (by the time at which a dry run produces them) and every rank issues
its share in that order. The earliest unfinished transfer can then always complete.

Within that order, a send starts as soon as its pass ends. A receive starts as late as it may, to
keep buffers few, or one pass earlier if the message is ready by then, to overlap with that pass.
"""

from collections import deque

from revpipe.schedule.actions import Action, Message, Pass, Program, Schedule, Transfer
from revpipe.schedule.timing import start_times

_NOMINAL = {"F": 1.0, "B": 2.0, "I": 1.0, "W": 1.0}


def lower(schedule: Schedule) -> tuple[Program, ...]:
    """Return each rank's program: its passes and its transfers."""
    starts = start_times(schedule, {kind: [cost] * schedule.stages for kind, cost in _NOMINAL.items()})
    places = schedule.placement
    produced: list[tuple[float, bool, Message]] = []
    for order, began in zip(schedule.orders, starts, strict=True):
        for action, start in zip(order, began, strict=True):
            message = schedule.produces(action)
            if message and places[message.source] != places[message.target]:
                produced.append((start + _NOMINAL[action.kind], not message.forward, message))

    shares: list[deque[tuple[float, Transfer]]] = [deque() for _ in schedule.orders]
    for time, _, message in sorted(produced):
        sender, receiver = places[message.source], places[message.target]
        shares[sender].append((time, Transfer("send", message, receiver)))
        shares[receiver].append((time, Transfer("recv", message, sender)))
    return tuple(
        _with_releases(_merge(schedule, order, list(began), share))
        for order, began, share in zip(schedule.orders, starts, shares, strict=True)
    )


def _merge(
    schedule: Schedule, order: tuple[Pass, ...], starts: list[float], share: deque[tuple[float, Transfer]]
) -> list[Action]:
    program: list[Action] = []
    unissued = {transfer.message: time for time, transfer in share}

    def issue_through(message: Message | None) -> None:
        while message in unissued:
            transfer = share.popleft()[1]
            del unissued[transfer.message]
            program.append(transfer)

    for index, action in enumerate(order):
        issue_through(schedule.consumes(action))
        upcoming = schedule.consumes(order[index + 1]) if index + 1 < len(order) else None
        if upcoming in unissued and unissued[upcoming] <= starts[index]:
            issue_through(upcoming)
        program.append(action)
        issue_through(schedule.produces(action))
    return program


def _with_releases(actions: list[Action]) -> Program:
    """Release a send after the next pass, or before it if the partner is known to have posted its receive."""
    program: list[Action] = []
    sending: list[Transfer] = []
    answered: set[Transfer] = set()

    def release(sends: list[Transfer]) -> None:
        for send in sends:
            program.append(send._replace(kind="release"))
            sending.remove(send)
            answered.discard(send)

    for action in actions:
        if isinstance(action, Pass):
            release([send for send in sending if send in answered])
            program.append(action)
            release(list(sending))
            continue
        program.append(action)
        if action.kind == "send":
            sending.append(action)
        else:
            answered.update(send for send in sending if send.partner == action.partner)
    release(list(sending))
    return tuple(program)
