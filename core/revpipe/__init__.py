"""Pipeline-parallel training of reversible neural networks.

Names load on first use, so that `revpipe.schedule` and `revpipe --help` do not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from revpipe.errors import (
    ConfigError,
    DriftWarning,
    PrecisionWarning,
    RankError,
    RevpipeError,
    RevpipeWarning,
    StreamError,
)

if TYPE_CHECKING:
    from revpipe.checkpoint.load import load_checkpoint
    from revpipe.checkpoint.save import save_checkpoint
    from revpipe.distributed.launch import init_distributed
    from revpipe.launching import launch
    from revpipe.layers.extras import add_loss, log_metric
    from revpipe.loss import ChunkedCrossEntropy
    from revpipe.pipeline import Pipeline
    from revpipe.plan.plan import Plan
    from revpipe.reversible.modules import ReversibleBlock, ReversibleSequence
    from revpipe.reversing import make_reversible
    from revpipe.scaler import LossScaler

__version__ = "0.2.0"

_HOMES = {
    "ChunkedCrossEntropy": "loss",
    "LossScaler": "scaler",
    "Pipeline": "pipeline",
    "Plan": "plan.plan",
    "ReversibleBlock": "reversible.modules",
    "ReversibleSequence": "reversible.modules",
    "add_loss": "layers.extras",
    "init_distributed": "distributed.launch",
    "launch": "launching",
    "load_checkpoint": "checkpoint.load",
    "log_metric": "layers.extras",
    "make_reversible": "reversing",
    "save_checkpoint": "checkpoint.save",
}

__all__ = [
    "ChunkedCrossEntropy",
    "ConfigError",
    "DriftWarning",
    "LossScaler",
    "Pipeline",
    "Plan",
    "PrecisionWarning",
    "RankError",
    "ReversibleBlock",
    "ReversibleSequence",
    "RevpipeError",
    "RevpipeWarning",
    "StreamError",
    "add_loss",
    "init_distributed",
    "launch",
    "load_checkpoint",
    "log_metric",
    "make_reversible",
    "save_checkpoint",
]


def __getattr__(name: str) -> Any:
    if name == "huggingface":
        return import_module("revpipe.huggingface")
    if name not in _HOMES:
        raise AttributeError(f"module 'revpipe' has no attribute {name!r}")
    return getattr(import_module(f"revpipe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
