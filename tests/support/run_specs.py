"""Specs whose runs go wrong, for tests/experiments/test_stored_runs.py."""

import os

import torch
import torch.nn.functional as F
from torch import nn

import own_specs
from revpipe import ReversibleBlock, ReversibleSequence
from revpipe.models.spec import ModelSpec


class Growing(nn.Linear):
    """The stream grows by 200 with each run in training."""

    def __init__(self):
        super().__init__(3, 4)
        self.register_buffer("shift", torch.zeros(()))

    def forward(self, x):
        self.shift += 200 * self.training
        return super().forward(x) + self.shift


def _model(first):
    def branch():
        return nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4))

    blocks = ReversibleSequence([ReversibleBlock(branch(), branch())])
    return nn.Sequential(first(), blocks, nn.LayerNorm(8), nn.Linear(8, 1))


def _spec(pairs, first=lambda: nn.Linear(3, 4)):
    return ModelSpec(model=lambda: _model(first), data=pairs, test_data=_pairs(8), loss_fn=F.mse_loss)


def _pairs(count):
    inputs = torch.randn(count, 3, generator=torch.Generator().manual_seed(0))
    return [(x, x.sum(0, keepdim=True)) for x in inputs]


def growing():
    return _spec(_pairs(16), Growing)


def one_nan():
    pairs = _pairs(64)
    pairs[3][0][0] = torch.nan
    return _spec(pairs)


def relabelled():
    pairs = _pairs(10_000)
    for index in range(4001, 4001 + int(os.environ.get("RELABELLED", 0))):
        pairs[index][1].neg_()
    return _spec(pairs)


def padded():
    return ModelSpec(
        model=own_specs.tagger,
        data=own_specs.sentences(8, 0),
        test_data=own_specs.sentences(21, 1),
        collate_fn=own_specs.padded,
        loss_fn=own_specs.token_loss,
    )
