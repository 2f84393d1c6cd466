"""Where to cut. A cut is a list of bounds: stage s has layers `bounds[s]` to `bounds[s + 1] - 1`."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise

from revpipe.choices import count
from revpipe.errors import ConfigError
from revpipe.layers.layer import Layer
from revpipe.plan.estimate import multiplications

PARTITIONS = ("cost", "even", "parameters", "time")
_MOST_STOPS = 33  # that are tried for the end of each way down or up the ranks


def check_stages(layers: int, stages: int) -> None:
    if stages > layers:
        raise ConfigError(
            f"cannot cut a model of {layers} layers into {stages} stages (a reversible block counts as "
            "two layers); use fewer ranks or chunks, or a deeper model"
        )


def _with_parameters(layers: Sequence[Layer]) -> list[Layer]:
    return [layer for layer in layers if next(layer.module.parameters(), None) is not None]


def trained_layers(layers: Sequence[Layer], stages: int) -> list[Layer]:
    """Return those that have something to train. If they are too few, those with frozen parameters count."""
    trained = [layer for layer in layers if any(p.requires_grad for p in layer.module.parameters())]
    return trained if len(trained) >= stages else _with_parameters(layers)


def with_work_for_all(layers: Sequence[Layer], bounds: Sequence[int]) -> tuple[int, ...]:
    """Move the bounds as little as gives each stage something to train, so that no optimizer is empty."""
    stages, moved = len(bounds) - 1, [0]
    trained = [layer.index for layer in trained_layers(layers, stages)]
    if len(trained) < stages:
        return tuple(bounds)
    for stage in range(1, stages):
        earliest = trained[bisect_left(trained, moved[-1])] + 1
        moved.append(min(max(bounds[stage], earliest), trained[stage - stages]))
    return (*moved, bounds[-1])


def even(layers: Sequence[Layer], stages: int) -> tuple[int, ...]:
    """Cut into equal numbers of layers. If there are enough, those that ride along do not count.

    Layers without parameters do, so that no optimizer is empty. So do a first and a last layer unlike
    their neighbours: an embedding or a head is seldom as costly as a block.
    """
    check_stages(len(layers), stages)
    starts = _counted(layers, stages)
    inner = (starts[(2 * s * len(starts) + stages) // (2 * stages)] for s in range(1, stages))
    return (0, *inner, len(layers))


def _counted(layers: Sequence[Layer], stages: int) -> list[int]:
    starts = [layer.index for layer in _with_parameters(layers)]
    if len(starts) < stages:
        starts = list(range(len(layers)))
    for end, neighbour in ((0, 1), (-1, -2)):
        if len(starts) > stages and type(layers[starts[end]].module) is not type(
            layers[starts[neighbour]].module
        ):
            del starts[end]
    return starts


class EstimatedWork:
    """The layers' relative work as their weights foretell it, and the cuts that follow from it."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = layers

    @cached_property
    def _foretold(self) -> dict[int, int]:
        """It is empty where the weights foretell nothing."""
        trained = _with_parameters(self.layers)
        costs = multiplications([layer.module for layer in trained])
        return {layer.index: cost for layer, cost in zip(trained, costs or (), strict=False)}

    def by_index(self, stages: int) -> dict[int, int]:
        """Return that of the layers that count. If too little is foretold, they all count alike."""
        if len(self._foretold) < stages:
            return dict.fromkeys(_counted(self.layers, stages), 1)
        return self._foretold

    def equal_cut(self, stages: int) -> tuple[int, ...]:
        """A layer without parameters stays with the one before it, so that no optimizer is empty."""
        if len(self._foretold) < stages:
            return even(self.layers, stages)
        return self._in_layers(self._foretold, balanced(list(self._foretold.values()), stages))

    def tapered_cut(self, places: Sequence[int], taper: float) -> tuple[int, ...]:
        check_stages(len(self.layers), len(places))
        work = self.by_index(len(places))
        return self._in_layers(work, tapered(list(work.values()), places, taper))

    def _in_layers(self, work: dict[int, int], bounds: Sequence[int]) -> tuple[int, ...]:
        starts = list(work)
        return (0, *(starts[bound] for bound in bounds[1:-1]), len(self.layers))


def by_parameters(layers: Sequence[Layer], stages: int) -> tuple[int, ...]:
    return balanced([sum(p.numel() for p in layer.module.parameters()) for layer in layers], stages)


def tapered(costs: Sequence[float], places: Sequence[int], taper: float) -> tuple[int, ...]:
    """Return a cut in which a rank's later stages each cost about `taper` times as much as its first.

    `places` has each stage's rank. It has *legs*, which each visit all ranks once. Equal ranks matter more
    than the taper, so a rank's later stages make up for the rounding of its earlier ones.
    """
    check_stages(len(costs), len(places))
    ranks, sums = max(places) + 1, [0.0, *accumulate(costs)]
    legs = len(places) // ranks
    bounds, loads = [0], [0.0] * ranks

    def leg_to(stop: int, visited: Sequence[int]) -> tuple[list[int], list[float]]:
        """Return where its stages end, and the ranks' loads with them."""
        start, after = bounds[-1], loads[:]
        own = [start + bound for bound in balanced(costs[start:stop], ranks, [loads[r] for r in visited])]
        for rank, (first, end) in zip(visited, pairwise(own), strict=True):
            after[rank] += sums[end] - sums[first]
        return own[1:], after

    for leg in range(legs):
        wanted = sums[-1] * (1 + leg * taper) / (1 + (legs - 1) * taper)
        last = len(costs) - (legs - 1 - leg) * ranks
        stops = [last] if leg == legs - 1 else list(range(bounds[-1] + ranks, last + 1))
        stops.sort(key=lambda stop: abs(sums[stop] - wanted))
        tried = [
            leg_to(stop, places[leg * ranks : (leg + 1) * ranks])
            for stop in stops[: min(2 * ranks + 1, _MOST_STOPS)]
        ]
        # In simulations, a leg's uneven stages cost about twice as much as the same error in its length.
        ends, loads = min(
            tried, key=lambda own: max(own[1]) * ranks - sum(own[1]) + abs(sum(own[1]) - wanted) / 2
        )
        bounds += ends
    return tuple(bounds)


def balanced(costs: Sequence[float], stages: int, loads: Sequence[float] = ()) -> tuple[int, ...]:
    """Return the cut whose costliest stage is cheapest, and among those one close to equal shares.

    `loads` has a cost that each stage bears besides its layers'.
    """
    check_stages(len(costs), stages)
    sums, loads = [0.0, *accumulate(costs)], loads or [0.0] * stages
    total, borne = sums[-1] + sum(loads), [0.0, *accumulate(loads)]

    def earliest(limit: float) -> list[int]:
        """For each stage the earliest start from which the rest still fits."""
        starts = [len(costs)]
        for load in reversed(loads):
            starts.append(bisect_right(sums, sums[starts[-1]] - max(limit - load, 0) - 1e-9 * total))
        return starts[::-1]

    low, high = 0.0, total
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (low, middle) if earliest(middle)[0] == 0 else (middle, high)
    floors, bounds = earliest(high), [0]
    for stage in range(1, stages):
        last = len(costs) - (stages - stage)
        first = min(max(floors[stage], bounds[-1] + 1), last)
        ceiling = sums[bounds[-1]] + high - loads[stage - 1] + 2e-9 * total
        fitting = range(first, max(first, min(last, bisect_right(sums, ceiling) - 1)) + 1)
        bounds.append(min(fitting, key=lambda cut: abs(sums[cut] + borne[stage] - total * stage / stages)))
    return (*bounds, len(costs))


def by_hand(layers: Sequence[Layer], stages: int, spec: Sequence[int | str]) -> tuple[int, ...]:
    """`spec` is each stage's number of layers, or the names at which the second and later stages begin."""
    check_stages(len(layers), stages)
    if all(isinstance(item, str) for item in spec):
        bounds = (0, *(_first_named(layers, str(name)) for name in spec), len(layers))
    else:
        bounds = (0, *accumulate(count("a stage's number of layers", size) for size in spec))
    if len(bounds) != stages + 1:
        raise ConfigError(
            f"partition {list(spec)} makes {len(bounds) - 1} stages, but the schedule has {stages}"
        )
    if bounds[-1] != len(layers):
        raise ConfigError(
            f"partition {list(spec)} covers {bounds[-1]} layers, but the model has {len(layers)}"
        )
    if any(start >= end for start, end in pairwise(bounds)):
        raise ConfigError(f"partition {list(spec)} leaves a stage empty or is out of order")
    return bounds


def _first_named(layers: Sequence[Layer], name: str) -> int:
    for layer in layers:
        if layer.name == name or layer.name.startswith(f"{name}."):
            return layer.index
    raise ConfigError(f"partition names {name!r}, which is not a layer, nor one of {', '.join(PARTITIONS)}")
