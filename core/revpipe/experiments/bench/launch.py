"""How a benchmark starts its ranks."""

import os
import subprocess
import sys
from pathlib import Path

from revpipe.errors import RevpipeError


def torchrun(ranks: int, module: str, *arguments: str) -> list[str]:
    """The command that runs `module` on that many ranks of this machine."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return [*launcher, f"--nproc_per_node={ranks}", "-m", module, *arguments]


def run_logged(command: list[str], folder: Path, threads: int | None, **variables: str) -> None:
    """Its output goes to the file `log` in that folder."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"  # DeepSpeed's ninja
    environment = {"KINETO_LOG_LEVEL": "6", **os.environ, "OMP_NUM_THREADS": str(threads), "PATH": path}
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "log").open("a") as log:
        if subprocess.call(command, stdout=log, stderr=log, env=environment | variables):
            raise RevpipeError(f"a launch failed; see {folder / 'log'}")
