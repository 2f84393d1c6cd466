"""Is the peak of activation memory flat in depth, and is it what the planner predicts?"""

from typing import Any

import torch

from revpipe.distributed.mesh import Mesh
from revpipe.gpu_check import models
from revpipe.gpu_check.cases import FAILED, PASSED, Result, Sizes
from revpipe.measure.memory import peak_bytes
from revpipe.pipeline import Pipeline

_FLAT = 1.1
_NO_LIMIT = 2**50


def _pipeline(mesh: Mesh, sizes: Sizes, blocks: int, policy: str, **options: Any) -> Pipeline:
    with torch.device("meta"):
        model = models.transformer(sizes, blocks * mesh.world, dropout=True)
    with models.autocast("bf16"):
        return models.pipeline(mesh, model, policy, **options)


def _peaks(mesh: Mesh, sizes: Sizes, pipe: Pipeline) -> list[int]:
    """Return each rank's peak in a step that finds the gradients already there."""
    batch = models.batch(mesh, sizes)
    with models.autocast("bf16"):
        pipe.step(*batch)
        return mesh.gather(peak_bytes(mesh.device, lambda: pipe.step(*batch)))


def _mib(size: float) -> str:
    return f"{size / 2**20:.4g} MiB"


def flat_in_depth(mesh: Mesh, sizes: Sizes) -> Result:
    depths, found = (2 * sizes.blocks, 6 * sizes.blocks), {}
    for policy in ("reverse", "checkpoint"):
        found[policy] = [max(_peaks(mesh, sizes, _pipeline(mesh, sizes, n, policy))) for n in depths]
    (shallow, deep), rival = found["reverse"], found["checkpoint"]
    return Result(
        PASSED if deep <= _FLAT * shallow else FAILED,
        f"from {depths[0]} to {depths[1]} blocks a rank, reverse goes from {_mib(shallow)} to {_mib(deep)}, "
        f"and checkpoint from {_mib(rival[0])} to {_mib(rival[1])}",
    )


def offloaded(mesh: Mesh, sizes: Sizes) -> Result:
    depths = (2 * sizes.blocks, 6 * sizes.blocks)
    shallow, deep = (max(_peaks(mesh, sizes, _pipeline(mesh, sizes, n, "offload"))) for n in depths)
    finding = f"from {depths[0]} to {depths[1]} blocks a rank, it goes from {_mib(shallow)} to {_mib(deep)}"
    return Result(PASSED if deep <= _FLAT * shallow else FAILED, finding)


def _planned(mesh: Mesh, sizes: Sizes, policy: str, budget: int) -> Pipeline:
    sample = models.batch(mesh, sizes)
    return _pipeline(mesh, sizes, 2 * sizes.blocks, policy, memory_budget=budget, sample=sample)


def as_predicted(mesh: Mesh, sizes: Sizes, policy: str) -> Result:
    pipe = _planned(mesh, sizes, policy, _NO_LIMIT)
    assert pipe.plan.predicted_bytes
    pairs = zip(_peaks(mesh, sizes, pipe), pipe.plan.predicted_bytes, strict=True)
    peak, predicted = max(pairs, key=lambda pair: pair[0] / pair[1])
    finding = f"{_mib(peak)} is {peak / predicted:.0%} of the predicted {_mib(predicted)}"
    where = ", on the rank where that share is highest" if mesh.world > 1 else ""
    return Result(PASSED if peak <= predicted else FAILED, finding + where)


def within_budget(mesh: Mesh, sizes: Sizes) -> Result:
    """The budget lies midway between the peaks of reversal and of storing, so the planner has a choice."""
    ends = (_pipeline(mesh, sizes, 2 * sizes.blocks, policy) for policy in ("reverse", "store"))
    budget = sum(max(_peaks(mesh, sizes, pipe)) for pipe in ends) // 2
    pipe = _planned(mesh, sizes, "auto", budget)
    peak, chosen = max(_peaks(mesh, sizes, pipe)), ", ".join(dict.fromkeys(pipe.plan.activations))
    return Result(PASSED if peak <= budget else FAILED, f"{_mib(peak)} of {_mib(budget)}, with {chosen}")
