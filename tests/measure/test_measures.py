"""Memory over time, the simulator's forecasts and each sample's error, against independent counts."""

import pytest
import torch

from launching import rows, run_here, summary
from revpipe import ConfigError

SIZES = {"depth": 6, "width": 32, "heads": 2, "patch": 1, "microbatch_size": 4, "num_microbatches": 4}
STREAM = 4 * 64 * 32 * 4  # bytes, for 4 images of 64 patches


@pytest.mark.parametrize("activations", ["checkpoint", "reverse"])
def test_the_levels_reach_the_meters_peak_and_stay_under_the_prediction(ranks, tmp_path, activations):
    measure = "memory,levels,prediction"
    ranks(3).run(
        run_here, out=tmp_path, exp_mode="profiling", measure=measure, activations=activations, **SIZES
    )
    found = summary(tmp_path)
    for rank, own in enumerate(found["levels"]):
        peak = max(activations + messages for _, activations, messages in own["levels"])
        assert peak == pytest.approx(found["peak_activation_bytes"][rank], rel=0.01)
        assert peak <= found["predicted_activation_bytes"][rank] <= 1.15 * peak
        assert min(level[1] for level in own["levels"]) >= 0
        assert {level[2] % STREAM for level in own["levels"]} == {0}
        assert max(level[2] for level in own["levels"]) >= 2 * STREAM
        assert own["levels"][-1][2] == 0
        assert own["optimizer"] == pytest.approx(2 * own["parameters"], rel=0.01)
        assert sorted(name for name, *_ in own["passes"]) == [
            f"{rank}{kind}{microbatch}" for kind in "BF" for microbatch in range(4)
        ]


def test_a_slow_link_costs_its_bytes_and_the_planner_then_sends_fewer(ranks, tmp_path):
    options = {"exp_mode": "profiling", "measure": "memory,bandwidth", **SIZES}
    ranks(2).run(run_here, out=tmp_path / "fixed", **options)
    fixed = summary(tmp_path / "fixed")
    slowest, fastest = fixed["by_bandwidth"][0], fixed["by_bandwidth"][-1]
    assert slowest["bytes_sent_per_step"] == sum(fixed["bytes_sent_per_step"]) == 4 * 6 * STREAM
    on_the_wire = slowest["bytes_sent_per_step"] / slowest["bandwidth"]
    assert on_the_wire <= slowest["seconds_per_step"] <= on_the_wire + 3 * fastest["seconds_per_step"]
    ranks(2).run(run_here, out=tmp_path / "auto", activations="auto", **options)
    assert summary(tmp_path / "auto")["by_bandwidth"][0]["bytes_sent_per_step"] <= 4 * 4 * STREAM


def test_each_stage_reports_each_samples_error_and_the_cut_does_not_change_it(ranks, tmp_path):
    options = {"exp_mode": "actv_err", "stream": "bf16", **SIZES}
    run_here(out=tmp_path / "one", **options)
    ranks(3).run(run_here, out=tmp_path / "three", **options)
    (alone,), cut = summary(tmp_path / "one")["stages"], summary(tmp_path / "three")
    assert [stage["stage"] for stage in cut["stages"]] == [0, 1, 2]
    assert cut["stages"][0] == alone
    by_name = {layer["name"]: layer["activation_error"] for layer in cut["layers"]}
    for stage in cut["stages"]:
        errors = stage["sample_errors"]
        assert len(errors) == 16
        assert min(errors) < by_name[stage["name"]] < max(errors)


def test_large_weights_break_a_float_stream_and_not_the_exact_one(tmp_path):
    errors = {}
    for stream, scale in (("bf16", 1), ("bf16", 8), ("exact", 8)):
        out = tmp_path / f"{stream}{scale}"
        run_here(out=out, exp_mode="actv_err", stream=stream, weight_scale=scale, **SIZES)
        errors[stream, scale] = summary(out)["gradient_error"]
    assert errors["exact", 8] == 0
    assert errors["bf16", 8] > 10 * errors["bf16", 1] > 0


def test_on_one_rank_the_engine_torch_is_a_plain_loop_with_revpipes_losses(tmp_path):
    options = {"exp_mode": "profiling", "model": "vit-tiny", "measure": "time", "steps": 2, **SIZES}
    run_here(out=tmp_path / "ours", **options)
    run_here(out=tmp_path / "torch", engine="torch", activations="offloaded", **options)
    ours, theirs = ([row["loss"] for row in rows(tmp_path / name)] for name in ("ours", "torch"))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weight_scale": 2}, "weight-scale is for actv_err"),
        ({"exp_mode": "profiling", "engine": "torch", "measure": "levels"}, "only the engine revpipe"),
        ({"exp_mode": "profiling", "plan": "plan.json", "measure": "prediction"}, "no --plan"),
    ],
)
def test_a_measure_that_cannot_be_taken_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        run_here(**settings)
