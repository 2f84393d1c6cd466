"""A run costs no more as it goes on. REVPIPE_STEPS=5000 runs longer than the default."""

import gc
import os
import sys
from unittest.mock import patch

import psutil
import pytest

from launching import TINY, run_here
from revpipe.experiments.run import Run

pytestmark = pytest.mark.slow

STEPS = int(os.environ.get("REVPIPE_STEPS", 500))


def readings(out):
    """Python's live allocations, resident bytes and open files, after each fifth of a run."""
    process, log, taken = psutil.Process(), Run.log, []

    def watched(run, row):
        log(run, row)
        if row["step"] % (STEPS // 5) == 0:
            gc.collect()
            sys._clear_type_cache()  # it fills slowly with names, up to a bound
            taken.append((sys.getallocatedblocks(), process.memory_info().rss, process.num_fds()))

    with patch.object(Run, "log", watched):
        run_here(
            out=out, steps=STEPS, dropout=0.1, eval_every=STEPS // 10, checkpoint_every=STEPS // 10, **TINY
        )
    return taken


def test_memory_and_open_files_do_not_creep(ranks, tmp_path):
    for _, early, *_, late in ranks(2).run(readings, tmp_path):
        blocks, resident, files = (after - before for before, after in zip(early, late, strict=True))
        assert blocks < 0.3 * STEPS  # one object kept a step would give twice this
        assert resident < 4 * 2**20
        assert files <= 0
