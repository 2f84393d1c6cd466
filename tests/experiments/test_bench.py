"""The benchmark's bookkeeping, on a model too small for its times to mean anything."""

import json
import math

import pytest

from revpipe.cli.main import main
from revpipe.experiments.bench.contest import Contest
from revpipe.experiments.bench.report import Score


@pytest.mark.slow
def test_a_contest_sets_the_frugal_policies_against_torchs_checkpoints(tmp_path, monkeypatch):
    monkeypatch.setattr(Contest, "_installed", lambda self, peer: False)  # DeepSpeed compiles for minutes
    sizes = [f"--set={size}" for size in ("depth=8", "width=32", "context=32", "microbatch_size=4")]
    main(["bench", "deep-48", "--rounds=2", "--device=cpu", f"--out={tmp_path}", *sizes])
    scores = json.loads((tmp_path / "deep-48.json").read_text())["scores"]
    ours, peer = (Score(**scores[name]) for name in ("revpipe-reverse", "torch-1f1b-checkpoint"))
    assert 0 < ours.peak_bytes < peer.peak_bytes
    ratio = math.sqrt(math.prod(peer.seconds) / math.prod(ours.seconds))
    assert f"| torch-1f1b-checkpoint | {ratio:.3f} (" in (tmp_path / "deep-48.md").read_text()


def test_the_streams_traffic_is_what_its_kernels_must_move(tmp_path):
    main(["bench", "overhead", "--rounds=1", "--device=cpu", f"--out={tmp_path}"])
    scores = json.loads((tmp_path / "overhead.json").read_text())["scores"]
    for precision, update in (("fp32", 4), ("bf16", 2)):
        add, decode, subtract, gradient = 4 + update + 4 + 4, 4 + 4, 4 + update + 4, 4 + 4 + 4 + update % 4
        assert scores[precision]["stream_bytes"] == pytest.approx(add + decode + subtract + gradient, abs=0.1)
    assert "| bf16 | 46.0 |" in (tmp_path / "overhead.md").read_text()


@pytest.mark.slow
def test_an_own_forward_is_set_against_a_sequential_with_the_same_loss(tmp_path):
    main(["bench", "unmodified", "--rounds=1", "--device=cpu", f"--out={tmp_path}"])
    rows = [line.split("|") for line in (tmp_path / "unmodified.md").read_text().splitlines()[4:]]
    assert len(rows) == 4
    assert {row[2].strip() for row in rows} == {"Hugging Face's", "a plain loop"}  # it compares their losses
