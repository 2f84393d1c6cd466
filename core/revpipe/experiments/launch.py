"""Starts this rank, runs the experiments in turn, and sees to it that a failed job ends."""

import os
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress

import torch
import torch.distributed as dist

from revpipe.distributed.launch import init_distributed
from revpipe.distributed.mesh import Mesh
from revpipe.errors import RankError
from revpipe.experiments.actv_err import ActivationError
from revpipe.experiments.check import SiteCheck, log_nccl
from revpipe.experiments.datasets import Listings
from revpipe.experiments.profiling import Profiling, alternate
from revpipe.experiments.run import Run
from revpipe.experiments.settings import Settings
from revpipe.experiments.training import Training
from revpipe.files import ERROR_FILE, leave_for_torchrun
from revpipe.measure.memory import release_cache
from revpipe.measure.resident import keep_freed_memory

_EXPERIMENTS: dict[str, Callable[[Run], Callable[[], None]]] = {
    "training": Training,
    "profiling": Profiling,
    "actv_err": ActivationError,
    "check": SiteCheck,
}


@contextmanager
def ranks_started(settings: Settings) -> Iterator[Mesh]:
    keep_freed_memory()
    if settings.threads:
        torch.set_num_threads(settings.threads)
    mesh = Mesh(1, init_distributed(settings.device, settings.timeout), settings.timeout)
    processes = mesh.control.gather(
        (socket.gethostname(), os.getppid(), os.getpid(), os.environ.get(ERROR_FILE))
    )
    try:
        with mesh.watchdog.reporting_errors():
            yield mesh
    except RankError as error:
        # A hung rank ignores torchrun's SIGTERM, and would keep the job alive for another half minute.
        for *launcher, pid, error_file in (processes[rank] for rank in error.silent):
            if launcher == list(processes[mesh.rank][:2]):
                leave_for_torchrun(error_file, str(error))  # or its report would end with "Signal 9"
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
        raise
    if mesh.world > 1:
        mesh.control.gather(None)
        dist.destroy_process_group()


def _choose_kernels(settings: Settings, device: torch.device) -> None:
    """On a GPU, fused attention's backward adds in any order, unless torch is strictly told otherwise."""
    if device.type == "cuda":
        wanted = (
            settings.exp_mode != "profiling" if settings.deterministic is None else settings.deterministic
        )
        if wanted:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # which older torches demand
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.use_deterministic_algorithms(wanted)


def run_all(runs: Sequence[Settings], mesh: Mesh, alternating: bool = False) -> None:
    mesh.control.agree({"the number of variants": len(runs), "--alternate": alternating})
    listings: Listings = {}
    if alternating:
        _choose_kernels(runs[0], mesh.device)
        alternate([Profiling(Run(settings, mesh, listings)) for settings in runs])
        return
    for settings in runs:
        _choose_kernels(settings, mesh.device)
        _EXPERIMENTS[settings.exp_mode](Run(settings, mesh, listings))()
        release_cache(mesh.device)


def launch(runs: Sequence[Settings], alternating: bool) -> None:
    checks = any(settings.exp_mode == "check" for settings in runs)
    with log_nccl() if checks else nullcontext(), ranks_started(runs[0]) as mesh:
        run_all(runs, mesh, alternating)
