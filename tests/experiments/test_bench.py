"""The benchmark's bookkeeping, on a model too small for its times to mean anything."""

import json
import math

import pytest

from revpipe.cli.main import main
from revpipe.experiments.bench.contest import Contest
from revpipe.experiments.bench.report import Score
from revpipe.measure.longest import longest_context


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
@pytest.mark.longest
def test_an_own_forward_is_set_against_a_sequential_with_the_same_loss(tmp_path):
    main(["bench", "unmodified", "--rounds=1", "--device=cpu", f"--out={tmp_path}"])
    rows = [line.split("|") for line in (tmp_path / "unmodified.md").read_text().splitlines()[4:]]
    assert len(rows) == 4
    assert {row[2].strip() for row in rows} == {"Hugging Face's", "a plain loop"}  # it compares their losses


def table_of(name, folder, scale):
    main(["bench", name, "--rounds=1", "--ranks=2", f"--scale={scale}", "--device=cpu", f"--out={folder}"])
    (file,) = folder.glob(f"{name}*.md")
    head, _, *rows = (line.strip("| ").split(" | ") for line in file.read_text().splitlines()[2:])
    return [dict(zip(head, row, strict=False)) for row in rows]


@pytest.mark.slow
@pytest.mark.longest
def test_revpipe_and_transformers_are_compared_on_the_same_loss(tmp_path):
    whole, by_hand, ours, *_ = table_of("language", tmp_path, 0.05)
    for row in (by_hand, ours):
        assert float(row["Loss"]) == pytest.approx(float(whole["Loss"]), abs=1e-3)


@pytest.mark.slow
@pytest.mark.longest
def test_so_are_trl_and_its_pipeline_which_keeps_the_logits_small(tmp_path):
    whole, by_sample, ours = table_of("sft", tmp_path, 0.125)
    assert float(ours["Last loss"]) == pytest.approx(float(whole["Last loss"]), abs=1e-4)
    assert float(ours["Peak MiB"]) < float(by_sample["Peak MiB"]) / 2


@pytest.mark.slow
@pytest.mark.longest
def test_emulated_layers_wait_as_long_as_the_bound_assumes(tmp_path):
    rows = table_of("emulated", tmp_path, 0.05)
    ours = {row["Schedule"]: row for row in rows if row["Engine"] == "revpipe"}
    assert float(ours["1f1b"]["Bound s"]) == pytest.approx((8 + 1) * 8 * 4 * 0.001, abs=0.005)
    assert all(float(row["Emulated s"]) >= float(row["Bound s"]) for row in ours.values())
    least = min(int(row["Measured peak KiB"]) for row in rows if row["Engine"] == "torch")
    assert int(ours["1f1b"]["Measured peak KiB"]) < least


def test_the_longest_context_is_found_where_the_total_bends():
    def total(tokens):
        return max(500 + tokens / 10, 2 * tokens)

    assert longest_context(total, 400) is None
    for limit in (510, 600, 20_000):
        tokens, found = longest_context(total, limit)
        assert found == total(tokens) <= limit < total(1.03 * tokens + 2)
