"""What a run records about the code and the machine that made it."""

import os
import platform
import re
import socket
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import revpipe
from revpipe.files import source_digest
from revpipe.measure.timing import usable_cores

_PACKAGE = Path(revpipe.__file__).parent


def revision() -> str | None:
    """Return the checkout's commit.

    An image or a wheel has no checkout, so whoever starts the run may pass it.
    """
    if _PACKAGE.parent.name == "core":
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.check_output(
                command, cwd=_PACKAGE, stderr=subprocess.PIPE, text=True, timeout=10
            ).strip()
    return os.environ.get("REVPIPE_REVISION") or None


def software() -> dict[str, Any]:
    versions = {
        "python": platform.python_version(),
        "revpipe": revpipe.__version__,
        "torch": str(torch.__version__),
    }
    for name in ("numpy", "pillow", "scikit-learn", "deepspeed", "revlib"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return {
        "source": {"revision": revision(), "sha256": source_digest(_PACKAGE), "path": str(_PACKAGE)},
        "packages": versions,
        "image_digest": os.environ.get("REVPIPE_IMAGE_DIGEST") or None,
    }


def hardware(device: torch.device) -> dict[str, Any]:
    """Describe this rank's host and device."""
    processor = platform.processor() or platform.machine()
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            processor = found[1]
    return {
        "host": socket.gethostname(),
        "slurm_node": os.environ.get("SLURMD_NODENAME"),
        "device": str(device),
        "device_name": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
        "gpu": str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None,
        "cores": usable_cores(),
        "threads": torch.get_num_threads(),
    }


def oversubscribed(ranks: list[dict[str, Any]]) -> bool:
    """Say whether ranks share a core or a GPU, so that their timings are not throughput."""
    if gpus := [rank["gpu"] for rank in ranks if rank["gpu"]]:
        return len(set(gpus)) < len(gpus)
    return any(
        sum(r["threads"] for r in ranks if r["host"] == rank["host"]) > rank["cores"] for rank in ranks
    )
