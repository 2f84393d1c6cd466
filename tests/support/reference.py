"""Small models, and the independent reference: the same arithmetic in plain autograd, in one process."""

import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from revpipe import Pipeline, ReversibleBlock, ReversibleSequence

WIDTH, CLASSES = 8, 5
SCHEDULES = [
    ("gpipe", 1),
    ("1f1b", 1),
    ("interleaved", 2),
    ("looped-bfs", 2),
    ("zb-h1", 1),
    ("tapered-v", 2),
    ("zb-v", 2),
]
# These differ from one above only in their warm-up, so only the tests of gradients and memory take them.
ALL_SCHEDULES = [*SCHEDULES, ("zb-h2", 1), ("eager-1f1b", 1)]
POLICIES = ["store", "checkpoint", "reverse", "selective", "restart", "reverse-stage", "nested", "offload"]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def branch(dropout=0.0, width=WIDTH):
    layers = [nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)]
    return nn.Sequential(*layers, nn.Dropout(dropout))


def sequence(blocks, dropout=0.0, width=WIDTH, chunks=1, **options):
    made = [
        ReversibleBlock(branch(dropout, width), branch(dropout, width), chunks=chunks) for _ in range(blocks)
    ]
    return ReversibleSequence(made, **options)


def classifier(blocks=4, dropout=0.0, seed=0, **options):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(6, WIDTH), sequence(blocks, dropout, **options), nn.Linear(2 * WIDTH, CLASSES)
    )


def batch(size, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(size, 6, generator=generator), torch.randint(CLASSES, (size,), generator=generator)


def plain_forward(module, x, **side):
    """Uses none of revpipe's code, only the modules that its containers hold."""
    if isinstance(module, ReversibleSequence):
        x1 = x2 = x
        for block in module.blocks:
            x1 = x1 + plain_forward(block.f, x2.clone(), **side)
            x2 = x2 + plain_forward(block.g, x1.clone(), **side)
        return torch.cat([x1, x2], module.dim)
    if type(module) is nn.Sequential:
        for child in module:
            x = plain_forward(child, x, **side)
        return x
    named = inspect.signature(module.forward).parameters
    return module(x, **{name: value for name, value in side.items() if name in named})


def gradients(owner):
    return {name: None if p.grad is None else p.grad.clone() for name, p in owner.named_parameters()}


def reference(model, inputs, targets, loss_fn=F.cross_entropy, **side):
    twin = copy.deepcopy(model)
    loss = loss_fn(plain_forward(twin, inputs, **side), targets)
    loss.backward()
    return loss.detach(), gradients(twin)


def pipeline(model, microbatches=4, schedule=("1f1b", 1), loss_fn=F.cross_entropy, **options):
    name, chunks = schedule
    options.setdefault("timeout", 60)
    return Pipeline(
        model,
        loss_fn=loss_fn,
        num_microbatches=microbatches,
        schedule=name,
        chunks_per_rank=chunks,
        **options,
    )


def assert_matches(pipe, expected, tolerance=3e-4):
    """This rank's raw gradients are the reference's, and between them the ranks have all."""
    own = gradients(pipe)
    for name, grad in own.items():
        if expected[name] is None:
            assert grad is None, name
            continue
        assert grad is not None, name
        error = (grad.cpu() - expected[name]).norm()
        assert error <= tolerance * (expected[name].norm() + 1e-2), f"{name}: off by {error}"
    assert set().union(*pipe.mesh.gather(set(own))) == set(expected)


def check_step(model, inputs, targets, microbatches=4, schedule=("1f1b", 1), side=None, **options):
    side = side or {}
    loss, expected = reference(model, inputs, targets, options.get("loss_fn", F.cross_entropy), **side)
    pipe = pipeline(model, microbatches, schedule, **options)
    torch.testing.assert_close(pipe.step(inputs, targets, **side), loss, rtol=1e-4, atol=1e-4)
    assert_matches(pipe, expected)
    return pipe


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert (first[name] is None and second[name] is None) or torch.equal(first[name], second[name]), name


def merged(pipe):
    """All ranks' gradients."""
    return {name: grad for part in pipe.mesh.gather(gradients(pipe)) for name, grad in part.items()}


def slow(*values):
    """These values of a test's parameter run in `make test-slow`."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def rotated(items, turn, count):
    """That many of the items, from a place that moves with `turn`. Other turns take the others."""
    return [items[(turn * count + place) % len(items)] for place in range(count)]
