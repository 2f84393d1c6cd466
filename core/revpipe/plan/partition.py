"""Where to cut. A cut is a list of bounds: stage s has layers `bounds[s]` to `bounds[s + 1] - 1`."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise

from revpipe.choices import count
from revpipe.errors import ConfigError
from revpipe.layers.layer import Layer
from revpipe.plan.estimate import multiplications

PARTITIONS = ("cost", "even", "parameters", "time")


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
    starts = [layer.index for layer in _with_parameters(layers)]
    if len(starts) < stages:
        starts = list(range(len(layers)))
    for end, neighbour in ((0, 1), (-1, -2)):
        if len(starts) > stages and type(layers[starts[end]].module) is not type(
            layers[starts[neighbour]].module
        ):
            del starts[end]
    inner = (starts[(2 * s * len(starts) + stages) // (2 * stages)] for s in range(1, stages))
    return (0, *inner, len(layers))


def by_cost(layers: Sequence[Layer], stages: int) -> tuple[int, ...]:
    """Return equal shares of the arithmetic as the weights foretell it, and where they do not, the even cut.

    A layer without parameters stays with the one before it, so that no optimizer is empty.
    """
    trained = _with_parameters(layers)
    costs = multiplications([layer.module for layer in trained])
    if costs is None or len(trained) < stages:
        return even(layers, stages)
    return (0, *(trained[start].index for start in balanced(costs, stages)[1:-1]), len(layers))


def by_parameters(layers: Sequence[Layer], stages: int) -> tuple[int, ...]:
    return balanced([sum(p.numel() for p in layer.module.parameters()) for layer in layers], stages)


def balanced(costs: Sequence[float], stages: int) -> tuple[int, ...]:
    """Return the cut whose costliest stage is cheapest, and among those one close to equal shares."""
    check_stages(len(costs), stages)
    sums = [0.0, *accumulate(costs)]

    def earliest(limit: float) -> list[int]:
        """For each stage the earliest start from which the rest still fits."""
        starts = [len(costs)]
        for _ in range(stages):
            starts.append(bisect_right(sums, sums[starts[-1]] - limit - 1e-9 * sums[-1]))
        return starts[::-1]

    low, high = 0.0, sums[-1]
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (low, middle) if earliest(middle)[0] == 0 else (middle, high)
    floors, bounds = earliest(high), [0]
    for stage in range(1, stages):
        last = len(costs) - (stages - stage)
        first = min(max(floors[stage], bounds[-1] + 1), last)
        ceiling = sums[bounds[-1]] + high + 2e-9 * sums[-1]
        fitting = range(first, max(first, min(last, bisect_right(sums, ceiling) - 1)) + 1)
        bounds.append(min(fitting, key=lambda cut: abs(sums[cut] - sums[-1] * stage / stages)))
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
