"""The named models as specs."""

from dataclasses import asdict
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from revpipe.experiments.data.dataset import Dataset
from revpipe.loss import ChunkedCrossEntropy
from revpipe.models import build
from revpipe.models.catalog import Architecture
from revpipe.models.spec import ModelSpec


class _WithoutInitialising(TorchFunctionMode):
    """Skips `nn.init`. On the meta device that sets no values, and takes most of the time of building."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__module__", None) == nn.init.__name__:
            return kwargs["tensor"]
        return function(*args, **kwargs or {})


def built_in(arch: Architecture, label_smoothing: float = 0.0) -> ModelSpec:
    def model(data: Dataset) -> nn.Module:
        with torch.device("meta"), _WithoutInitialising():  # each rank gives memory to its own layers only
            return build(arch, data.shape, data.classes)

    text = arch.family == "gpt"
    return ModelSpec(
        model=model,
        loss_fn=ChunkedCrossEntropy() if text else partial(F.cross_entropy, label_smoothing=label_smoothing),
        data=arch.dataset,
        score="perplexity" if text else "accuracy",
        loss_weight=len,  # nothing is padded, and counting targets would stall a GPU
        no_decay="position",
        sizes=asdict(arch),
    )
