"""torch's own ways to save memory and to replicate train the same model to the same losses."""

import json

import numpy as np
import pytest

from launching import TINY, rows, run_here, stopping, summary
from revpipe import ConfigError
from revpipe.experiments.parsing import settings_from

PROFILED = {"exp_mode": "profiling", "model": "gpt-tiny", "tied": False, "measure": "memory,time", "steps": 2}
PROFILED |= {"depth": 4, "width": 32, "batch_size": 8, "num_microbatches": 4}


@pytest.mark.slow
def test_every_peer_has_the_losses_of_one_process(ranks, tmp_path):
    run_here(out=tmp_path / "alone", activations="store", **PROFILED)
    peers = {
        policy: {"engine": "torch", "activations": policy}
        for policy in ("store", "selective", "checkpoint", "nested", "offloaded")
    }
    peers |= {"ddp": {"par_mode": "ddp"}, "fsdp": {"par_mode": "fsdp", "activations": "selective"}}
    for name, own in peers.items():
        ranks(2).run(run_here, out=tmp_path / name, **own, **PROFILED)
        for row, expected in zip(rows(tmp_path / name), rows(tmp_path / "alone"), strict=True):
            assert row["loss"] == pytest.approx(expected["loss"], rel=1e-4), name
    peak, state = (
        {name: summary(tmp_path / name)[key][0] for name in (*peers, "alone")}
        for key in ("peak_activation_bytes", "state_bytes")
    )
    assert peak["checkpoint"] < peak["selective"] < peak["store"]
    assert state["ddp"] == state["alone"] == pytest.approx(2 * state["fsdp"], rel=0.01)
    record = json.loads((tmp_path / "fsdp/run.json").read_text())
    assert record["settings"]["engine"] == "fsdp"
    assert state["alone"] == pytest.approx(16 * record["architecture"]["parameters"], rel=0.01)


@pytest.mark.slow
def test_with_a_large_vocabulary_every_peer_has_a_chunked_loss(ranks, tmp_path):
    np.save(tmp_path / "tokens.npy", np.random.default_rng(0).integers(4096, size=10**5))
    options = {**PROFILED, "dataset": "tokens", "data_dir": tmp_path / "tokens.npy", "depth": 2}
    options |= {"context": 512, "batch_size": 16, "num_microbatches": 2, "activations": "checkpoint"}
    run_here(out=tmp_path / "alone", **options)
    for name, own in {
        "torch": {"engine": "torch"},
        "ddp": {"par_mode": "ddp"},
        "fsdp": {"par_mode": "fsdp"},
    }.items():
        ranks(2).run(run_here, out=tmp_path / name, **own, **options)
        for row, expected in zip(rows(tmp_path / name), rows(tmp_path / "alone"), strict=True):
            assert row["loss"] == pytest.approx(expected["loss"], rel=1e-4), name
        logits = 8 * 512 * 4096 * 4  # whole, they and their gradients would take three times that
        assert max(summary(tmp_path / name)["peak_activation_bytes"]) < logits, name


def test_ddp_and_fsdp_train_and_resume_as_dp_does(ranks, tmp_path):
    options = {**TINY, "steps": 4}
    ranks(2).run(stopping, out=tmp_path / "fsdp", par_mode="fsdp", stop_after=2, **options)
    for mode in ("dp", "ddp", "fsdp"):
        ranks(2).run(run_here, out=tmp_path / mode, par_mode=mode, resume=True, **options)
        assert rows(tmp_path / mode) == rows(tmp_path / "dp")


def test_the_papers_spelling_of_actv_err_is_accepted():
    assert settings_from({"exp-mode": "actv-err"}).exp_mode == "actv_err"


def test_offloaded_checkpoints_are_a_peers_only():
    with pytest.raises(ConfigError, match="offloaded is for the engines"):
        run_here(activations="offloaded")
