"""Pipeline-parallel training of reversible neural networks.

Names load on first use, so that `revpipe.schedule` and `revpipe --help` do not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from revpipe.errors import ConfigError, DriftWarning, RankError, RevpipeError, StreamError

if TYPE_CHECKING:
    from revpipe.loss import ChunkedCrossEntropy
    from revpipe.pipeline.checkpoint import load_checkpoint, save_checkpoint
    from revpipe.pipeline.launch import init_distributed
    from revpipe.pipeline.pipeline import Pipeline
    from revpipe.pipeline.plan import Plan
    from revpipe.pipeline.scaler import LossScaler
    from revpipe.reversible.modules import ReversibleBlock, ReversibleSequence

__version__ = "0.1.0"

_HOMES = {
    "ChunkedCrossEntropy": "loss",
    "LossScaler": "pipeline.scaler",
    "Pipeline": "pipeline.pipeline",
    "Plan": "pipeline.plan",
    "ReversibleBlock": "reversible.modules",
    "ReversibleSequence": "reversible.modules",
    "init_distributed": "pipeline.launch",
    "load_checkpoint": "pipeline.checkpoint",
    "save_checkpoint": "pipeline.checkpoint",
}

__all__ = [
    "ChunkedCrossEntropy",
    "ConfigError",
    "DriftWarning",
    "LossScaler",
    "Pipeline",
    "Plan",
    "RankError",
    "ReversibleBlock",
    "ReversibleSequence",
    "RevpipeError",
    "StreamError",
    "init_distributed",
    "load_checkpoint",
    "save_checkpoint",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'revpipe' has no attribute {name!r}")
    return getattr(import_module(f"revpipe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
