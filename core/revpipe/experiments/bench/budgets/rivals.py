"""Finds each peer's best microbatch size and schedule within each budget.

Every variant runs two steps. Those that may be the best somewhere then race.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from revpipe.experiments.bench.budgets.track import Entrant, Track
from revpipe.experiments.bench.setups import ORDINARY
from revpipe.experiments.peers.pipelines import torch_schedules

_CONTENDERS, _DOUBT = 4, 1.25  # of the variants that fit a budget, so many race, if at most this much slower
_RACE_ROUNDS = 4


def variants(batch: int, ranks: int, device: str, compile: bool, deepspeed: bool) -> Iterator[Entrant]:
    """GPipe and looped BFS are left out: they wait as long as 1F1B and interleaving do, and hold more.

    So are zero-bubble schedules over checkpoints, since torch then reruns a block for each half of backward.
    """
    policies = ["checkpoint", "selective", "store", *["offloaded"] * (device == "cuda")]
    pipelines = [
        ("torch", policy, schedule)
        for policy in policies
        for schedule in torch_schedules(policy, device, compile)
        if schedule not in ("gpipe", "looped-bfs") and (policy == "store" or not schedule.startswith("zb"))
    ]
    pipelines += [("deepspeed", policy, "1f1b") for policy in ("checkpoint", "store") if deepspeed]
    for size in (size for size in range(1, batch // ranks + 1) if batch % size == 0):
        common = {**ORDINARY, "microbatch_size": size}
        for engine, policy, schedule in pipelines:
            if schedule == "dualpipe-v" and batch // size < 2 * ranks:  # torch refuses it
                continue
            own = {"engine": engine, "activations": policy, "schedule": schedule}
            own["chunks_per_rank"] = str(1 + (schedule != "1f1b"))
            yield Entrant(f"{engine}-{policy}-{schedule}-{size}", common | own)
        for engine, policy in product(("ddp", "fsdp"), policies):
            own = {"engine": engine, "activations": policy, "par_mode": "dp"}
            yield Entrant(f"{engine}-{policy}-{size}", common | own)


def family(peer: Entrant) -> str:
    """Its column in the report."""
    engine = peer.settings["engine"]
    return f"{engine} {peer.settings['activations']}" if engine == "torch" else engine


class Rivals:
    def __init__(self, peers: Sequence[Entrant]) -> None:
        self.peers = peers
        self._state = max(max(peer.states) for peer in peers if peer.settings["engine"] == "torch")

    @staticmethod
    def screened(track: Track, entrants: Iterator[Entrant]) -> "Rivals":
        peers = list(entrants)
        for peer in peers:
            track.enter(peer)
            track.round([peer])
            track.clear()
        return Rivals(peers)

    def need(self, peer: Entrant) -> int:
        """The least budget that it fits. Weights and optimizer state count where they exceed a pipeline's."""
        return max(peer.peaks) + self.further_state(peer)

    def further_state(self, peer: Entrant) -> int:
        return max(max(peer.states) - self._state, 0)

    def within(self, budget: float) -> list[Entrant]:
        """The fastest first."""
        return sorted((peer for peer in self.peers if self.need(peer) <= budget), key=lambda peer: peer.pace)

    def best_of_each(self, budget: float) -> dict[str, Entrant]:
        return {family(peer): peer for peer in reversed(self.within(budget))}

    def raced(self, track: Track, budgets: Sequence[int], rounds: int) -> "Rivals":
        """Each family's best within each budget, and whatever comes near the best of all."""
        chosen: dict[str, Entrant] = {}
        for budget in budgets:
            first = self.within(budget)[:_CONTENDERS]
            near = [peer for peer in first if peer.pace <= _DOUBT * first[0].pace]
            chosen |= {peer.name: replace(peer) for peer in (*near, *self.best_of_each(budget).values())}
        peers = list(chosen.values())
        for peer in peers:
            track.enter(peer)
        for _ in range(min(rounds, _RACE_ROUNDS)):
            track.round(peers)
        track.clear()
        return Rivals(peers)
