"""Today's code beside the releases', which is taken from the git history."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from launching import ROOT, TINY, command, environment, flags, rows, run_here
from reference import batch, classifier, pipeline
from revpipe import load_checkpoint, save_checkpoint

RELEASES = ("3089316", "807e954")


def source_of(release, folder):
    archive = subprocess.run(["git", "-C", ROOT, "archive", release, "core"], capture_output=True)
    if archive.returncode:
        pytest.skip("needs a clone with its history")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "core"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The first release, whose bits the second has too."""
    return source_of(RELEASES[0], tmp_path_factory.mktemp("release"))


def started(core, arguments):
    return subprocess.Popen(arguments, env={**environment(), "PYTHONPATH": str(core)})


@pytest.mark.parametrize("world", [1, 2])
def test_seeded_runs_give_the_releases_bits_in_no_more_memory(released, tmp_path, world):
    launcher, cores = command(world) if world > 1 else [sys.executable], (released, ROOT / "core")
    jobs = [
        started(core, [*launcher, ROOT / "tests/pinned_runs.py", tmp_path / str(index)])
        for index, core in enumerate(cores)
    ]
    assert [job.wait() for job in jobs] == [0, 0]
    for rank in range(world):
        before, now = (json.loads((tmp_path / f"{index}.{rank}").read_text()) for index in range(2))
        assert before["source"].startswith(str(released))
        assert now["runs"] == before["runs"]
        for case, peak in now["peaks"].items():
            assert peak <= before["peaks"][case] + 1024, case  # the checks' records take a few bytes a chunk


def test_a_model_that_the_release_pickled_whole_loads_and_runs(released, tmp_path):
    save = "import sys; from reference import *; torch.save((m := classifier(), m(batch(4)[0])), sys.argv[1])"
    assert (
        started(f"{released}:{ROOT / 'tests'}", [sys.executable, "-c", save, tmp_path / "model"]).wait() == 0
    )
    model, output = torch.load(tmp_path / "model", weights_only=False)
    assert torch.equal(model(batch(4)[0]), output)


SAVE_AND_GO_ON = """
import sys, revpipe
from reference import *
revpipe.init_distributed("cpu")
pipe = pipeline(classifier(dropout=0.2))
optimizer = torch.optim.AdamW(pipe.parameters())
scheduler, losses = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), []
for step in range(4):
    if step == 2:
        revpipe.save_checkpoint(sys.argv[1], pipe, optimizer, scheduler=scheduler, extra={"step": 2})
    losses.append(pipe.step(*batch(8, step)).item())
    optimizer.step(), optimizer.zero_grad(), scheduler.step()
if pipe.is_first:
    torch.save(losses, sys.argv[1] + ".losses")
"""


def resumed_losses(path):
    pipe = pipeline(classifier(dropout=0.2, seed=9))
    optimizer = torch.optim.AdamW(pipe.parameters())
    scheduler, losses = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), []
    for step in range(load_checkpoint(path, pipe, optimizer, scheduler=scheduler)["step"], 4):
        losses.append(pipe.step(*batch(8, step)).item())
        optimizer.step(), optimizer.zero_grad(), scheduler.step()
    return losses, scheduler.last_epoch


@pytest.mark.parametrize("release", RELEASES)
def test_a_checkpoint_of_a_release_resumes_to_its_losses_and_can_be_saved_over(release, ranks, tmp_path):
    released = source_of(release, tmp_path)
    (tmp_path / "save.py").write_text(SAVE_AND_GO_ON)
    assert (
        started(f"{released}:{ROOT / 'tests'}", command(2, tmp_path / "save.py", tmp_path / "saved")).wait()
        == 0
    )
    expected = torch.load(tmp_path / "saved.losses")[2:], 4
    assert [resumed_losses(tmp_path / "saved"), *ranks(2).run(resumed_losses, tmp_path / "saved")] == [
        expected
    ] * 3
    save_checkpoint(tmp_path / "saved", pipeline(classifier()))
    assert not (tmp_path / "saved/state.pt").exists()


@pytest.mark.parametrize("release", RELEASES)
def test_a_run_of_a_release_resumes_to_its_rows(release, ranks, tmp_path):
    settings = {**TINY, "steps": 4, "checkpoint_every": 2, "dropout": 0.1, "out": tmp_path / "run"}
    job = started(source_of(release, tmp_path), [sys.executable, "-m", "revpipe", *flags(settings)])
    assert job.wait() == 0
    expected = rows(tmp_path / "run")
    (tmp_path / "run/summary.json").unlink()
    shutil.rmtree(tmp_path / "run/checkpoints/step-00000004")
    ranks(2).run(run_here, resume=True, **settings)
    assert rows(tmp_path / "run") == expected
    assert json.loads((tmp_path / "run/run.json").read_text())["earlier_attempts"]
