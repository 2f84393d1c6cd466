"""How fast is each policy beside torch's own, at a size that fills the GPU, and does the host keep up?

Each contestant is a run of the profiling experiment, with the optimizer's step. The host's time is that of
the same step on a tiny model of the same depth, which launches the same kernels and gives the GPU no work.
"""

import tempfile
from pathlib import Path
from typing import Any

import torch

from revpipe.distributed.mesh import Mesh
from revpipe.experiments.launch import run_all
from revpipe.experiments.settings import Settings
from revpipe.files import read_json
from revpipe.gpu_check import models
from revpipe.gpu_check.cases import MEASURED, Result, Sizes
from revpipe.policies.registry import reverses

_DEPTH, _CONTEXT, _HEAD_WIDTH = 24, 1024, 64
_FILL = 0.7  # of the GPU's memory, when everything is stored
_STORED_BYTES = 40  # that a block keeps for each token and channel, under bf16 autocast
_STATE_BYTES = 16 * 12  # a block's weights, gradients and AdamW's moments, for each squared channel
_TINY = {"width": 32, "heads": 1, "context": 16, "microbatch_size": 1}


def _filling(memory: int) -> dict[str, int]:
    """Return the sizes at which a stored step fills the GPU, as it does the first of any pipeline's."""
    width = 1024 if memory > 30 * 2**30 else 512
    room = _FILL * memory - _STATE_BYTES * _DEPTH * width**2
    samples = max(int(room / (_STORED_BYTES * _DEPTH * _CONTEXT * width)), 1)
    heads = width // _HEAD_WIDTH
    return {"depth": _DEPTH, "width": width, "heads": heads, "context": _CONTEXT, "microbatch_size": samples}


def _profiled(mesh: Mesh, settings: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as own:
        out = mesh.gather(own)[0]
        run_all([Settings(**settings, out=out).resolved(mesh.world)], mesh)
        return mesh.gather(read_json(Path(out, "summary.json")))[0]


def timed(mesh: Mesh, sizes: Sizes, engine: str, policy: str) -> Result:
    memory = min(mesh.gather(torch.cuda.mem_get_info(mesh.device)[1]))
    shape = {**_TINY, "depth": mesh.world} if sizes.shrunk else _filling(memory)
    reversible = engine == "revpipe" and reverses(policy)
    settings = {
        **{"exp_mode": "profiling", "engine": engine, "activations": policy, "precision": "bf16"},
        **{"model": "revgpt-s" if reversible else "gpt-s", "tied": False, **shape},
        **{"num_microbatches": models.microbatches(mesh), "steps": 2 if sizes.shrunk else 5},
    }
    full = _profiled(mesh, {**settings, "measure": "memory,time"})
    figures: dict[str, Any] = {"sizes": settings}
    if full["status"] != "finished":
        return Result(MEASURED, full["status"], figures)
    tiny = _profiled(mesh, {**settings, **_TINY, "measure": "time"})
    totals = map(sum, zip(full["peak_activation_bytes"], full["state_bytes"], strict=True))
    figures |= {
        "seconds": full["seconds_per_step"],
        "host_seconds": tiny["seconds_per_step"],
        "peak_bytes": max(full["peak_activation_bytes"]),
        "total_bytes": max(totals),
        "memory_bytes": memory,
    }
    return Result(
        MEASURED, f"{figures['seconds']:.3g} s a step, {figures['peak_bytes'] / 2**30:.3g} GiB", figures
    )
