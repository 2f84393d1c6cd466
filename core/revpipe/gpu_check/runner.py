"""Runs the cases in other processes, so that one that crashes or hangs costs only itself.

Starting the ranks takes seconds, so they go through their cases in turn. After an error they are started
again for the rest, since CUDA and NCCL do not recover from one.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from itertools import takewhile
from pathlib import Path

from revpipe.files import read_json, write_json
from revpipe.gpu_check.cases import FAILED, NOT_RUN, Case, Result
from revpipe.measure.timing import usable_cores

_SHARE_OF_A_CASE = 1 / 6  # of the whole time
_LOG_LINES = 300  # enough for the stacks of all threads


def results(cases: Sequence[Case], shrunk: bool, seconds: float) -> Generator[Result, None, None]:
    """Yield each case's result as it comes. All have come within `seconds`."""
    deadline, patience, done = time.monotonic() + seconds, seconds * _SHARE_OF_A_CASE, 0
    while done < len(cases) and time.monotonic() < deadline:
        alike = list(takewhile(lambda case: case.ranks == cases[done].ranks, cases[done:]))  # noqa: B023
        with tempfile.TemporaryDirectory(prefix="gpu-check-") as name:
            folder = Path(name)
            write_json(folder / "cases.json", {"shrunk": shrunk, "cases": list(map(asdict, alike))})
            with _started(alike[0].ranks, folder) as processes:
                for number in range(len(alike)):
                    result = _awaited(folder, number, processes, patience, deadline)
                    done += 1
                    yield result
                    if result.detail:
                        break
    for _ in cases[done:]:
        yield Result(NOT_RUN, "the time was up")


@contextmanager
def _started(ranks: int, folder: Path) -> Iterator[list[subprocess.Popen[bytes]]]:
    """They get torchrun's variables, but not torchrun, which takes half a minute to end a hung rank."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {
        "OMP_NUM_THREADS": str(max(usable_cores() // ranks, 1)),
        "KINETO_LOG_LEVEL": "6",
        **os.environ,
        **{"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)},
        **{"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "HF_HUB_OFFLINE": "1"},
    }
    command = [sys.executable, "-u", "-m", "revpipe.gpu_check.rank", str(folder)]
    processes = []
    try:
        for rank in range(ranks):
            with (folder / f"rank-{rank}.log").open("wb") as log:
                variables = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                processes.append(subprocess.Popen(command, stdout=log, stderr=log, env=variables))
        yield processes
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.wait()


def _awaited(
    folder: Path, number: int, processes: list[subprocess.Popen[bytes]], patience: float, deadline: float
) -> Result:
    file, began = folder / f"{number}.json", time.monotonic()
    while True:
        ended = [rank for rank, process in enumerate(processes) if process.poll() is not None]
        if file.exists():
            result = Result(**read_json(file))
            if not result.detail:
                return result
            return replace(result, detail=f"{result.detail}\n{_logs(folder, range(len(processes)))}")
        if ended:
            finding = f"rank {ended[0]} ended with status {processes[ended[0]].returncode}"
            return Result(FAILED, finding, detail=_logs(folder, ended[:1]))
        if time.monotonic() > deadline:
            return Result(NOT_RUN, "the time was up")
        if time.monotonic() > began + patience:
            for process in processes:
                process.send_signal(signal.SIGUSR1)  # it prints where its threads are
            time.sleep(1)
            finding = f"no answer within {patience:.0f} s"
            return Result(FAILED, finding, detail=_logs(folder, range(len(processes))))
        time.sleep(0.05)


def _logs(folder: Path, ranks: Sequence[int]) -> str:
    lines = []
    for rank in ranks:
        own = (folder / f"rank-{rank}.log").read_text(errors="replace").splitlines()
        lines += [f"The output of rank {rank}:", *(own[-_LOG_LINES:] or ["(none)"])]
    return "\n".join(lines)
