"""What the machine is, and whether the fused kernels and NCCL work on it."""

import platform
from contextlib import suppress
from importlib import metadata

import torch

import revpipe
from revpipe.distributed.mesh import Mesh
from revpipe.experiments.provenance import revision
from revpipe.gpu_check.cases import FAILED, MEASURED, PASSED, Result, Sizes
from revpipe.plan.links import measure_links
from revpipe.streams import kernels


def describe(mesh: Mesh, sizes: Sizes) -> Result:
    free, total = torch.cuda.mem_get_info(mesh.device)
    found = {
        "Memory of the first GPU": f"{total / 2**30:.1f} GiB, of which {free / 2**30:.1f} were free",
        "revpipe": f"{revpipe.__version__}, revision {revision() or 'unknown'}",
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "torch": f"{torch.__version__}, for CUDA {torch.version.cuda} and ROCm {torch.version.hip}",
    }
    for package in ("triton", "transformers", "numpy"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    if cause := kernels.fault("cuda"):
        return Result(FAILED, f"{cause}; all that follows ran on the eager ones", found)
    return Result(PASSED, "they are Triton's, and give torch's bits", found)


def links(mesh: Mesh, sizes: Sizes) -> Result:
    if not mesh.nccl:
        return Result(FAILED, "the ranks do not use NCCL")
    speeds = [link.bandwidth / 1e9 for link in measure_links(mesh, 2**16 if sizes.shrunk else 2**24).ring]
    return Result(MEASURED, f"{min(speeds):.1f} to {max(speeds):.1f} GB/s between neighbours")
