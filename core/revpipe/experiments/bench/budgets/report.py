"""A sweep's results as Markdown."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median, stdev
from typing import Any, NamedTuple

import torch

from revpipe.experiments.bench.budgets.rivals import Rivals, family
from revpipe.experiments.bench.budgets.track import Entrant
from revpipe.experiments.bench.report import SHARED_CORES, table
from revpipe.experiments.provenance import oversubscribed
from revpipe.experiments.settings import Settings
from revpipe.plan.plan import Plan

_LEAST_ROUNDS, _STUDENT = 20, 2.093  # Student's t for 95% with so many. It is a little less with more.


@dataclass(frozen=True)
class Duel:
    budget: int
    ours: Entrant
    peer: Entrant
    plan: Plan
    planning_seconds: float


class Ratio(NamedTuple):
    value: float
    reach: float  # of its 95% interval, in its logarithm

    def __str__(self) -> str:
        low, high = (self.value * math.exp(sign * self.reach) for sign in (-1, 1))
        return f"{self.value:.2f}" + f" ({low:.2f}–{high:.2f})" * (self.reach < math.inf)


def paired_ratio(ours: Entrant, peer: Entrant) -> Ratio:
    """Our speed over the peer's: the geometric mean over the rounds. Too few of them give no interval."""
    logs = [math.log(theirs / own) for own, theirs in zip(ours.seconds, peer.seconds, strict=True)]
    reach = _STUDENT * stdev(logs) / math.sqrt(len(logs)) if len(logs) >= _LEAST_ROUNDS else math.inf
    return Ratio(math.exp(fmean(logs or [0])), reach)


def _mib(size: int) -> str:
    return f"{size / 2**20:.1f}"


def _speed_row(duel: Duel, peers: Rivals, batch: int) -> dict[str, str]:
    best = peers.best_of_each(duel.budget)
    families = dict.fromkeys(sorted(map(family, peers.peers)))
    return {
        "Budget, MiB": _mib(duel.budget),
        "Best peer": duel.peer.name + " (does not fit)" * (not best),
        "`auto` over it": str(paired_ratio(duel.ours, duel.peer)),
        "Rounds": str(len(duel.ours.seconds)),
        "Samples/s, `auto` and it": ", ".join(f"{batch / own.pace:.1f}" for own in (duel.ours, duel.peer)),
        **{name: f"{batch / best[name].pace:.1f}" if name in best else "" for name in families},
    }


def _plan_row(duel: Duel) -> dict[str, str]:
    plan, ours = duel.plan, duel.ours
    assert plan.predicted_seconds
    return {
        "Budget, MiB": _mib(duel.budget),
        "Model": ours.settings["model"] + ", replicated" * ("par_mode" in ours.settings),
        "Plan": f"{plan.num_microbatches} microbatches, {plan.schedule}, {len(plan.bounds) - 1} stages",
        "Peak over budget": f"{max(ours.peaks) / ours.settings['memory_budget']:.3f}",
        "Total MiB, `auto` and peer": f"{_mib(ours.total)}, {_mib(duel.peer.total)}",
        "MiB sent": _mib(ours.bytes_sent),
        "Predicted time": f"{plan.predicted_seconds / median(ours.seconds) - 1:+.0%}",
        "Planning, s": f"{duel.planning_seconds:.0f}",
    }


def report(
    name: str,
    settings: Settings,
    ranks: list[dict[str, Any]],
    duels: Sequence[Duel],
    peers: Rivals,
    reach: Sequence[tuple[dict[str, int], list[Entrant]]],
) -> str:
    assert settings.batch_size
    least = [
        {key: str(size) for key, size in sizes.items()}
        | {
            f"{own.name.partition('-')[0]}: peak, total MiB": f"{_mib(max(own.peaks))}, {_mib(own.total)}"
            for own in pair
        }
        for sizes, pair in reach
    ]
    lines = [
        f"### {name}\n",
        f"{settings.depth} blocks of width {settings.width}, {settings.batch_size} × {settings.context} "
        f"tokens, {settings.precision}{', compiled' * settings.compile}; "
        f"{len(ranks)} × {ranks[0]['device_name']}, torch {torch.__version__}.",
        "A peer's name ends in its size of microbatch. The last columns are samples/s in their race.\n",
        *table([_speed_row(duel, peers, settings.batch_size) for duel in duels]),
        "",
        *table(list(map(_plan_row, duels))),
        "\nWith microbatches of one under 1F1B:\n",
        *table(least),
        *["", SHARED_CORES] * oversubscribed(ranks),
    ]
    return "\n".join(lines) + "\n"
