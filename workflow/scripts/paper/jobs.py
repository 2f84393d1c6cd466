"""Sees to it that Snakemake's own commands reach a job intact. It passes them through a shell."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

from revpipe.errors import ConfigError

_SHIMS = Path(__file__).parents[1] / "shims"


def check_folder() -> None:
    folder = os.getcwd()
    if re.search(r"[$`\\]", folder) or ("'" in folder and '"' in folder):
        raise ConfigError(
            f"Snakemake would read this folder's path as shell code: {folder}; "
            "move the project to a path without $, `, \\ or both kinds of quote"
        )


def shorten_interpreter() -> None:
    """Snakemake leaves the interpreter's path unquoted. From the project's folder, .venv needs no quotes."""
    if shlex.quote(sys.executable) != sys.executable and Path(sys.executable).is_relative_to(Path.cwd()):
        sys.executable = os.path.relpath(sys.executable)


def shim_slurm() -> None:
    """Put our srun and squeue before Slurm's, here and in jobs. Each says what it mends."""
    srun, squeue = shutil.which("srun"), shutil.which("squeue")
    if srun and squeue and "REVPIPE_SRUN" not in os.environ:
        os.environ["PATH"] = f"{_SHIMS}{os.pathsep}{os.environ['PATH']}"
        os.environ |= {"REVPIPE_SRUN": srun, "REVPIPE_SQUEUE": squeue}
        os.environ["REVPIPE_SLURM_CONF"] = os.environ.get("SLURM_CONF", "")
