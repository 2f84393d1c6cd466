"""The user's loss, and each microbatch's weight in it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from revpipe import tree
from revpipe.errors import ConfigError
from revpipe.layers.context import Criterion
from revpipe.runtime.batch import Batch

LossFn = Callable[[Any, Any], Tensor]


@dataclass(frozen=True)
class Objective:
    loss_fn: LossFn
    loss_weight: Callable[[Any], Any] | None = None

    def weights(self, batch: Batch) -> list[float]:
        assert batch.targets is not None and batch.sizes is not None
        weights = list(map(float, map(self.loss_weight, batch.targets) if self.loss_weight else batch.sizes))
        if not all(0 <= weight < math.inf for weight in weights):
            raise ConfigError(f"loss_weight must be finite and not negative, but gave {weights}")
        return weights

    def criterion(self, target: Any, weight: float, device: torch.device) -> Criterion:
        """For one microbatch. It gets the last layer to call, so that a loss can run that in chunks."""

        def loss_of(head: Callable[[Any], Any], value: Any) -> Tensor:
            if not weight:  # its mean would be 0/0, and so might its gradient
                head(value)
                return torch.zeros((), device=device)
            moved, with_head = tree.to_device(target, device), getattr(self.loss_fn, "with_head", None)
            loss = with_head(head, value, moved) if with_head else self.loss_fn(head(value), moved)
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                gave = (
                    f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
                )
                raise ConfigError(f"loss_fn must return the microbatch's mean as one number, but gave {gave}")
            return loss.reshape(())

        return loss_of
