"""torch's own ways to save activation memory, around each block of an ordinary model."""

from contextlib import nullcontext
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from revpipe.models.blocks import ResidualBlock

POLICIES = ("store", "selective", "checkpoint", "offloaded")


def _selective_contexts() -> Any:
    """They keep attention and every second matrix product, as torchtitan's do."""
    products = {False: count(), True: count()}  # of the first run and of the rerun

    def decide(ctx: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        is_product = operator in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        kept = next(products[ctx.is_recompute]) % 2 == 0 if is_product else "_attention" in str(operator)
        return CheckpointPolicy.MUST_SAVE if kept else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(decide)


class _Checkpointed(nn.Module):
    def __init__(self, block: nn.Module, policy: str) -> None:
        super().__init__()
        self.block, self._offloads = block, policy == "offloaded"
        self._options: dict[str, Any] = {"context_fn": _selective_contexts} if policy == "selective" else {}

    def forward(self, x: Tensor) -> Tensor:
        # All that a checkpoint saves is the block's input, so that is all that goes to the host.
        with save_on_cpu(pin_memory=x.is_cuda) if self._offloads else nullcontext():
            return checkpoint(self.block, x, use_reentrant=False, **self._options)


def under_policy(module: nn.Module, policy: str) -> nn.Module:
    return (
        _Checkpointed(module, policy) if policy != "store" and isinstance(module, ResidualBlock) else module
    )
