"""Sizes at and beyond the stated limits. REVPIPE_LIMITS=1 runs those just inside, which take minutes each."""

import os
import resource
import subprocess
import sys

import pytest

from launching import environment
from revpipe.cli.main import main

SLOW = pytest.mark.skipif(not os.environ.get("REVPIPE_LIMITS"), reason="needs REVPIPE_LIMITS=1")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("simulate --ranks=16384 --num-microbatches=1024", "above the limit of 4194304"),
        ("simulate --ranks=16384 --num-microbatches=1 --schedule=zb-v", "above the limit of 4194304"),
        ("plan --depth=10001", "less than or equal to 10000"),
        ("--width=1048576", "out of memory (the weights take"),
    ],
)
def test_a_size_beyond_reach_gives_one_line(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        main(arguments.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def capped(arguments, gibibytes, folder):
    return subprocess.run(
        [sys.executable, "-m", "revpipe", *arguments.split()],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (gibibytes * 2**30,) * 2),
        cwd=folder,
        env=environment(),
        capture_output=True,
        text=True,
    )


@pytest.mark.slow
def test_a_step_that_does_not_fit_ends_with_one_line(tmp_path):
    done = capped("--batch-size=50000 --num-microbatches=1 --patch=1 --width=512 --depth=1", 2, tmp_path)
    assert "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith("revpipe: error: out of memory (can't allocate memory")


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("arguments", "bar"),
    [
        ("plan --ranks=2 --depth=1000 --width=8 --heads=1 --schedule=1f1b --memory-budget=20MiB", ""),
        *(
            pytest.param(*case, marks=SLOW)
            for case in (
                (
                    "simulate --stream-bytes=1MB --schedule=zb-h2 --ranks=16384 --num-microbatches=256",
                    "simulating",
                ),
                (
                    "simulate --stream-bytes=1MB --schedule=zb-v --ranks=32 --num-microbatches=65536",
                    "simulating",
                ),
                ("plan --ranks=2 --depth=10000 --width=8 --heads=1 --memory-budget=20MiB", "planning"),
            )
        ),
    ],
)
def test_a_size_within_the_limits_finishes_in_three_gibibytes(arguments, bar, tmp_path):
    done = capped(arguments, 3, tmp_path)
    assert (done.returncode, bar in done.stderr) == (0, True), done.stderr[-2000:]
