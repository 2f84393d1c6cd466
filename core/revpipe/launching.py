"""Runs a function on local ranks, from a script or a notebook.

Each rank is a new Python, since a forked one can use neither CUDA nor torch's threads. It gets the function
by value, so the caller's script is not run again, and a notebook's cells need not be importable. The ranks
meet in a file that only this user can read.
"""

import io
import linecache
import marshal
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar, cast

import cloudpickle

from revpipe.choices import count
from revpipe.errors import ConfigError, RankError
from revpipe.files import write_atomically

T = TypeVar("T")
_MOST_RANKS = 256
_CALL, _RESULT = "call", "result"


class _Failure(NamedTuple):
    is_echo: bool  # of another rank's failure
    time: float
    rank: int
    traceback: str
    pickled: bytes  # the error, if it can be pickled


class _Copier(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.callers_own: dict[str, Any] = {}  # the classes and functions of its script or notebook

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, CodeType):  # cloudpickle would drop its file's name, and with that its source
            return marshal.loads, (marshal.dumps(item),)
        pipeline = sys.modules.get("revpipe.pipeline")
        if pipeline and isinstance(item, pipeline.Pipeline):
            raise TypeError("a Pipeline or a pipelined Trainer belongs to the process that built it")
        if isinstance(item, type | FunctionType) and item.__module__ == "__main__":
            self.callers_own[item.__qualname__] = item
        return super().reducer_override(item)


def _copied(item: Any, what: str, remedy: str) -> bytes:
    """Return two pickles: of the item, and of the caller's own classes and functions in it."""
    copier = _Copier(pickled := io.BytesIO())
    try:
        copier.dump(item)
        copier.dump(dict(copier.callers_own))
    except Exception as error:
        raise ConfigError(f"{what} cannot be copied to another process ({error}); {remedy}") from error
    return pickled.getvalue()


def launch(function: Callable[[], T], ranks: int) -> T:
    """Call `function()` on that many ranks of this machine, and return what it returns on rank 0.

    It takes the place of torchrun and `init_distributed` in a plain script or a notebook. Each rank gets
    copies of the variables that the function uses, so the caller's own model is not trained. Build the
    Pipeline or the trainer within the function, and a large model too. Return plain data or tensors, such as
    `pipe.full_state_dict()`, and not those objects. What the ranks print is shown.

    Example:
        >>> launch(lambda: torch.distributed.get_world_size(), ranks=2)
        2

    Args:
        function: It takes no arguments. Bind any with `functools.partial`.
        ranks: The number of processes. With that many GPUs, each has its own.

    Raises:
        ConfigError: If the function cannot be copied, or this process is a rank already.
        RankError: If a rank ends without an answer. If a rank raises an error, the others are ended, and
            that error is raised here as it is.
    """
    ranks = count("ranks", ranks, _MOST_RANKS)
    if not callable(function):
        raise ConfigError(f"launch takes the function itself, not a {type(function).__name__}; leave out ()")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ConfigError("this process is one of several ranks already; call the function, not launch")
    pickled = _copied(function, "something that the function uses", "make that within the function")
    # A model's forward is cut by its source, which a notebook has only in memory.
    cells = {name: entry for name, entry in linecache.cache.items() if entry[1:2] == (None,)}
    with tempfile.TemporaryDirectory(prefix="revpipe-") as name, ExitStack() as running:
        folder, processes = Path(name), []
        (folder / _CALL).write_bytes(pickle.dumps((sys.argv, cells, pickled)))
        for rank in range(ranks):
            command = [sys.executable, "-P", "-m", __name__, name]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, env=_environment(rank, ranks))
            processes.append(running.enter_context(process))
            running.callback(process.kill)
        _wait_for(processes, folder)
        return pickle.loads((folder / _RESULT).read_bytes())  # type: ignore[no-any-return]


def _environment(rank: int, ranks: int) -> dict[str, str]:
    """Return torchrun's variables, which other libraries read too."""
    from revpipe.measure.timing import usable_cores

    defaults = {"OMP_NUM_THREADS": str(max(usable_cores() // ranks, 1))}
    if "lo" in dict(socket.if_nameindex()).values():  # so that no other machine can reach the ranks
        defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    own = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    return defaults | dict(os.environ) | {name: str(n) for name, n in own.items()} | {"PYTHONPATH": path}


def _wait_for(processes: list[subprocess.Popen[bytes]], folder: Path) -> None:
    """Return when all have succeeded, or raise the error that came first."""
    while not any(statuses := [process.poll() for process in processes]) and None in statuses:
        time.sleep(0.05)
    failures: list[_Failure] = [
        _Failure(*pickle.loads(file.read_bytes())) for file in folder.glob("*.failed")
    ]
    for rank, status in enumerate(statuses):
        if status and rank not in {failure.rank for failure in failures}:
            hint = "; the system may have run out of memory" if status == -9 else ""
            raise RankError(f"rank {rank} ended with status {status}{hint}")
    if not failures:
        return
    first = min(failures)
    error: BaseException = RankError(f"rank {first.rank} failed: {first.traceback.splitlines()[-1]}")
    with suppress(Exception):  # some errors cannot be built again from their pickle
        error = pickle.loads(first.pickled)
    raise error from RankError(f"on rank {first.rank}:\n{first.traceback}")


def _end_with_the_caller() -> None:
    os.read(0, 1)  # it returns when the caller's end of the pipe closes
    os._exit(1)


def _serve(folder: Path) -> None:
    """Be one rank."""
    threading.Thread(target=_end_with_the_caller, daemon=True).start()
    rank, output = int(os.environ["RANK"]), cast(io.TextIOWrapper, sys.stdout)
    output.reconfigure(line_buffering=True, write_through=False)  # so that the ranks' lines stay whole
    try:
        import torch.distributed as dist

        from revpipe.distributed.launch import join_ranks

        if join_ranks("auto", rendezvous=(folder / "store").as_uri()).type == "cpu":
            os.environ.setdefault("ACCELERATE_USE_CPU", "true")  # or accelerate would not see the ranks
        sys.argv, cells, pickled = pickle.loads((folder / _CALL).read_bytes())
        linecache.cache.update(cells)
        result = _called(pickled)
        if rank == 0:
            (folder / _RESULT).write_bytes(
                _copied(result, "the function's result", "return plain data or tensors")
            )
        if dist.is_initialized():
            dist.destroy_process_group()
    except BaseException as error:
        pickled = b""
        with suppress(Exception):
            pickled = cloudpickle.dumps(error)
        failure = isinstance(error, RankError), time.time(), rank, traceback.format_exc(), pickled
        write_atomically(folder / f"{rank}.failed", pickle.dumps(failure))
        os._exit(1)  # tearing down process groups could wait for a rank that is gone


def _called(pickled: bytes) -> Any:
    """Call the function, with the caller's classes where pickle looks for them when it saves an object."""
    reader, sys.modules["__main__"] = pickle.Unpickler(io.BytesIO(pickled)), ModuleType("__main__")
    function = reader.load()
    vars(sys.modules["__main__"]).update(reader.load())
    try:
        return function()
    except SystemExit as end:
        if end.code:
            raise
        return None


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
