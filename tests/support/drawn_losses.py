"""Losses drawn from a small grammar, as users might write them.

    loss   := term | loss + loss | factor * loss | root of loss | loss * term
    term   := one of torch's losses | a reduction of values | a term that mixes rows
    values := a number for each row, or several

A loss takes logits of shape [rows, classes] and class numbers, of which -100 marks padding. In each
replica's batch the first row is real, and of class 5.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

CLASSES = 9
WEIGHTS = torch.linspace(0, 3, CLASSES, dtype=torch.float64)


class Loss(NamedTuple):
    function: Callable
    text: str
    divisors: frozenset  # what its terms are means over. With one of them, its microbatches add up

    @property
    def adds_up(self):
        return len(self.divisors) == 1 and "mixed" not in self.divisors


def _loss(text, divisor, function):
    return Loss(function, text, frozenset({divisor}))


TORCHS = [
    ("cross_entropy", "real", lambda: F.cross_entropy),
    ("smoothed, weighted", "weights", lambda: nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1)),
    ("summed", "nothing", lambda: nn.CrossEntropyLoss(reduction="sum")),
    ("partial", "real", lambda: partial(F.cross_entropy, label_smoothing=0.2)),
]
WRAPPED = [
    _loss("writes its target", "no ones", lambda y, t: F.cross_entropy(y, t.masked_fill_(t == 1, -100))),
    _loss("cross_entropy", "real", lambda y, t: F.cross_entropy(y, t)),
    _loss("weighted nll", "weights", lambda y, t: F.nll_loss(y.log_softmax(1), t, WEIGHTS)),
    _loss("masked mse", "above 2", lambda y, t: F.mse_loss(y[t > 2], torch.ones_like(y)[t > 2])),
    _loss("summed l1", "nothing", lambda y, t: F.l1_loss(y, torch.ones_like(y), reduction="sum") / 50),
]
VALUES = {
    "entropies": lambda y, t: F.cross_entropy(y, t.clamp(min=0), reduction="none"),
    "squares": lambda y, t: (y.gather(1, t.clamp(min=0)[:, None]) - 1).square()[:, 0] / 4,
    "z": lambda y, t: y.logsumexp(1).square() / 8,
}
MASKS = {"real": lambda t: t != -100, "above 2": lambda t: t > 2, "odd": lambda t: t % 2 == 1}
REDUCTIONS = {  # each with what it divides by: the rows, the mask's count or nothing
    "mean": ("rows", lambda v, m: v.mean()),
    "sum": ("nothing", lambda v, m: v.sum() / 10),
    "sum by length": ("rows", lambda v, m: v.sum() / len(v)),
    "mean with zeros": ("rows", lambda v, m: (v * m).mean()),
    "masked sum": ("nothing", lambda v, m: v[m].sum() / 10),
    "masked mean": ("mask", lambda v, m: v[m].mean()),
    "by the count": ("mask", lambda v, m: (v * m).sum() / m.sum()),
    "by its item": ("mask", lambda v, m: v.where(m, 0).sum() / max(m.sum().item(), 1)),
    "by its clamp": ("mask", lambda v, m: (v * m).sum() / m.float().sum().clamp(min=1)),
    "by its root": ("mixed", lambda v, m: v[m].sum() / m.sum().sqrt()),
    "largest": ("mixed", lambda v, m: v[m].max()),
    "nanmean": ("mixed", lambda v, m: v.where(m, torch.nan).nanmean()),
    "normalised": ("mixed", lambda v, m: (v * (m / m.sum())).sum()),
    "softmax": ("mixed", lambda v, m: (v * m.double().softmax(0)).sum()),
    "norm": ("mixed", lambda v, m: v.norm() / 3),
    "soft maximum": ("mixed", lambda v, m: v.logsumexp(0)),
}
MIXING = {
    "contrastive": lambda y, t: F.cross_entropy(
        F.normalize(y[:, :4], dim=1) @ F.normalize(y[:, 4:8], dim=1).T, torch.arange(len(y))
    ),
    "neighbours": lambda y, t: F.softplus(y[1:, 0] - y[:-1, 0]).mean(),
    "halves": lambda y, t: F.softplus(y[: len(y) // 2, 1] - y[len(y) // 2 : len(y) // 2 * 2, 1]).mean(),
    "variance": lambda y, t: y.tanh().var(0).mean(),
    "balance": lambda y, t: y.softmax(1).mean(0).square().sum(),
    "by place": lambda y, t: (y[:, 2].square() * torch.linspace(1, 0.1, len(y))).mean(),
}


def _term(rng):
    draw = rng.random()
    if draw < 0.25:
        return rng.choice(WRAPPED[1:])
    if draw < 0.4:
        name = rng.choice(list(MIXING))
        return _loss(name, "mixed", MIXING[name])
    values, mask, reduction = (rng.choice(list(table)) for table in (VALUES, MASKS, REDUCTIONS))
    divisor, reduce = REDUCTIONS[reduction]
    return _loss(
        f"{reduction}({values}, {mask})",
        mask if divisor == "mask" else divisor,
        lambda y, t: reduce(VALUES[values](y, t), MASKS[mask](t)),
    )


def _expression(rng, depth):
    draw = rng.random()
    if draw < 0.45 or not depth:
        return _term(rng)
    a, factor = _expression(rng, depth - 1), rng.choice([0.01, 0.5, 2, torch.tensor(0.3)])
    if draw < 0.6:
        return Loss(lambda y, t: factor * a.function(y, t), f"{factor} * ({a.text})", a.divisors)
    if draw < 0.68:
        return _loss(f"root({a.text})", "mixed", lambda y, t: (a.function(y, t) + 0.1).sqrt())
    b = _expression(rng, depth - 1)
    if draw < 0.72:
        return _loss(f"({a.text}) * ({b.text})", "mixed", lambda y, t: a.function(y, t) * b.function(y, t))
    return Loss(
        lambda y, t: a.function(y, t) + factor * b.function(y, t),
        f"{a.text} + {factor} * ({b.text})",
        a.divisors | b.divisors,
    )


def drawn(rng):
    draw = rng.random()
    if draw < 0.12:
        text, divisor, make = rng.choice(TORCHS)
        return _loss(text, divisor, make())
    return WRAPPED[0] if draw < 0.15 else _expression(rng, 2)
