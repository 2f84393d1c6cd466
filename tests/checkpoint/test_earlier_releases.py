"""What the releases' code stored opens today. That code is taken from the git history."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from launching import ROOT, TINY, command, environment, flags, rows, run_here
from reference import batch, classifier, pipeline
from revpipe import load_checkpoint, save_checkpoint

pytestmark = pytest.mark.slow

RELEASES = ("3089316", "807e954")


def source_of(release, folder):
    archive = subprocess.run(["git", "-C", ROOT, "archive", release, "core"], capture_output=True)
    if archive.returncode:
        pytest.skip("needs a clone with its history")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "core"


def started(core, arguments):
    return subprocess.Popen(arguments, env={**environment(), "PYTHONPATH": str(core)})


SAVE_WHOLE = """
import sys, revpipe
from reference import *
saved = [(model := classifier(), x := batch(4)[0], model(x))]
if hasattr(revpipe, "make_reversible"):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, norm_first=True, batch_first=True)
    model = revpipe.make_reversible(nn.TransformerEncoder(layer, 3, enable_nested_tensor=False))
    saved.append((model, x := torch.randn(2, 5, 8), model(x)))
torch.save(saved, sys.argv[1])
"""


@pytest.mark.parametrize(("release", "models"), list(zip(RELEASES, (1, 2), strict=True)))
def test_a_model_that_a_release_pickled_whole_loads_and_trains(release, models, tmp_path):
    path = f"{source_of(release, tmp_path)}:{ROOT / 'tests/support'}"
    assert started(path, [sys.executable, "-c", SAVE_WHOLE, tmp_path / "models"]).wait() == 0
    saved = torch.load(tmp_path / "models", weights_only=False)
    assert len(saved) == models
    for model, x, expected in saved:
        output = model(x)
        assert torch.equal(output, expected)
        output.sum().backward()
        assert all(parameter.grad is not None for parameter in model.parameters())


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
torch.distributed.barrier()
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
    # A release may abort as Python shuts down, so the losses show that it finished, and not its status.
    script = command(2, tmp_path / "save.py", tmp_path / "saved")
    started(f"{released}:{ROOT / 'tests/support'}", script).wait()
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


SAVE_CONTAINERS = """
import collections, sys, revpipe
from reference import *
extra = {"recent": collections.deque([2.0], 4), "by_class": collections.defaultdict(list, {1: [5]})}
revpipe.save_checkpoint(sys.argv[1], pipeline(classifier()), extra=extra)
"""


def test_a_deque_and_a_defaultdict_in_a_releases_checkpoint_come_back(tmp_path):
    path = f"{source_of(RELEASES[1], tmp_path)}:{ROOT / 'tests/support'}"
    assert started(path, [sys.executable, "-c", SAVE_CONTAINERS, tmp_path / "saved"]).wait() == 0
    extra = load_checkpoint(tmp_path / "saved", pipeline(classifier()))
    assert (list(extra["recent"]), extra["recent"].maxlen) == ([2.0], 4)
    assert (extra["by_class"][1], extra["by_class"][7]) == ([5], [])
