"""Loss scaling for fp16, with one scale and one verdict for all ranks."""

import math
from typing import Any

import torch

from revpipe.errors import ConfigError, StreamError
from revpipe.pipeline.pipeline import Pipeline

_SMALLEST_SCALE = 2.0**-14


class LossScaler:
    """Scales the pipeline's loss from now on. `scaler.step(optimizer)` replaces `optimizer.step()`."""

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
        """Unscale, clip and step. If any rank's gradient is not finite, all skip and False is returned."""
        pipe = self._pipe
        for parameter in pipe.parameters():
            if parameter.grad is not None:
                parameter.grad.div_(self.scale)
        norm = pipe.clip_grad_norm_(math.inf if max_norm is None else max_norm)
        if all(pipe.mesh.gather(bool(norm.isfinite()))):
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
