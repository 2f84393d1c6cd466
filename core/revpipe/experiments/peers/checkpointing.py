"""What a careful user of torch does to save activation memory: checkpoints, and a loss in chunks."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import count, groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from revpipe.experiments.run import Run
from revpipe.loss import ChunkedCrossEntropy
from revpipe.models.blocks import ResidualBlock

POLICIES = ("store", "selective", "checkpoint", "nested", "offloaded")
_WIDEST = 4  # a block's widest activation, in hidden states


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


def checkpointed(blocks: Sequence[nn.Module], policy: str, in_flight: int) -> list[nn.Module]:
    """Wrap consecutive blocks. `nested` puts a second checkpoint around groups of the best size."""
    wrapped: list[nn.Module] = [
        block if policy == "store" else _Checkpointed(block, policy) for block in blocks
    ]
    if policy != "nested":
        return wrapped
    size = math.ceil(math.sqrt(in_flight * len(blocks)))
    return [
        _Checkpointed(nn.Sequential(*wrapped[at : at + size]), policy) for at in range(0, len(blocks), size)
    ]


def under_policy(modules: Sequence[nn.Module], policy: str, in_flight: int = 1) -> list[nn.Module]:
    """Return a stage's modules with the blocks among them wrapped."""
    runs = groupby(modules, lambda module: isinstance(module, ResidualBlock))
    return [
        own
        for are_blocks, run in runs
        for own in (checkpointed([*run], policy, in_flight) if are_blocks else run)
    ]


class HeadInLoss(nn.Module):
    """It holds the head for a loss that runs it in chunks, and itself hands the hidden state on."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden


def with_loss(run: Run, modules: Sequence[nn.Module]) -> tuple[list[nn.Module], Callable[..., Tensor]]:
    """Return a model's modules and its loss, which runs in chunks if the logits are wider than a block."""
    (*body, head), loss = modules, run.task.spec.loss_fn
    if not isinstance(loss, ChunkedCrossEntropy):
        return [*body, head], loss
    assert run.task.data.classes
    if run.task.data.classes <= _WIDEST * run.settings.architecture.width:
        return [*body, head], loss
    return [*body, HeadInLoss(head)], partial(loss.with_head, head)
