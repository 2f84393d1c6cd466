"""When each pass would run: it starts once its rank is free and its message has arrived."""

from array import array
from collections import deque
from collections.abc import Mapping, Sequence

from revpipe.errors import ConfigError
from revpipe.schedule.actions import Pass, Progress, Schedule


def start_times(
    schedule: Schedule,
    durations: Mapping[str, Sequence[float]],
    forward_delay: Sequence[float] | None = None,
    backward_delay: Sequence[float] | None = None,
    progress: Progress = int,
    gates: Mapping[Pass, tuple[int, int]] | None = None,
) -> list["array[float]"]:
    """Return the start of every pass, laid out like `schedule.orders`.

    `durations[kind][stage]` is a pass's length, and `*_delay[stage]` how long the message that the
    stage produces travels to another rank. A pass in `gates` does not start before another has, which
    is given by its rank and its place in that rank's order. Raises ConfigError if passes wait for each other.
    """
    stages, places = schedule.stages, schedule.placement
    pending = array("d", [-1.0]) * schedule.microbatches
    # arrival[stage][microbatch] of the message that the stage needs; negative until it is produced.
    forward = [pending[:] for _ in range(stages)]
    backward = [pending[:] for _ in range(stages)]
    forward[0] = array("d", [0.0]) * schedule.microbatches

    def route(stage: int, target: int, table: list["array[float]"], delay: Sequence[float] | None) -> tuple:
        remote = delay is not None and places[stage] != places[target]
        return table[target], delay[stage] if delay is not None and remote else 0.0, places[target]

    last = stages - 1
    ahead = [route(s, s + 1, forward, forward_delay) for s in range(last)]
    ahead.append(route(last, last, backward, None))
    behind = [None, *(route(s, s - 1, backward, backward_delay) for s in range(1, stages))]

    starts = [array("d") for _ in schedule.orders]
    free = [0.0] * schedule.ranks
    gated: list[set[int]] = [set() for _ in schedule.orders]  # the ranks that wait for each to go on
    queue, queued = deque(range(schedule.ranks)), [True] * schedule.ranks
    while queue:
        rank = queue.popleft()
        order, began, now = schedule.orders[rank], starts[rank], free[rank]
        done = len(began)
        for index in range(done, len(order)):
            stage, kind, microbatch = order[index]
            onward = None
            if kind != "W":
                if kind == "F":
                    arrival, onward = forward[stage][microbatch], ahead[stage]
                else:
                    arrival, onward = backward[stage][microbatch], behind[stage]
                if arrival < 0:
                    break
                if gates and (gate := gates.get(order[index])):
                    if len(starts[gate[0]]) <= gate[1]:
                        gated[gate[0]].add(rank)
                        break
                    arrival = max(arrival, starts[gate[0]][gate[1]])
                if arrival > now:
                    now = arrival
            began.append(now)
            now += durations[kind][stage]
            if onward is not None:
                arrivals, delay, partner = onward
                arrivals[microbatch] = now + delay
                if not queued[partner]:
                    queued[partner] = True
                    queue.append(partner)
        free[rank], queued[rank] = now, False
        while len(began) > done and gated[rank]:
            if not queued[partner := gated[rank].pop()]:
                queued[partner] = True
                queue.append(partner)
        progress(len(began) - done)

    stuck = [
        f"rank {rank} at {order[len(began)]}"
        for rank, (order, began) in enumerate(zip(schedule.orders, starts, strict=True))
        if len(began) < len(order)
    ]
    if stuck:
        raise ConfigError(
            f"schedule {schedule.name} would deadlock: {', '.join(stuck[:8])} would wait for ever"
        )
    return starts
