"""The entry point: picks the command, and turns failures into one line and an exit status."""

import os
import signal
import sys
import time
import traceback
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from revpipe.errors import ConfigError, RevpipeError, Stopped, is_out_of_memory
from revpipe.files import ERROR_FILE, leave_for_torchrun

COMMANDS = {
    "fork": "make a run on several ranks of this machine's CPUs; they start sooner than under torchrun",
    "simulate": "predict a schedule's step time, idle share and memory",
    "plan": "measure a model and choose schedule, cut and modes for a memory budget",
    "export": "write a checkpoint's weights as safetensors, or as a Hugging Face model's folder",
    "bench": "compare revpipe with its peers on this machine",
    "gpu-check": "try revpipe's bits, memory and speed on this machine's GPUs, and write a report",
    "data": "write Fashion-MNIST, a built-in text, stand-in images, or the subword tokens of your texts",
}
_SMALLER = "use a smaller model or microbatch, or more ranks"
_STOPPED = 75  # EX_TEMPFAIL: try again


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    command = arguments[0] if arguments and arguments[0] in COMMANDS else "run"
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler announces each start and stop
    try:
        import_module(f"revpipe.cli.{command.replace('-', '_')}").main(arguments[command != "run" :])
    except BrokenPipeError:
        os._exit(1)
    except (RevpipeError, OSError) as error:
        _fail(error, 2 if isinstance(error, ConfigError) else _STOPPED if isinstance(error, Stopped) else 1)
    except KeyboardInterrupt:
        _fail(Stopped("interrupted"), 130)
    except Exception as error:
        if is_out_of_memory(error):
            cause = str(error).rpartition("Allocator: ")[2].partition(". Error code")[0].partition(" GPU ")[0]
            what = f"out of memory ({cause})" if cause else "out of memory"
            _fail(RevpipeError(f"{what}; {_SMALLER}"), 1)
        if "does not have a deterministic implementation" in str(error):
            operator = str(error).partition(" does not")[0]
            _fail(RevpipeError(f"{operator} has no deterministic kernel; pass --deterministic=false"), 1)
        traceback.print_exc()
        _fail(error, 1)


def _fail(error: Exception, status: int) -> NoReturn:
    rank, ranks = os.environ.get("RANK", "0"), int(os.environ.get("WORLD_SIZE", "1"))
    message = " ".join(str(error).split())
    if not isinstance(error, RevpipeError):
        message = f"{type(error).__name__}: {message}"
        if ranks > 1:
            message = f"rank {rank} failed: {message}"
    leave_for_torchrun(os.environ.get(ERROR_FILE), message)
    first_is_silent = int(rank) - int(os.environ.get("LOCAL_RANK", "0")) in getattr(error, "silent", ())
    if os.environ.get("LOCAL_RANK", "0") != "0" and isinstance(error, RevpipeError) and not first_is_silent:
        # The node's first rank is about to say the same, and then torchrun ends this one.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(2)
    with suppress(OSError):
        print(
            f"revpipe: {'' if isinstance(error, Stopped) else 'error: '}{message}",
            file=sys.stderr,
            flush=True,
        )
        sys.stdout.flush()
    if ranks > 1:
        os._exit(status)  # tearing down process groups could wait for a rank that is gone
    sys.exit(status)
