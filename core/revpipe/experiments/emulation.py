"""Layers that wait in place of computing, as a host does beside a GPU.

Many ranks can then share a few cores, and run the real executor and real transfers at a GPU's pace.
"""

import time
from dataclasses import dataclass
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from revpipe.models.blocks import stack
from revpipe.models.catalog import Architecture
from revpipe.plan.plan import Plan
from revpipe.policies.estimates import forward_runs


@dataclass
class Wait:
    """The seconds of a branch's forward pass, and of each half of its backward pass."""

    seconds: float

    def __call__(self, *_: object) -> None:
        time.sleep(self.seconds)


class WaitingBranch(nn.Linear):
    def __init__(self, width: int, wait: Wait) -> None:
        super().__init__(width, width, bias=False)
        self._wait = wait.__call__

    def forward(self, x: Tensor) -> Tensor:
        self._wait()
        # Each copy has a node of its own, so a split backward pass waits once in each half.
        x, weight = x.clone(), self.weight / 8
        for own in (x, weight):
            if own.requires_grad:
                own.register_hook(self._wait)
        return F.linear(x, weight)


def waiting_blocks(arch: Architecture, wait: Wait) -> nn.Module:
    return stack(
        arch, [(WaitingBranch(arch.width, wait), WaitingBranch(arch.width, wait)) for _ in range(arch.depth)]
    )


def stage_seconds(plan: Plan, wait: float, reversible: bool) -> list[dict[str, float]]:
    """Return how long each stage waits in each kind of pass. The model's two ends do not wait."""
    branches = 1 if reversible else 2  # in a layer
    found = []
    for start, end in pairwise(plan.bounds):
        policies = plan.activations[max(start, 1) : min(end, plan.bounds[-1] - 1)]
        once = wait * branches * len(policies)
        rerun = wait * branches * sum(forward_runs(policy) - 1 for policy in policies)
        found.append({"F": once, "B": rerun + 2 * once, "I": rerun + once, "W": once})
    return found
