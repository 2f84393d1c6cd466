"""Three ranks under torchrun, and something goes wrong at a seeded moment.

The job must end, leave nothing behind and name the cause, and a resumed run must end with the rows of
an uninterrupted one. `make test-slow` tries one seed for each kind, or as many as REVPIPE_FAULTS says.
"""

import os
import random
import re
import subprocess
import time

import psutil
import pytest

from launching import ROOT, TINY, command, environment, flags, rows, run_here, torchrun
from revpipe import ConfigError
from revpipe.experiments.folder import checkpoints

SETTINGS = {
    **TINY,
    "model": "revgpt-tiny",
    "depth": 3,
    "context": 8,
    "dropout": 0.1,
    "steps": 12,
    "eval_every": 5,
}
TIMEOUT = 4
CAUSES = {
    "kill": r"rank +: {rank} .*\n.*exitcode +: -9|rank {rank} stopped answering",
    "stop": r"rank {rank} stopped answering",
    "raise": r"rank {rank} (failed: ZeroDivisionError|could not write the checkpoint)",
    "term": r"rank {rank} got SIGTERM",
    "full": r"rank {rank} .*(File too large|No space left)",
    "cut checkpoint": r"rank +: {rank} .*\n.*exitcode +: -9|rank {rank} stopped answering",
    "cut metrics": r"rank +: {rank} .*\n.*exitcode +: -9|rank {rank} stopped answering",
}


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    run_here(out=folder, **SETTINGS)
    return rows(folder)


def survivors(marker):
    alive = (
        p for p in psutil.process_iter(["cmdline", "status"]) if p.info["status"] != psutil.STATUS_ZOMBIE
    )
    return [process for process in alive if any(marker in word for word in process.info["cmdline"] or ())]


SEEDS = range(int(os.environ.get("REVPIPE_FAULTS", len(CAUSES))))


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_job_ends_names_the_cause_and_resumes_to_the_same_rows(ranks, uninterrupted, tmp_path, seed):
    rng, kind, out = random.Random(seed), list(CAUSES)[seed % len(CAUSES)], tmp_path / "run"
    rank, every = rng.randrange(3), rng.randint(1, 3)
    if seed == 1:  # the rank that would have spoken for its node is stopped
        rank = 0
    # Any of these is called several times a step, or a checkpoint, on each rank.
    site = rng.choice(["layer", "layer", "fsync", "gather"])
    moment = {"layer": rng.randint(8, 50), "fsync": rng.randint(2, 3), "gather": rng.randint(30, 50)}[site]
    fault = [kind, str(rank), site, str(moment), str(tmp_path / "struck")]
    arguments = flags({**SETTINGS, "out": out, "timeout": TIMEOUT, "checkpoint_every": every})
    script = ROOT / "tests/support/faulty_rank.py"
    done = subprocess.run(
        command(3, script, *fault, *arguments), capture_output=True, text=True, env=environment(), timeout=120
    )

    # A limit of the product, not of the machine's speed: it is what torch's own 30 minutes are cut to.
    assert time.time() - (tmp_path / "struck").stat().st_mtime < TIMEOUT + 10
    assert done.returncode != 0
    assert not survivors(str(out))
    assert not (out / "summary.json").exists()
    last_lines = "\n".join(done.stderr.splitlines()[-(4 if kind == "stop" else 35) :])
    assert re.search(CAUSES[kind].format(rank=rank), last_lines), last_lines

    damaged = [out / "metrics.jsonl"] if kind == "cut metrics" else []
    if kind == "cut checkpoint" and (saved := checkpoints(out)):
        damaged = [rng.choice(sorted(saved[max(saved)].iterdir()))]
    for file in (file for file in damaged if file.exists()):
        os.truncate(file, rng.randrange(max(file.stat().st_size, 1)))
    has_nothing_to_resume = len(checkpoints(out)) <= (kind == "cut checkpoint")
    ranks(rng.randint(1, 4)).run(run_here, out=out, resume=True, overwrite=has_nothing_to_resume, **SETTINGS)
    assert rows(out) == uninterrupted
    assert (out / "summary.json").exists()


def unequal_settings(out):
    import torch.distributed as dist

    with pytest.raises(ConfigError, match="ranks differ in batch-size: rank 0 has 8, rank 2 has 16"):
        run_here(out=out, **{**SETTINGS, "batch_size": 16 if dist.get_rank() == 2 else 8})


def test_ranks_with_different_settings_find_out(ranks, tmp_path):
    ranks(3).run(unequal_settings, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_two_runs_never_share_a_folder(tmp_path):
    from revpipe.experiments.folder import RunFolder

    holder = RunFolder(str(tmp_path), "training")
    done = torchrun(2, "-m", "revpipe", *flags({**SETTINGS, "out": tmp_path, "overwrite": True}), check=False)
    holder.close()
    assert done.stderr.count("revpipe: error: another run is writing") == 1
    assert not (tmp_path / "run.json").exists()
