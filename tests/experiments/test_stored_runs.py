"""A run survives its failures, and nothing that it has stored is lost or mistaken for another's."""

import hashlib
import json
import pickle
import re
import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import own_specs
from launching import ROOT, TINY, rows, run_here, summary
from reference import classifier, pipeline, plain_forward
from revpipe import ConfigError, StreamError, load_checkpoint, save_checkpoint
from revpipe.checkpoint.load import read_model
from revpipe.cli.main import main
from revpipe.errors import Stopped
from revpipe.experiments import weights
from revpipe.experiments.folder import discard


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def stopped(**settings):
    with pytest.raises(Stopped):
        run_here(**settings)


def test_a_stream_that_outgrows_its_first_grid_trains_on(tmp_path):
    settings = {"model": "run_specs:growing", "steps": 180, "batch_size": 2, "num_microbatches": 1}
    run_here(out=tmp_path / "auto", **settings)
    assert (
        len(rows(tmp_path / "auto")) == 180
        and read_model(*(tmp_path / "auto").glob("*/step-*"))["0.shift"] > 2**15
    )


def failing(**settings):
    with pytest.raises(StreamError) as caught:
        run_here(**settings)
    return str(caught.value)


def test_a_step_that_fails_is_named_and_the_state_before_it_is_saved(ranks, tmp_path):
    settings = {"model": "run_specs:one_nan", "steps": 8, "batch_size": 8, "num_microbatches": 2}
    message = ranks(2).run(failing, out=tmp_path / "run", **settings)[1]
    step = int(re.match(r"step (\d+) failed", message)[1])
    assert step > 1 and f"step {step - 1} is saved, so go on with --resume, and add --skip-steps=1" in message
    assert [path.name for path in tmp_path.glob("run/checkpoints/step-*")] == [f"step-{step - 1:08}"]

    ranks(2).run(run_here, out=tmp_path / "run", resume=True, skip_steps=1, **settings)
    run_here(out=tmp_path / "at once", skip_steps=1, **settings)
    assert rows(tmp_path / "run") == rows(tmp_path / "at once")
    assert [row["step"] for row in rows(tmp_path / "run") if row["loss"] is None] == [step]
    assert summary(tmp_path / "run")["test_loss"] > 0


def refused_resume(folder, message, **settings):
    before = contents(folder)
    with pytest.raises(ConfigError, match=message):
        run_here(out=folder, resume=True, **settings)
    assert contents(folder) == before


def test_a_resume_on_data_with_a_few_other_targets_is_refused(tmp_path, monkeypatch):
    settings = {"model": "run_specs:relabelled", "steps": 4, "batch_size": 4}
    stopped(out=tmp_path, stop_after=2, **settings)
    monkeypatch.setenv("RELABELLED", "20")
    refused_resume(tmp_path, "the samples of the spec's data have changed", **settings)


SAVING = {**TINY, "steps": 6, "checkpoint_every": 2}
SECOND, FOURTH = "checkpoints/step-00000002", "checkpoints/step-00000004"


@pytest.fixture(scope="module")
def unfinished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unfinished")
    for name in ("one", "other"):
        stopped(out=folder / name, stop_after=4, **SAVING)
    return folder


@pytest.fixture
def run(unfinished, tmp_path):
    return shutil.copytree(unfinished / "one", tmp_path / "run")


@pytest.mark.parametrize(
    ("source", "message"), [(f"other/{FOURTH}", "another run"), (f"one/{SECOND}", "holds step 2")]
)
def test_a_resume_takes_no_checkpoint_of_another_run_or_step(unfinished, run, source, message):
    shutil.copytree(unfinished / source, run / FOURTH, dirs_exist_ok=True)
    refused_resume(run, message, **SAVING)


def test_a_resume_never_starts_again_unasked(run):
    shutil.rmtree(run / SECOND)
    (run / FOURTH / "rank-0.pt").unlink()
    refused_resume(run, "no checkpoint is whole.*rank-0.pt.*--overwrite", **SAVING)
    shutil.rmtree(run / FOURTH)
    refused_resume(run, "metrics of a run that left no checkpoint.*--overwrite", **SAVING, fraction_bits=12)


def test_an_export_does_not_take_an_earlier_step_unasked(run, capsys):
    (run / FOURTH / "rank-0.pt").write_bytes(b"")
    with pytest.raises(SystemExit, match="2"):
        main(["export", str(run), str(run / "out.safetensors")])
    assert f"name {run / SECOND} for its earlier weights" in capsys.readouterr().err
    assert not (run / "out.safetensors").exists()


def test_discarding_a_run_takes_its_checkpoints_plans_too(run):
    shutil.copy(run / "plan.json", run / FOURTH)
    discard(run)
    assert [path.name for path in run.rglob("*")] == [".lock"]


def with_each_ranks_extra(path):
    save_checkpoint(path, pipe := pipeline(classifier()), extra={"place": dist.get_rank()})
    assert load_checkpoint(path, pipe) == {"place": dist.get_rank()}
    with pytest.raises(ConfigError, match=r"saved different extra.*place"):
        load_checkpoint(path, pipeline(classifier(), partition=[2, 8]))


def test_an_extra_that_differs_by_rank_loads_only_on_its_cut(ranks, tmp_path):
    ranks(2).run(with_each_ranks_extra, tmp_path / "saved")


def test_a_checkpoints_index_cannot_name_a_file_outside_it(tmp_path):
    for name in ("saved", "other"):
        save_checkpoint(tmp_path / name, pipeline(classifier()))
    index, manifest = tmp_path / "saved/.metadata", tmp_path / "saved/checkpoint.json"
    metadata, record = pickle.loads(index.read_bytes()), json.loads(manifest.read_text())
    for piece in metadata.storage_data.values():
        piece.relative_path = f"../other/{piece.relative_path}"
    index.write_bytes(pickle.dumps(metadata))
    record["sha256"][".metadata"] = hashlib.sha256(index.read_bytes()).hexdigest()
    manifest.write_text(json.dumps(record))
    with pytest.raises(ConfigError, match=r"names '\.\./other/.*not its file"):
        load_checkpoint(tmp_path / "saved", pipeline(classifier()))


def test_padded_targets_count_alike_however_they_are_batched(ranks, tmp_path):
    settings = {"model": "run_specs:padded", "steps": 3, "num_microbatches": 2, "lr": 0.01}
    run_here(out=tmp_path / "whole", batch_size=8, **settings)
    ranks(2).run(run_here, out=tmp_path / "parts", batch_size=2, accumulate=4, **settings)
    for whole, parts in zip(rows(tmp_path / "whole"), rows(tmp_path / "parts"), strict=True):
        assert parts == pytest.approx(whole, rel=1e-4)

    model, (inputs, targets) = own_specs.tagger(), own_specs.padded(own_specs.sentences(21, 1))
    model.load_state_dict(weights.read(tmp_path / "whole")[0])
    expected = own_specs.token_loss(plain_forward(model, inputs), targets).item()
    assert summary(tmp_path / "whole")["test_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("version", [1, 2])
def test_an_export_of_each_format_version_gives_its_weights(version):
    file = ROOT / f"tests/fixtures/export-v{version}.safetensors"
    state, made_reversible = weights.read(file)
    assert made_reversible is {1: None, 2: False}[version]
    torch.testing.assert_close(state, load_file(file), rtol=0, atol=0)
    pipeline(model := classifier(1, seed=1), weights=file)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
