"""The named models as specs."""

from dataclasses import asdict
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from revpipe.data.dataset import Dataset
from revpipe.loss import ChunkedCrossEntropy
from revpipe.models import build
from revpipe.models.catalog import Architecture
from revpipe.models.spec import ModelSpec


def built_in(arch: Architecture, label_smoothing: float = 0.0) -> ModelSpec:
    def model(data: Dataset) -> nn.Module:
        with torch.device("meta"):  # each rank gives memory to its own layers only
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
