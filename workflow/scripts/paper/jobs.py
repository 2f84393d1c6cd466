"""Sees to it that Snakemake's own commands reach a job intact. It passes them through a shell."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

from revpipe.errors import ConfigError

_SRUN_FOLDER = Path(__file__).parents[1] / "slurm_conf"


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


def remember_slurm_conf() -> None:
    """The executor plugin strips SLURM_CONF from a job. Its srun and ours need it at sites that set it."""
    conf, srun = os.environ.get("SLURM_CONF"), shutil.which("srun")
    if conf and srun and "REVPIPE_SRUN" not in os.environ:
        os.environ["PATH"] = f"{_SRUN_FOLDER}{os.pathsep}{os.environ['PATH']}"
        os.environ |= {"REVPIPE_SLURM_CONF": conf, "REVPIPE_SRUN": srun}
