"""Specs as users write them, for tests/experiments/test_specs.py."""

import random
from collections import UserDict

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from revpipe import ReversibleBlock, ReversibleSequence
from revpipe.models.spec import ModelSpec

WORDS = 7


class Embed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(WORDS, 8)
        self.gain = nn.Parameter(torch.tensor(np.random.uniform(1, 2) + random.random()))
        nn.init.orthogonal_(self.table.weight)  # which reset_parameters would undo

    def forward(self, inputs):
        return self.gain * self.table(inputs["ids"]) * inputs["mask"][..., None]


def tagger(depth=2, stream="fp64"):
    blocks = [ReversibleBlock(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(depth)]
    return nn.Sequential(Embed(), ReversibleSequence(blocks, stream=stream), nn.Linear(16, WORDS))


def sentences(count, seed):
    rng = np.random.default_rng(seed)
    return [torch.from_numpy(rng.integers(WORDS, size=rng.integers(1, 9))) for _ in range(count)]


def padded(samples):
    ids = nn.utils.rnn.pad_sequence(samples, batch_first=True, padding_value=-1)
    inputs = UserDict(ids=ids.clamp(min=0), mask=(ids >= 0).float())  # as a tokenizer's output, no dict
    return inputs, torch.where(ids >= 0, (ids + 1) % WORDS, -100)


def token_loss(logits, target):
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())


def Tagger(settings, score="perplexity"):
    return ModelSpec(
        model=lambda: tagger(settings.depth or 2, settings.stream),
        data=sentences(8, 0),
        test_data=sentences(21, 1),
        collate_fn=padded,
        loss_fn=token_loss,
        loss_weight=lambda target: (target != -100).sum(),
        score=score,
    )


def scored_by_accuracy(settings):
    return Tagger(settings, "accuracy")


class Noisy(torch.utils.data.Dataset):
    """The target depends on what the input drew."""

    def __len__(self):
        return 30

    def __getitem__(self, index):
        x = torch.randn(3) + random.random() + np.random.rand() + index / 30
        return x, x.sum(0, keepdim=True)


def small(**changes):
    def model():
        return nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.2), nn.Linear(8, 8), nn.Linear(8, 1))

    return ModelSpec(**{"model": model, "data": Noisy(), "loss_fn": F.mse_loss, **changes})


def noisy():
    return small()


def frozen_start():
    return small(model=lambda: nn.Sequential(nn.Linear(3, 8).requires_grad_(False), nn.Linear(8, 1)))


def on_digits():
    def model(data):
        return nn.Sequential(nn.Flatten(), nn.Linear(int(np.prod(data.shape)), data.classes))

    return ModelSpec(model=model, data="Digits", loss_fn=F.cross_entropy, score="accuracy")


def breaking_later():
    class Breaking(Noisy):
        def __len__(self):
            return 1000

        def __getitem__(self, index):
            return super().__getitem__(1 // (index != 7))

    return small(data=Breaking(), test_data=Noisy())


_SHARED, _RNG = nn.Linear(3, 1), np.random.default_rng(0)


class Drawing(Noisy):
    def __getitem__(self, index):
        return _RNG.random(3, np.float32), torch.zeros(1)


class bad:
    number = 3
    raising = staticmethod(lambda settings: {}["width"])
    a_module = staticmethod(lambda: nn.Linear(3, 1))
    an_instance = staticmethod(lambda: small(model=nn.Linear(3, 1)))
    no_module = staticmethod(lambda: small(model=lambda: None))
    shared = staticmethod(lambda: small(model=lambda: nn.Sequential(_SHARED)))
    empty = staticmethod(lambda: small(data=[]))
    no_data = staticmethod(lambda: small(data=None))
    a_loader = staticmethod(lambda: small(data=torch.utils.data.DataLoader(Noisy())))
    no_pairs = staticmethod(lambda: small(data=[{"x": torch.zeros(3)}] * 9))
    strings = staticmethod(lambda: small(data=[("text", 1)] * 9))
    own_generator = staticmethod(lambda: small(data=Drawing()))
    misspelt = staticmethod(lambda: small(loss=F.mse_loss))
