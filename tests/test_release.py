"""Today's code beside the latest release's, which is taken from the git history."""

import json
import subprocess
import sys

import pytest
import torch

from launching import ROOT, command, environment
from reference import batch

RELEASE = "3089316"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE, "core"], capture_output=True)
    if archive.returncode:
        pytest.skip("needs a clone with its history")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "core"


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
            # The checks take a few bytes a chunk, and 256 for each rerun that is pending and not inverted.
            reruns = 3 * 9 * (4 if ", 4)" in case else 1) if "checkpoint" in case or "('gpt" in case else 3
            assert peak <= before["peaks"][case] + 1024 + 256 * reruns, case


def test_a_model_that_the_release_pickled_whole_loads_and_runs(released, tmp_path):
    save = "import sys; from reference import *; torch.save((m := classifier(), m(batch(4)[0])), sys.argv[1])"
    assert (
        started(f"{released}:{ROOT / 'tests'}", [sys.executable, "-c", save, tmp_path / "model"]).wait() == 0
    )
    model, output = torch.load(tmp_path / "model", weights_only=False)
    assert torch.equal(model(batch(4)[0]), output)
