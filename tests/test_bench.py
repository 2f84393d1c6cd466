"""The benchmark's bookkeeping, on a model too small for its times to mean anything."""

import json

from revpipe.bench.contest import Contest
from revpipe.bench.report import Score, speed_ratio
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
