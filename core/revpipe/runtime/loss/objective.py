"""The user's loss, and the weighting of microbatches that it declares."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from revpipe.choices import choose
from revpipe.errors import ConfigError
from revpipe.loss import ChunkedCrossEntropy
from revpipe.runtime.loss.torch_losses import TorchLoss
from revpipe.streams.checks import to_floats

LossFn = Callable[[Any, Any], Tensor]


@dataclass(frozen=True)
class Objective:
    loss_fn: LossFn
    loss_weight: Callable[[Any], Any] | None = None
    over_batch: bool = False  # the user has asked for one call on all outputs

    @staticmethod
    def checked(loss_fn: LossFn, loss_weight: Callable[[Any], Any] | None, loss_over: str) -> "Objective":
        if isinstance(loss_fn, type):
            raise ConfigError(f"loss_fn is a class; pass {loss_fn.__name__}()")
        if not callable(loss_fn):
            raise ConfigError(f"loss_fn must be callable, not a {type(loss_fn).__name__}")
        if isinstance(loss_fn, nn.Module) and any(p.requires_grad for p in loss_fn.parameters()):
            raise ConfigError(
                "loss_fn has parameters, which no rank would train; move them into the last layer"
            )
        objective = Objective(
            loss_fn, loss_weight, choose("loss_over", loss_over, ("auto", "batch")) == "batch"
        )
        if objective.over_batch and loss_weight:
            raise ConfigError("loss_over='batch' weighs no microbatches, so leave out loss_weight")
        if objective.over_batch and objective.runs_head:
            raise ConfigError(
                "loss_over='batch' keeps all logits, which ChunkedCrossEntropy is there to avoid; it gives "
                "the whole batch's loss without that"
            )
        if loss_weight and (own := TorchLoss.of(loss_fn)) and own.is_sum:
            raise ConfigError(
                "loss_weight makes a weighted mean of means, but loss_fn is a sum; leave out loss_weight"
            )
        return objective

    @property
    def runs_head(self) -> bool:
        """It is true if the loss runs the model's last layer itself."""
        return isinstance(self.loss_fn, ChunkedCrossEntropy)

    @property
    def repeatable(self) -> bool:
        """It is true if the loss is known to have no side effects."""
        return type(self.loss_fn) is ChunkedCrossEntropy or TorchLoss.of(self.loss_fn) is not None

    @property
    def is_declared(self) -> bool:
        """It is true if it says how its microbatches add up."""
        return not self.over_batch and bool(self.loss_weight or self.runs_head or TorchLoss.of(self.loss_fn))

    def declared_weights(self, targets: Sequence[Any]) -> list[float]:
        """Return each microbatch's weight in the mean."""
        own = TorchLoss.of(self.loss_fn)
        weigh = self.loss_weight or (own.divisor if own else self.loss_fn.weight)  # type: ignore[attr-defined]
        try:
            weights = to_floats(list(map(weigh, targets)))
        except (AttributeError, TypeError) as error:
            if targets[0] is not None:
                raise
            raise ConfigError(
                "loss_weight weighs the targets, so pass the labels in place of None"
            ) from error
        if not all(0 <= weight < math.inf for weight in weights):
            raise ConfigError(f"loss_weight must be finite and not negative, but gave {weights}")
        return weights


def one_number(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        gave = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise ConfigError(f"loss_fn must return the loss as one number, but gave {gave}")
    return loss.reshape(())
