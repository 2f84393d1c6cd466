"""Loss scaling for fp16, with one scale and one verdict for all ranks."""

import math
from typing import Any

import torch

from revpipe.distributed.norm import divide_gradients
from revpipe.errors import ConfigError, StreamError
from revpipe.pipeline import Pipeline

_SMALLEST_SCALE = 2.0**-14


class LossScaler:
    """Scales the pipeline's loss from now on. Training in fp16 needs this.

    `scaler.step(optimizer, max_norm)` takes the place of clipping and `optimizer.step()`.

    Example:
        >>> pipe = Pipeline(nn.Sequential(nn.Linear(3, 2)), loss_fn=nn.CrossEntropyLoss(), num_microbatches=2)
        >>> optimizer, scaler = torch.optim.AdamW(pipe.parameters()), LossScaler(pipe, scale=256.0)
        >>> with torch.autocast(pipe.device.type, torch.float16):
        ...     loss = pipe.step(torch.randn(4, 3), torch.randint(2, (4,)))
        >>> scaler.step(optimizer, max_norm=1.0)
        True

    Args:
        pipe: The Pipeline.
        scale: The first scale. It is halved after each step that is not finite.
        growth_interval: After this many finite steps in a row, the scale is doubled.

    Raises:
        ConfigError: If `scale` is not positive and finite.
        StreamError: From `step`, if no scale gives a finite step.
    """

    def __init__(self, pipe: Pipeline, scale: float = 2.0**16, growth_interval: int = 2000) -> None:
        if not 0 < scale < math.inf:
            raise ConfigError(f"the loss scale must be positive, not {scale}")
        self._pipe, self._growth_interval, self._good_steps = pipe, growth_interval, 0
        pipe.loss_scale = float(scale)

    @property
    def scale(self) -> float:
        assert self._pipe.loss_scale is not None
        return self._pipe.loss_scale

    def step(self, optimizer: torch.optim.Optimizer, max_norm: float | None = None) -> bool:
        """Unscale the gradients, clip them to `max_norm` if that is given, and step the optimizer.

        If any rank's gradient or any branch's output is not finite, all ranks skip the step, halve the scale
        and return False.
        """
        pipe = self._pipe
        divide_gradients(pipe.parameters(), self.scale)
        norm = pipe.clip_grad_norm_(math.inf if max_norm is None else max_norm)
        if all(pipe.mesh.control.gather(bool(norm.isfinite()))):
            optimizer.step()
            self._good_steps += 1
            if self._good_steps >= self._growth_interval:
                pipe.loss_scale, self._good_steps = self.scale * 2, 0
            return True
        optimizer.zero_grad()
        pipe.loss_scale, self._good_steps = self.scale / 2, 0
        if self.scale < _SMALLEST_SCALE:
            raise StreamError("steps are not finite at any loss scale; lower the learning rate or use bf16")
        return False

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "good_steps": self._good_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pipe.loss_scale, self._good_steps = state["scale"], state["good_steps"]
