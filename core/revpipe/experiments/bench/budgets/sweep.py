"""The sweep over budgets. torchrun starts this file on each rank."""

import json
import re
import sys
import time
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from revpipe.errors import ConfigError
from revpipe.experiments import provenance
from revpipe.experiments.bench.budgets import rivals
from revpipe.experiments.bench.budgets.report import Duel, paired_ratio, report
from revpipe.experiments.bench.budgets.rivals import Rivals
from revpipe.experiments.bench.budgets.track import Entrant, Track
from revpipe.experiments.bench.launch import run_logged, torchrun
from revpipe.experiments.bench.setups import ORDINARY, REVERSIBLE
from revpipe.experiments.launch import ranks_started
from revpipe.experiments.settings import Settings
from revpipe.files import write_atomically, write_json

_AUTO = {**REVERSIBLE, "schedule": "auto", "activations": "auto", "num_microbatches": "auto"}
_PRECISION = 0.03  # rounds go on until the ratio's 95% interval reaches no further than this from it
_BRIEFLY = 8  # rounds
_FURTHER_BUDGETS = 5  # beyond twice the peers' least


def run(name: str, settings: dict[str, Any], ranks: int, out: Path) -> None:
    """`steps` is the most rounds at one budget."""
    settings = {"threads": 1, **settings}
    threads = Settings.parsed({**ORDINARY, **settings}).resolved(ranks).threads
    print(f"{name}: this takes long; {out / name / 'log'} shows the progress", file=sys.stderr, flush=True)
    run_logged(torchrun(ranks, __name__, name, json.dumps(settings), str(out)), out / name, threads)
    print((out / f"{name}.md").read_text(), flush=True)


def _our_least(track: Track) -> int:
    """A refusal names it."""
    try:
        track.enter(Entrant("auto-least", {**_AUTO, "memory_budget": 1}))
    except ConfigError as refusal:
        if found := re.search(r"smallest that can is (\d+)", str(refusal)):
            return int(found[1])
        raise
    return 1


def budgets_for(ours: int, peers: Rivals) -> list[int]:
    """Our least, the peers' least, twice that, and even steps up to the fastest stored peer's."""
    least = min(map(peers.need, peers.peers))
    stored = next(peer for peer in peers.within(np.inf) if peer.settings["activations"] == "store")
    further = np.geomspace(2 * least, max(peers.need(stored), 4 * least), _FURTHER_BUDGETS + 1)
    return sorted({ours, least, *(round(budget) for budget in further)})


def _contender(budget: int, peer: Entrant, peers: Rivals) -> Entrant:
    """The planner chooses neither the model nor the number of replicas, so these two follow the peer's.

    With room for DDP's copies we replicate too, and are charged alike. With room to store all, nothing is
    gained by a reversible model.
    """
    settings = {**_AUTO, "memory_budget": budget}
    if peer.settings["engine"] == "ddp":
        settings |= {"par_mode": "dp", "memory_budget": budget - peers.further_state(peer)}
    return Entrant(f"auto-{budget}", settings | (ORDINARY if peer.settings["activations"] == "store" else {}))


def duel(track: Track, budget: int, peers: Rivals, most_rounds: int) -> Duel:
    """Where no peer fits, the one that needs least is timed all the same, but briefly."""
    fitting = peers.within(budget)
    peer = replace(fitting[0] if fitting else min(peers.peers, key=peers.need))
    ours = (
        _contender(budget, peer, peers)
        if fitting
        else Entrant(f"auto-{budget}", {**_AUTO, "memory_budget": budget})
    )
    most_rounds = most_rounds if fitting else min(most_rounds, _BRIEFLY)
    profiling = track.enter(ours)
    track.enter(peer)
    while len(ours.seconds) < most_rounds and paired_ratio(ours, peer).reach > _PRECISION:
        track.round([ours, peer])
    track.clear()
    assert profiling.plan
    profiling.run.say(f"within {budget} bytes: {paired_ratio(ours, peer)} times the speed of {peer.name}")
    return Duel(budget, ours, peer, profiling.plan, profiling.building_seconds)


def least_memory(track: Track) -> list[tuple[dict[str, int], list[Entrant]]]:
    """The least memory of torch's checkpoints and of reversal, for longer contexts and a deeper model."""
    context, depth = (int(track.common[key]) for key in ("context", "depth"))
    lean = {"microbatch_size": 1, "batch_size": 2 * track.mesh.world}
    methods = {"torch": {**ORDINARY, "engine": "torch", "activations": "checkpoint"}, "reverse": REVERSIBLE}
    rows = []
    for longer, deeper in ((1, 1), (2, 1), (3, 1), (1, 4)):
        sizes = {"context": longer * context, "depth": deeper * depth}
        entrants = [Entrant(f"{name}-{longer}x{deeper}", own | lean | sizes) for name, own in methods.items()]
        for entrant in entrants:
            track.enter(entrant, timed=False)
            track.clear()
        rows.append((sizes, entrants))
    return rows


def _on_each_rank(name: str, given: str, out: str) -> None:
    common = json.loads(given)
    settings, began = Settings.parsed(common), time.monotonic()
    assert settings.batch_size and settings.steps
    with ranks_started(settings) as mesh:
        track = Track(mesh, common, Path(out, name))
        with_deepspeed = find_spec("deepspeed") is not None
        entrants = rivals.variants(
            settings.batch_size, mesh.world, mesh.device.type, settings.compile, with_deepspeed
        )
        screened = Rivals.screened(track, entrants)
        budgets = budgets_for(_our_least(track), screened)
        peers = screened.raced(track, budgets, settings.steps)
        duels = [duel(track, budget, peers, settings.steps) for budget in budgets]
        reach, ranks = least_memory(track), mesh.control.gather(provenance.hardware(mesh.device))
        if mesh.rank == 0:
            write_atomically(Path(out, f"{name}.md"), report(name, settings, ranks, duels, peers, reach))
            record = {"format_version": 1, "settings": common, "seconds": time.monotonic() - began}
            record["duels"] = list(map(asdict, duels))
            record |= {
                key: list(map(asdict, own.peers)) for key, own in (("screened", screened), ("raced", peers))
            }
            write_json(Path(out, f"{name}.json"), record)


if __name__ == "__main__":
    _on_each_rank(*sys.argv[1:])
