"""Checks schedules, and runs lowered programs in the strictest model of a network.

In that model nothing is buffered and a rank has one queue: a send and its receive happen together,
both ranks stand still until they do, and they match by order alone. What completes there completes
on NCCL and on gloo. Replicas run the same programs, so they come to each reduction together.
"""

from collections import deque
from collections.abc import Iterable, Sequence

from revpipe.errors import ConfigError
from revpipe.schedule.actions import Action, Message, Pass, Program, Reduce, Schedule, Transfer
from revpipe.schedule.timing import start_times


def check_passes(schedule: Schedule) -> None:
    """Every stage runs F, then B or I and W, once for each microbatch, and no passes wait in a circle."""
    seen: set[Pass] = set()
    for rank, order in enumerate(schedule.orders):
        for action in order:
            where = f"schedule {schedule.name}: cell {action} of rank {rank}"
            if schedule.placement[action.stage] != rank:
                raise ConfigError(f"{where}: that stage is on rank {schedule.placement[action.stage]}")
            twins = "BI" if action.kind in "BI" else action.kind
            if any(action._replace(kind=kind) in seen for kind in twins):
                raise ConfigError(f"{where} repeats a pass")
            needed = action._replace(kind="I" if action.kind == "W" else "F")
            if action.kind != "F" and needed not in seen:
                raise ConfigError(f"{where} needs {needed} before it")
            seen.add(action)
    for stage in range(schedule.stages):
        for m in range(schedule.microbatches):
            for kind in "FW" if Pass(stage, "I", m) in seen else "FB":
                if Pass(stage, kind, m) not in seen:
                    raise ConfigError(f"schedule {schedule.name} misses the pass {Pass(stage, kind, m)}")
    start_times(schedule, dict.fromkeys("FBIW", [1.0] * schedule.stages))


def check_programs(schedule: Schedule, programs: Sequence[Program], bound: int | None = None) -> list[int]:
    """Run the programs without buffering and return the most messages that each rank held."""
    queues = [deque(program) for program in programs]
    held: list[set[Message]] = [set() for _ in programs]
    peaks = [0] * len(programs)

    def hold(rank: int, message: Message | None) -> None:
        if message:
            held[rank].add(message)
            peaks[rank] = max(peaks[rank], len(held[rank]))
            if bound is not None and peaks[rank] > bound:
                raise ConfigError(f"rank {rank} holds more than {bound} messages at {message}")

    def need(rank: int, message: Message | None, action: object) -> None:
        if message and message not in held[rank]:
            raise ConfigError(f"rank {rank} reaches {action} without {message}")

    ready = deque(range(len(programs)))
    while ready:
        rank = ready.popleft()
        while queues[rank]:
            action = queues[rank][0]
            if isinstance(action, Pass):
                need(rank, schedule.consumes(action), action)
                held[rank].discard(schedule.consumes(action))  # type: ignore[arg-type]
                hold(rank, schedule.produces(action))
            elif isinstance(action, Reduce):
                _check_reduction(rank, action, queues[rank])
            elif action.kind == "release":
                need(rank, action.message, "a release")
                held[rank].remove(action.message)
            else:
                other = queues[action.partner][0] if queues[action.partner] else None
                opposite = "recv" if action.kind == "send" else "send"
                if not isinstance(other, Transfer) or (other.kind, other.partner) != (opposite, rank):
                    break
                if other.message != action.message:
                    raise ConfigError(f"rank {rank} pairs {action.message} with {other.message}")
                sender, receiver = (rank, action.partner) if action.kind == "send" else (action.partner, rank)
                need(sender, action.message, "a send")
                hold(receiver, action.message)
                queues[action.partner].popleft()
                ready.append(action.partner)
            queues[rank].popleft()

    for rank, queue in enumerate(queues):
        if queue and isinstance(head := queue[0], Transfer):
            raise ConfigError(f"deadlock: rank {rank} waits for ever to {head.kind} {head.message}")
        if held[rank]:
            raise ConfigError(f"rank {rank} never frees {min(held[rank])}")
    return peaks


def _check_reduction(rank: int, reduction: Reduce, rest: Iterable[Action]) -> None:
    """The action after it is the only one left that adds to its stage's gradients."""
    _, *later = rest
    adding = [
        own for own in later if isinstance(own, Pass) and own.stage == reduction.stage and own.kind in "BW"
    ]
    if not adding or adding != later[:1]:
        raise ConfigError(
            f"rank {rank} averages the gradients of stage {reduction.stage} in another pass than its last"
        )
