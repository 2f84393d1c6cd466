"""The benchmark's bookkeeping, on a model too small for its times to mean anything."""

import json
import math
import random

import pytest
import torch

from revpipe.cli.main import main
from revpipe.distributed.mesh import Mesh
from revpipe.experiments.bench.budgets.report import paired_ratio, report
from revpipe.experiments.bench.budgets.rivals import Rivals, variants
from revpipe.experiments.bench.budgets.sweep import budgets_for, duel, least_memory
from revpipe.experiments.bench.budgets.track import Entrant, Track
from revpipe.experiments.bench.contest import Contest
from revpipe.experiments.bench.report import Score, median_interval, speed_ratio
from revpipe.experiments.bench.setups import SWEEPS
from revpipe.experiments.provenance import hardware
from revpipe.experiments.settings import Settings


def test_a_ratio_is_taken_round_by_round():
    assert speed_ratio(Score([1, 10, 2]), Score([2, 20, 3])) == "2.00 (1.50–2.00)"


def swept(folder):
    sizes = {"depth": 8, "width": 16, "heads": 2, "context": 32, "batch_size": 4, "steps": 2}
    track = Track(Mesh(1, torch.device("cpu"), 60), {**SWEEPS["budgets-48"], **sizes}, folder)
    names = ("torch-checkpoint-1f1b-1", "torch-store-1f1b-2", "ddp-checkpoint-1")
    peers = Rivals.screened(track, (own for own in variants(4, 2, "cpu", False, False) if own.name in names))
    lean, replicated, stored = peers.peers
    assert peers.need(replicated) - max(replicated.peaks) == min(lean.states)  # the other stage
    assert peers.within(peers.need(lean)) == [lean]
    budgets = budgets_for(1, peers)
    assert budgets[1:3] == [max(lean.peaks), 2 * max(lean.peaks)]
    assert budgets[-1] >= max(stored.peaks)
    fought = duel(track, budgets[1], peers.raced(track, budgets, 1), 2)
    assert fought.peer.name == lean.name
    assert 0 < max(fought.ours.peaks) <= max(fought.peer.peaks)
    ratio = (math.prod(fought.peer.seconds) / math.prod(fought.ours.seconds)) ** 0.5
    settings, ranks = Settings.parsed(track.common), [hardware(torch.device("cpu"))]
    assert f"| {lean.name} | {ratio:.2f} | 2 |" in report(
        "tiny", settings, ranks, [fought], peers, least_memory(track)
    )


def test_auto_meets_the_best_peer_within_that_peers_memory(ranks, tmp_path):
    ranks(2).run(swept, tmp_path)


def test_the_interval_of_a_paired_ratio_covers_the_true_one_19_times_in_20():
    generator, covered = random.Random(0), 0
    for _ in range(1000):
        moods = [generator.uniform(1, 3) for _ in range(20)]
        ours = Entrant("ours", {}, seconds=[mood * generator.lognormvariate(0, 0.1) for mood in moods])
        ratio = paired_ratio(ours, Entrant("peer", {}, seconds=[1.3 * mood for mood in moods]))
        covered += abs(math.log(ratio.value / 1.3)) <= ratio.reach
    assert 930 <= covered <= 970


def test_a_contest_sets_the_frugal_policies_against_torchs_checkpoints(tmp_path, monkeypatch):
    monkeypatch.setattr(Contest, "_installed", lambda self, peer: False)  # DeepSpeed compiles for minutes
    sizes = [f"--set={size}" for size in ("depth=8", "width=32", "context=32", "microbatch_size=4")]
    main(["bench", "deep-48", "--rounds=2", "--device=cpu", f"--out={tmp_path}", *sizes])
    scores = json.loads((tmp_path / "deep-48.json").read_text())["scores"]
    ours, peer = (Score(**scores[name]) for name in ("revpipe-reverse", "torch-1f1b-checkpoint"))
    assert 0 < ours.peak_bytes < peer.peak_bytes
    assert f"{speed_ratio(ours, peer)} × torch-1f1b-checkpoint" in (tmp_path / "deep-48.md").read_text()


def test_the_interval_of_a_median_is_the_sign_tests():
    # Of 25 ordered values, the 8th and the 18th bound the median with 95% confidence.
    assert median_interval(Score([1] * 25), Score(list(range(25, 0, -1)))) == "8.000–18.000"
    assert median_interval(Score([1] * 5), Score([2] * 5)) == ""


def test_the_streams_traffic_is_what_its_kernels_must_move(tmp_path):
    main(["bench", "overhead", "--rounds=1", "--device=cpu", f"--out={tmp_path}"])
    scores = json.loads((tmp_path / "overhead.json").read_text())["scores"]
    for precision, update in (("fp32", 4), ("bf16", 2)):
        add, decode, subtract, gradient = 4 + update + 4 + 4, 4 + 4, 4 + update + 4, 4 + 4 + 4 + update % 4
        assert scores[precision]["stream_bytes"] == pytest.approx(add + decode + subtract + gradient, abs=0.1)
    assert "| bf16 | 46.0 |" in (tmp_path / "overhead.md").read_text()


def test_an_own_forward_is_set_against_a_sequential_with_the_same_loss(tmp_path):
    main(["bench", "unmodified", "--rounds=1", "--device=cpu", f"--out={tmp_path}"])
    rows = [line.split("|") for line in (tmp_path / "unmodified.md").read_text().splitlines()[4:]]
    assert len(rows) == 4
    for own, listed, ratio in (map(float, row[3:6]) for row in rows):
        assert ratio == pytest.approx(own / listed, rel=0.01)
