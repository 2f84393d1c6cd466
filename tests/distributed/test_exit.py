"""A script that ends right after a step exits with status 0."""

import subprocess
import sys

import pytest

from launching import ROOT, environment

# Gloo's threads run only while the main thread sleeps, as on a busy node. They are then often still freeing
# the step's tensors when the script ends. Each job is a pair of forks, which saves importing torch again.
JOBS = """
import os, sys
from pathlib import Path
from reference import *
from revpipe._torch import GLOO_THREAD

def train(rank, store):
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[-rank]})
    sys.setswitchinterval(10)
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    pipe = pipeline(classifier(blocks=1, stream="fp32"), 1, data_parallel=2, loss_weight=len)
    threads = [t for t in Path("/proc/self/task").iterdir() if GLOO_THREAD in (t / "comm").read_text()]
    assert threads, "torch has renamed gloo's threads"
    for thread in threads:
        os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
    pipe.step(*batch(8))
    return pipe

for job in range(10):
    for rank in range(2):
        if not os.fork():
            pipe = train(rank, f"{sys.argv[1]}/{job}")
            sys.exit()
    print(os.wait()[1], os.wait()[1], flush=True)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduling policies")
def test_ranks_do_not_abort_while_gloo_frees_their_tensors(tmp_path):
    variables = {**environment(), "PYTHONPATH": str(ROOT / "tests/support")}
    done = subprocess.run(
        [sys.executable, "-c", JOBS, tmp_path], env=variables, capture_output=True, text=True, timeout=500
    )
    assert done.stdout.split() == ["0"] * 20, done.stderr[-4000:]
