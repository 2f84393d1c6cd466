"""`revpipe fork`, which starts ranks as torchrun does."""

import json
import signal
import subprocess
import sys
import time

import psutil
import pytest

from launching import TINY, environment, flags, rows, run_here

SETTINGS = {**TINY, "dropout": 0.1, "steps": 4}


def forked(ranks, **settings):
    command = [sys.executable, "-m", "revpipe", "fork", str(ranks), *flags({**SETTINGS, **settings})]
    return subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_forked_ranks_give_the_rows_of_one_process(tmp_path):
    job = forked(3, out=tmp_path / "forked", workers=1)
    run_here(out=tmp_path / "alone", **SETTINGS)
    assert job.wait() == 0, job.stderr.read()
    assert rows(tmp_path / "forked") == rows(tmp_path / "alone")
    record = json.loads((tmp_path / "forked/run.json").read_text())
    assert (len(record["ranks"]), record["kernels"]) == (3, "llvm")


def test_a_bad_setting_ends_the_job_with_its_cause(tmp_path):
    job = forked(2, out=tmp_path, patch=3)
    assert (
        job.communicate()[1].splitlines()[-1] == "revpipe: error: patches of 3 pixels do not tile images of 8"
    )
    assert job.returncode == 2


@pytest.mark.slow
def test_ranks_that_only_print_end_the_job():
    done = subprocess.run([sys.executable, "-m", "revpipe", "fork", "1", "--version"], capture_output=True)
    assert (done.returncode, done.stdout[:8]) == (0, b"revpipe ")


@pytest.mark.slow
def test_a_signal_to_the_launcher_saves_the_run_and_leaves_no_rank(tmp_path):
    job = forked(2, out=tmp_path, steps=10**6)
    while job.poll() is None and not (tmp_path / "tensorboard").exists():
        time.sleep(0.1)
    while job.poll() is None and not (tmp_path / "metrics.jsonl").stat().st_size:
        time.sleep(0.1)
    children = psutil.Process(job.pid).children()
    job.send_signal(signal.SIGTERM)
    errors = job.communicate()[1]
    assert "got SIGTERM" in errors and "Traceback" not in errors
    assert list(tmp_path.glob("checkpoints/step-*/checkpoint.json"))
    assert len(children) == 2 and not any(child.is_running() for child in children)
