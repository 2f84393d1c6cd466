"""Starts the command line as users do, and reads what it leaves."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from revpipe.errors import Stopped
from revpipe.experiments.parsing import settings_from

ROOT = Path(__file__).parents[2]
TINY = {
    "depth": 2,
    "width": 16,
    "heads": 2,
    "patch": 4,
    "batch_size": 8,
    "num_microbatches": 2,
    "eval_samples": 16,
}


def flags(settings):
    return [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]


def command(ranks, *arguments):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc_per_node={ranks}",
    ]
    return [sys.executable, *launcher, *map(str, arguments)]


def environment():
    """One thread a rank, and no GPU: these tests compare bits."""
    return {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}


def torchrun(ranks, *arguments, cwd=None, check=True):
    done = subprocess.run(
        command(ranks, *arguments), capture_output=True, text=True, env=environment(), cwd=cwd, timeout=400
    )
    assert not check or done.returncode == 0, done.stderr[-4000:]
    return done


def run_here(**settings):
    """On the calling process, which may be one rank of a pool."""
    import torch
    import torch.distributed as dist

    from revpipe.distributed.mesh import Mesh
    from revpipe.experiments.launch import run_all

    world = dist.get_world_size() if dist.is_initialized() else 1
    run_all([settings_from(settings).resolved(world)], Mesh(1, torch.device("cpu"), 60))


def rows(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def summary(folder):
    return json.loads((Path(folder) / "summary.json").read_text())


def stopping(**settings):
    with pytest.raises(Stopped, match="go on with --resume"):
        run_here(**settings)
