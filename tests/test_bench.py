"""The benchmark's bookkeeping, on a model too small for its times to mean anything."""

import json

import pytest

from revpipe.bench.contest import Contest
from revpipe.bench.report import Score, median_interval, speed_ratio
from revpipe.cli.main import main


def test_a_ratio_is_taken_round_by_round():
    assert speed_ratio(Score([1, 10, 2]), Score([2, 20, 3])) == "2.00 (1.50–2.00)"


def test_auto_gets_each_checkpointing_peers_peak_as_its_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(Contest, "_installed", lambda self, peer: False)  # DeepSpeed compiles for minutes
    sizes = [f"--set={size}" for size in ("depth=12", "width=32", "context=32", "microbatch_size=4")]
    main(["bench", "deep-48", "--rounds=2", "--device=cpu", f"--out={tmp_path}", *sizes])
    scores = json.loads((tmp_path / "deep-48.json").read_text())["scores"]
    peers = [name for name in scores if name.startswith("torch")]
    assert "torch-1f1b-checkpoint" in peers
    for peer in peers:
        ours = scores[f"revpipe-auto-within-{peer}"]
        assert 0 < ours["peak_bytes"] <= scores[peer]["peak_bytes"]
        assert f"{speed_ratio(Score(**ours), Score(**scores[peer]))} × {peer}" in (
            (tmp_path / "deep-48.md").read_text()
        )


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
