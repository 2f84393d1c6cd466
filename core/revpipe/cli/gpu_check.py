"""`revpipe gpu-check`: bits, memory and speed on this machine's GPUs."""

import signal
import sys
import time
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from revpipe.choices import choose
from revpipe.cli.main import COMMANDS
from revpipe.cli.parser import Parser
from revpipe.errors import ConfigError
from revpipe.files import check_writable, write_atomically
from revpipe.gpu_check.cases import FAILED, NOT_RUN, PARTS, cases

_SKIPPED = 77  # the exit status by which a test says so
_SECONDS_TO_END = 15  # for stopping the ranks


def main(arguments: list[str]) -> None:
    began = time.monotonic()
    parser = Parser(
        "revpipe gpu-check",
        f"{COMMANDS['gpu-check']}. Nothing else should use them meanwhile.",
        epilog="A case fails if it crashes or takes more than a sixth of the time limit, and the rest go on. "
        f"The exit status is 1 if a case failed or was not run, and {_SKIPPED} if there is no GPU.",
    )
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"), help="default: gpu-check.md")
    parser.add_argument(
        "--minutes", type=float, default=8, metavar="X", help="the limit of the whole check (default: 8)"
    )
    parser.add_argument("--shrunk", action="store_true", help="use tiny models, to try the check itself")
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="X",
        help=f"run one part: {', '.join(PARTS)}. Give it twice for, say, the speeds over NCCL",
    )
    given = parser.parse(arguments)
    only = [choose("only", part, PARTS) for part in given.only]
    if not 1 <= given.minutes < float("inf"):
        raise ConfigError(f"minutes must be at least 1, not {given.minutes:g}")
    seconds = 60 * given.minutes
    check_writable(given.out)
    if not find_spec("torch"):
        _skip(f"{sys.executable} has no torch")

    import torch

    if not (gpus := torch.cuda.device_count() if torch.cuda.is_available() else 0):
        _skip(f"torch {torch.__version__} finds no GPU")
    if missing := [name for name in ("numpy", "safetensors", "tqdm") if not find_spec(name)]:
        raise ConfigError(f"the check needs these packages beside torch: {', '.join(missing)}")

    if len(asked := cases(gpus, only)) == 1:
        raise ConfigError(f"on {gpus} GPU(s), no case is of {' and of '.join(only)}")

    from revpipe.gpu_check import report, runner

    devices = f"{gpus} × {torch.cuda.get_device_name(0)}"
    print(f"Checking {devices}, for at most {seconds / 60:g} minutes.", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the ranks are ended too
    answers = []
    results = runner.results(asked, given.shrunk, seconds - _SECONDS_TO_END - (time.monotonic() - began))
    with closing(results):
        for case, result in zip(asked, results, strict=True):
            answers.append((case, result))
            elapsed, what = time.monotonic() - began, f"{case.question} on {report.place(case)}, {case.title}"
            print(f"{elapsed:4.0f} s  {result.verdict:9}{what}: {result.finding}", flush=True)
            write_atomically(given.out, report.page(devices, given.shrunk, answers, elapsed))
    print(f"{report.tally([result for _, result in answers])}. The report is {given.out}.")
    sys.exit(any(result.verdict in (FAILED, NOT_RUN) for _, result in answers))


def _skip(reason: str) -> NoReturn:
    print(f"revpipe gpu-check: {reason}, so nothing was checked")
    sys.exit(_SKIPPED)
