"""The three experiments and their run folders."""

import gzip
import json
import resource
import shutil
import subprocess
import sys

import pytest

from launching import ROOT, TINY, environment, flags, rows, run_here, stopping, summary, torchrun
from reference import slow
from revpipe import ConfigError, models
from revpipe.cli.main import main
from revpipe.experiments.folder import RunFolder, checkpoints
from revpipe.experiments.parsing import settings_from
from revpipe.measure import traces

DESIGN_LINE = (
    "--par-mode=pp --batch-size=1024 --microbatch-size=64 --num-microbatches=16 --exp-mode=profiling"
)


@pytest.mark.slow
def test_the_papers_command_line_runs_on_eight_ranks(tmp_path):
    torchrun(8, "-m", "revpipe", *DESIGN_LINE.split(), cwd=tmp_path)
    (folder,) = (tmp_path / "runs").iterdir()
    assert summary(folder)["samples_per_second"] > 0
    assert len(summary(folder)["peak_activation_bytes"]) == 8
    for spans in traces.spans(folder / "traces", 8):
        assert {"forward", "backward", "rebuild", "wait"} <= {span.kind for span in spans}
        assert sum(span.kind == "forward" for span in spans) == 16
    merged = json.loads(gzip.decompress((folder / "traces" / "merged.json.gz").read_bytes()))
    assert {e["args"]["name"] for e in merged["traceEvents"] if e["ph"] == "M"} == {
        f"rank {r}" for r in range(8)
    }


@pytest.mark.slow
def test_a_small_revvit_on_two_ranks_learns_the_digits(ranks, tmp_path):
    ranks(2).run(run_here, out=tmp_path, patch=4, num_microbatches=2, steps=300, lr=3e-3)
    assert summary(tmp_path)["test_accuracy"] >= 0.95
    rates = [row["lr"] for row in rows(tmp_path)]
    assert rates[:30] == sorted(rates[:30])
    assert rates[29:] == sorted(rates[29:], reverse=True)
    assert max(rates) == pytest.approx(3e-3)


@pytest.mark.slow
def test_the_reversible_gpt_learns_as_well_as_its_twin(ranks, tmp_path):
    for name in ("revgpt-tiny", "gpt-tiny"):
        sizes = {"context": 32, "batch_size": 16, "num_microbatches": 2, "steps": 100, "eval_samples": 256}
        ranks(2).run(run_here, out=tmp_path / name, model=name, lr=6e-3, **sizes)
    ours, twin = summary(tmp_path / "revgpt-tiny"), summary(tmp_path / "gpt-tiny")
    assert ours["test_loss"] <= 1.03 * twin["test_loss"]
    assert ours["test_perplexity"] < 20


@pytest.mark.parametrize("model", ["revgpt-tiny", *slow("revvit-tiny", "revnet-tiny")])
def test_a_runs_rows_are_the_same_bits_on_one_two_and_three_ranks(ranks, tmp_path, model):
    for world, schedule in ((1, "1f1b"), (2, "zb-v"), (3, "interleaved")):
        options = {
            **TINY,
            "depth": 3,
            "context": 8,
            "dropout": 0.2,
            "drop_path": 0.1,
            "steps": 4,
            "accumulate": 2,
        }
        ranks(world).run(run_here, out=tmp_path / str(world), model=model, schedule=schedule, **options)
    assert rows(tmp_path / "1") == rows(tmp_path / "2") == rows(tmp_path / "3")


@pytest.mark.slow
def test_replicas_share_the_batch_and_learn_what_one_process_learns(ranks, tmp_path):
    for world, mode in ((1, "none"), (3, "dp"), (4, "dp+pp")):
        ranks(world).run(
            run_here, out=tmp_path / mode, par_mode=mode, steps=4, **{**TINY, "eval_samples": 17}
        )
        for row, expected in zip(rows(tmp_path / mode), rows(tmp_path / "none"), strict=True):
            assert row == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_run_resumes_on_other_ranks_with_the_same_rows(ranks, tmp_path, precision):
    options = {**TINY, "dropout": 0.1, "mixup": 0.5, "steps": 6, "eval_every": 2, "precision": precision}
    run_here(out=tmp_path / "whole", **options)
    ranks(3).run(stopping, out=tmp_path / "parts", stop_after=3, **options)
    assert not (tmp_path / "parts" / "summary.json").exists()
    ranks(2).run(run_here, out=tmp_path / "parts", resume=True, activations="store", **options)
    assert rows(tmp_path / "parts") == rows(tmp_path / "whole")


def test_tensorboard_has_the_rows(tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run_here(out=tmp_path, steps=3, **TINY)
    events = accumulator.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([row["loss"] for row in rows(tmp_path)])


def test_no_run_is_overwritten_or_resumed_unasked(tmp_path):
    options = {**TINY, "out": tmp_path, "steps": 3}
    stopping(stop_after=1, **options)
    with pytest.raises(ConfigError, match="unfinished run; pass --resume"):
        run_here(**options)
    with pytest.raises(ConfigError, match=r"lr was 0\.002 and is 0\.1"):
        run_here(resume=True, lr=0.1, **options)
    run_here(resume=True, **options)
    before = (tmp_path / "summary.json").read_bytes()
    with pytest.raises(ConfigError, match="finished run"):
        run_here(**options)
    run_here(resume=True, **options)
    assert (tmp_path / "summary.json").read_bytes() == before

    run_here(resume=True, overwrite=True, lr=0.1, **options)  # as the workflow does after an edit
    run_here(lr=0.1, **{**options, "out": tmp_path / "fresh"})
    assert rows(tmp_path) == rows(tmp_path / "fresh")
    assert list(checkpoints(tmp_path / "superseded")) == [1, 3]


def test_a_profile_of_another_layout_is_another_run(tmp_path):
    options = {**TINY, "exp_mode": "profiling", "measure": "memory", "resume": True, "overwrite": True}
    peaks = []
    for mode in ("store", "reverse"):
        run_here(out=tmp_path, activations=mode, **options)
        peaks += summary(tmp_path)["peak_activation_bytes"]
    assert peaks[1] < peaks[0]


def test_a_trace_is_written_to_a_folder_with_quotes_and_backslashes_in_its_name(tmp_path):
    run_here(out=(out := tmp_path / 'a "b" \\c'), exp_mode="profiling", measure="trace", **TINY)
    assert {"step", "forward", "backward"} <= {span.kind for span in traces.spans(out / "traces", 1)[0]}


def test_paths_may_start_with_a_tilde_and_names_with_a_capital(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    run_here(out="~/first", steps=1, partition="Time", **TINY)
    run_here(out="~/second", steps=1, weights="~/first", plan="~/first/plan.json", **TINY)
    assert rows(tmp_path / "second")[0]["loss"] < rows(tmp_path / "first")[0]["loss"]


def test_only_float_streams_have_errors_and_they_grow_towards_the_input(ranks, tmp_path):
    options = {**TINY, "exp_mode": "actv_err", "depth": 12, "dropout": 0.1}
    for stream in ("exact", "fp32", "bf16"):
        ranks(2).run(run_here, out=tmp_path / stream, stream=stream, **options)
    exact, fp32, bf16 = (summary(tmp_path / stream) for stream in ("exact", "fp32", "bf16"))
    assert (exact["activation_error"], exact["gradient_error"], exact["gradient_cosine"]) == (0, 0, 1)
    assert 0 < fp32["gradient_error"] < 1e-4 < bf16["gradient_error"]
    errors = [layer["activation_error"] for layer in bf16["layers"] if layer["activation_error"] is not None]
    assert len(errors) == 24
    assert errors[0] > errors[-4] > errors[-1] == 0


def test_errors_are_measured_at_each_checkpoint_of_a_run(tmp_path):
    run_here(out=tmp_path / "trained", steps=4, checkpoint_every=2, **TINY)
    run_here(out=tmp_path / "errors", exp_mode="actv_err", weights=tmp_path / "trained", **TINY)
    found = rows(tmp_path / "errors")
    assert [row["step"] for row in found] == [0, 2, 4]
    assert found[0]["loss"] == pytest.approx(rows(tmp_path / "trained")[0]["loss"])
    assert len({row["loss"] for row in found}) == 3


def test_torchs_pipelining_as_a_contestant_has_our_losses(ranks, tmp_path):
    for engine in ("torch", "revpipe"):
        options = {
            **TINY,
            "exp_mode": "profiling",
            "model": "vit-tiny",
            "activations": "checkpoint",
            "measure": "time",
        }
        ranks(2).run(run_here, out=tmp_path / engine, engine=engine, **options)
    theirs, ours = ([row["loss"] for row in rows(tmp_path / engine)] for engine in ("torch", "revpipe"))
    assert theirs == pytest.approx(ours, rel=1e-4)


@pytest.mark.slow
def test_running_out_of_memory_is_a_result_and_the_next_variant_runs(tmp_path):
    huge = {
        "activations": "store",
        "depth": 64,
        "width": 64,
        "patch": 1,
        "batch_size": 40_000,
        "num_microbatches": 1,
    }
    (tmp_path / "v.json").write_text(json.dumps([{**huge, "out": "huge"}, {"out": "small"}]))
    subprocess.run(
        [
            sys.executable,
            "-m",
            "revpipe",
            "--exp-mode=profiling",
            "--measure=time",
            "--variants=v.json",
            *flags(TINY),
        ],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30,) * 2),
        cwd=tmp_path,
        env=environment(),
        check=True,
    )
    assert (summary(tmp_path / "huge")["status"], summary(tmp_path / "small")["status"]) == (
        "out of memory",
        "finished",
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            "--batch-size=100 --microbatch-size=8 --num-microbatches=4",
            "batch-size 100 is not microbatch-size 8",
        ),
        ("--batch-size=10 --microbatch-size=4", "not a multiple"),
        ("--batch-size=2 --num-microbatches=4", "cannot be split"),
        ("--model=revit-s", "did you mean 'revvit-s'"),
        ("--scedule=gpipe", "did you mean '--schedule'"),
        ("--dataset=mnist", "unknown dataset"),
        ("--steps=ten", "steps is 'ten': input should be a valid number"),
        ("--lr=nan", "lr is 'nan': input should be a finite number"),
        ("--steps=2.5", "input should be a valid integer"),
        ("simulate --ranks=0", "ranks is '0': input should be greater than or equal to 1"),
        ("--model=gpt-tiny --dataset=digits", "cannot learn from"),
        ("--par-mode=dp+pp", "cannot be divided into 2 replicas"),
        ("--dataset=imagenet --data-dir=nowhere", "nowhere does not exist"),
        ("--depth=1 --schedule=interleaved --chunks-per-rank=5", "4 layers into 5 stages"),
        ("--activations=auto --memory-budget=1kB", "the smallest that can"),
        ("--data-dir=mine", "name the data set"),
        ("simulate --write-csv=no/where.csv", "there is no folder no"),
        ("plan --out=.", "it is a folder"),
        ("--exp-mode=profiling --weights=w", "profiling takes no --weights"),
        ("--exp-mode=actv_err --weights=. --out=. --overwrite", "lies in --out"),
        ("export nowhere", "do not exist"),
    ],
)
def test_bad_arguments_give_one_line_before_any_work(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stop:
        main(arguments.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert (stop.value.code, message in line) == (2, True), line
    assert not list(tmp_path.iterdir())


def test_any_two_sizes_give_the_third():
    sizes = {"batch_size": 1024, "microbatch_size": 64, "num_microbatches": 16}
    for left_out in sizes:
        assert settings_from({**sizes, left_out: None}).resolved(8) == settings_from(sizes).resolved(8)


def test_a_plan_from_the_plan_command_is_followed(ranks, tmp_path):
    main(["plan", "--ranks=2", "--memory-budget=1MiB", f"--out={tmp_path}/plan.json", *flags(TINY)])
    ranks(2).run(run_here, out=tmp_path / "run", plan=tmp_path / "plan.json", steps=1, **TINY)
    assert (tmp_path / "run" / "plan.json").read_text() == (tmp_path / "plan.json").read_text()


@pytest.mark.parametrize(
    ("name", "millions"), [("revvit-s", 22), ("revvit-b", 87), ("revvit-l", 305), ("vit-s", 22)]
)
def test_the_published_parameter_counts(name, millions):
    import torch

    with torch.device("meta"):
        assert (
            round(sum(parameter.numel() for parameter in models.build(name).parameters()) / 1e6) == millions
        )


@pytest.mark.slow
def test_the_example_is_short_and_learns(tmp_path):
    example = ROOT / "examples" / "own_model.py"
    assert len(example.read_text().splitlines()) < 60
    assert float(torchrun(2, example, cwd=tmp_path).stdout.split()[-1]) > 0.9


@pytest.mark.parametrize(
    "fixture", sorted((ROOT / "tests" / "fixtures").glob("run-v*")), ids=lambda path: path.name
)
def test_a_stored_run_of_each_format_version_opens_whole(fixture, tmp_path):
    folder = shutil.copytree(fixture, tmp_path / "run")
    settings = {**json.loads((folder / "run.json").read_text())["settings"], "out": folder, "resume": True}
    expected, scores = rows(folder), summary(folder)
    main(["export", str(folder)])
    (folder / "summary.json").unlink()
    shutil.rmtree(checkpoints(folder)[len(expected)])
    run_here(**{**settings, "plan": folder / "plan.json"})
    assert rows(folder)[:2] == expected[:2]  # up to the remaining checkpoint
    for row, stored in zip(rows(folder), expected, strict=True):
        assert row == pytest.approx(stored, rel=1e-3)  # other processors round differently
    assert summary(folder)["test_loss"] == pytest.approx(scores["test_loss"], rel=1e-3)


def test_a_setting_that_is_newer_than_a_run_cannot_change_when_it_resumes(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/run-v1", tmp_path / "run")
    record = json.loads((folder / "run.json").read_text())
    record["identity"] |= {"random_erasing": 0.25}
    with pytest.raises(ConfigError, match=r"random_erasing was 0\.0 and is 0\.25"):
        RunFolder(str(folder), "training").claim(record, resume=True, overwrite=False)
