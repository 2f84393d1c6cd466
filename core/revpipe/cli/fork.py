"""`revpipe fork RANKS [flags]`: torchrun on one machine's CPUs, without loading torch on every rank.

Loading takes each process several seconds, which is most of a small run. Here the launcher loads everything
once, and torchrun forks the ranks from it. A forked process cannot use CUDA, so GPUs need plain torchrun.
"""

import gc
import logging
import multiprocessing
import os
import signal
import sys
from multiprocessing.synchronize import Barrier

from revpipe.choices import MAX_RANKS, count
from revpipe.cli import main as entry
from revpipe.cli.parser import Parser
from revpipe.errors import RevpipeError, Stopped
from revpipe.experiments.parsing import Count, parsed


def main(arguments: list[str]) -> None:
    parser = Parser(
        "revpipe fork", entry.COMMANDS["fork"], usage="revpipe fork RANKS [the flags of revpipe --help]"
    )
    parser.add_argument("ranks", metavar="RANKS", help="the number of processes")
    ranks = count("ranks", parsed(Count, parser.parse(arguments[:1]).ranks, "ranks"), MAX_RANKS)
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    if ranks > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun would, but torch reads it as it loads

    gc.disable()  # see `cli/run.py`
    import sklearn.datasets  # noqa: F401
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    import revpipe.cli.run
    import revpipe.experiments.launch  # noqa: F401

    gc.freeze()
    gc.enable()
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=ranks,
        run_id=f"revpipe-{os.getpid()}",
        rdzv_backend="c10d",
        rdzv_endpoint="localhost:0",
        local_addr="127.0.0.1",
        max_restarts=0,
        start_method="fork",
    )
    # These would add a traceback and warnings after a rank has already said what went wrong.
    for name in (SignalException.__module__, "torch.multiprocessing.spawn"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        elastic_launch(config, _rank)(arguments[1:], multiprocessing.get_context("fork").Barrier(ranks))
    except SignalException as error:  # it has passed the signal on, and waited for the ranks to save
        raise Stopped(f"stopped by {error.sigval.name}") from None
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            raise RevpipeError(f"rank {rank} was ended by {failure.signal_name()}") from None
        sys.exit(failure.exitcode)


def _rank(arguments: list[str], forked: Barrier) -> None:
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):  # the launcher's handlers came along
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # A thread of the launcher serves each rank that connects. A rank that is forked meanwhile may inherit a
    # lock which that thread holds, and hang. So none connects until all are forked.
    forked.wait()
    try:
        entry.main(arguments)
    except SystemExit as end:  # the launcher would wait for ever for a rank that succeeds without returning
        if end.code:
            raise
