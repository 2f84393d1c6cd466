"""One batch's way into and out of the pipeline: inputs, side inputs, the loss and its gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from revpipe import tree
from revpipe.errors import ConfigError
from revpipe.pipeline.batch import Batch
from revpipe.pipeline.flow import Backflow, Flow
from revpipe.pipeline.ops import Context
from revpipe.reversible.ledger import Account
from revpipe.reversible.replay import Autocast

LossFn = Callable[[Any, Any], Tensor]


@dataclass
class BatchEnds:
    batch: Batch
    device: torch.device
    key: tuple[int, ...]  # (seed, step, replica)
    autocast: Autocast
    training: bool
    loss_fn: LossFn | None  # None: collect the outputs
    shares: Sequence[float]  # each microbatch's part of the whole batch's loss
    gain: float = 1.0  # on all gradients: the loss scale, times the replicas that are later averaged
    verify: bool = False

    accounts: dict[str, Account] = field(default_factory=dict)
    tracked: set[int] = field(default_factory=set)
    outputs: dict[int, Any] = field(default_factory=dict)
    losses: dict[int, Tensor] = field(default_factory=dict)
    input_grads: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    side_leaves: dict[int, dict[str, Any]] = field(default_factory=dict)

    def _on_device(self, value: Any) -> Any:
        return tree.map_tensors(value, lambda tensor: tensor.to(self.device, non_blocking=True))

    def context(self, microbatch: int) -> Context:
        if microbatch not in self.side_leaves:
            # Leaves of our own catch the gradients, which reach the caller's tensors once, summed over ranks.
            side = {name: pieces[microbatch % len(pieces)] for name, pieces in self.batch.side.items()}
            self.side_leaves[microbatch] = tree.map_tensors(
                side, lambda t: t.detach().requires_grad_(t.requires_grad)
            )
        return Context(
            self.device,
            (*self.key, microbatch),
            self.autocast,
            self.side_leaves[microbatch],
            self.accounts,
            self.tracked,
            self.training,
            self.verify and microbatch == 0,
            partial(self._loss, microbatch) if self.loss_fn else None,
        )

    def _loss(self, microbatch: int, head: Callable[[Any], Any], value: Any) -> Tensor:
        assert self.loss_fn and self.batch.targets is not None
        if not self.shares[microbatch]:  # its mean would be 0/0, and so might its gradient
            head(value)
            return torch.zeros((), device=self.device)
        target = self._on_device(self.batch.targets[microbatch])
        with_head = getattr(self.loss_fn, "with_head", None)
        loss = with_head(head, value, target) if with_head else self.loss_fn(head(value), target)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            gave = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise ConfigError(f"loss_fn must return the microbatch's mean as one number, but gave {gave}")
        return loss.reshape(())

    def enter(self, microbatch: int) -> Flow:
        assert self.batch.inputs is not None
        flow = Flow.of(self.batch.inputs[microbatch])
        flow.tensors = self._on_device(flow.tensors)
        return flow

    def turn(self, microbatch: int, output: Flow) -> Backflow:
        if not self.loss_fn:
            self.outputs[microbatch] = output.value()
            return Backflow([])
        (loss,) = output.tensors
        self.losses[microbatch] = loss
        return Backflow([torch.full_like(loss, self.shares[microbatch] * self.gain)])

    def leave(self, microbatch: int, back: Backflow) -> None:
        assert self.batch.inputs is not None
        for tensor, grad in zip(tree.flatten(self.batch.inputs[microbatch])[0], back.grads, strict=True):
            if tensor.requires_grad and grad is not None:
                self.input_grads.append((tensor, grad.to(tensor.device) / self.gain))

    def loss(self) -> Tensor | None:
        """This replica's part of the loss, summed in the order of the microbatches."""
        if not self.losses:
            return None
        return sum(self.losses[m].double() * self.shares[m] for m in sorted(self.losses))  # type: ignore[return-value]

    def predictions(self, as_list: bool) -> Any:
        """The microbatches' outputs, listed or joined again."""
        outputs = [self.outputs[m] for m in sorted(self.outputs)]
        if not outputs or as_list:
            return outputs or None
        columns = zip(*(tree.flatten(output)[0] for output in outputs), strict=True)
        joined = [torch.cat(parts) if parts[0].dim() else torch.stack(parts) for parts in columns]
        return tree.unflatten(joined, tree.flatten(outputs[0])[1])
