"""Stored layers that share a graph give the bits of separate ones, and hold no more memory."""

import copy
import random

import pytest
import torch
from torch import nn

from reference import CLASSES, Apply, assert_same_bits, batch, check_step, gradients, pipeline, sequence
from revpipe.measure.memory import peak_bytes
from revpipe.policies import segments

WIDTH = 24


class Fan(nn.Module):
    """Gives one tensor three times, a tensor made from it, one that nobody uses, and an integer one."""

    def __init__(self):
        super().__init__()
        self.used, self.unused = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        y = self.used(x)
        return y, y, y, {"sine": y.sin(), "unused": self.unused(x), "sign": (x > -9).long()}


def gather(parts):
    a, b, c, more = parts
    return a * b + a.cos() + c.tanh() * 3 + more["sine"] * more["sign"]


class Scaled(nn.Module):
    def forward(self, x, scale):
        return x * scale + (x * scale).sin()


class ScaledGather(nn.Module):
    """Its side input keeps it out of the graph before it, which therefore ends in several outputs."""

    def forward(self, parts, scale):
        return gather(parts) * scale


def awkward_model(seed, dropout):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    tied = nn.Linear(WIDTH, WIDTH)
    kinds = [
        lambda: [nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True)],
        lambda: [nn.Linear(WIDTH, WIDTH).requires_grad_(False), nn.LayerNorm(WIDTH)],
        lambda: [Fan(), Apply(gather)],
        lambda: [nn.Tanh(), Fan(), ScaledGather()],
        lambda: [nn.Linear(WIDTH, WIDTH), Apply(torch.t), Apply(lambda x: x.softmax(0)), Apply(torch.t)],
        lambda: [nn.Identity(), nn.Dropout(dropout)],
        lambda: [tied, nn.Tanh(), tied],
        lambda: [Scaled(), Scaled()],
        lambda: [sequence(1, dropout, WIDTH), nn.Linear(2 * WIDTH, WIDTH)],
        lambda: [nn.Linear(WIDTH, WIDTH), Apply(torch.detach)],
    ]
    body = [layer for make in rng.sample(kinds, 5) for layer in make()]
    return nn.Sequential(nn.Linear(6, WIDTH), Scaled(), *body, nn.Linear(WIDTH, CLASSES))


@pytest.mark.parametrize("seed", range(12))
def test_awkward_stored_layers_match_autograd(seed):
    check_step(awkward_model(seed, 0.0), *batch(10), 2, side={"scale": 0.7}, activations="store")


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_they_give_the_bits_of_checkpointed_layers_which_have_a_graph_each(seed, bf16):
    found = []
    for mode in ("store", "checkpoint"):
        pipe = pipeline(awkward_model(seed, 0.2), 3, activations=mode)
        x, y = batch(30)
        scale = torch.rand(30, WIDTH, requires_grad=True)
        with torch.autocast("cpu", torch.bfloat16, bf16):
            loss = pipe.step(x.requires_grad_(), y, scale=scale)
        found.append({**gradients(pipe), "loss": loss, "input": x.grad, "scale": scale.grad})
    assert_same_bits(*found)


@pytest.mark.parametrize(("schedule", "passes"), [("1f1b", 1), ("zb-h1", 3)])
def test_one_backward_serves_them_all_unless_the_schedule_splits_it(schedule, passes):
    model, tasks = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, CLASSES)), {}

    def watch(module, inputs, output):
        def note(grad):
            tasks.setdefault(module, torch._C._current_graph_task_id())

        output.register_hook(note)

    for layer in model:
        layer.register_forward_hook(watch)
    pipeline(model, 1, (schedule, 1), activations="store").step(*batch(4))
    assert len(set(tasks.values())) == passes


def peaks_in_forward(x):
    return x + x.detach().repeat(1, 64).sin().mean()


def peaks_in_backward(x):
    return x.repeat(1, 64).sin().view(len(x), 64, -1).sum(1)


@pytest.mark.parametrize("hungry", [peaks_in_forward, peaks_in_backward])
def test_neither_the_input_nor_the_outputs_gradient_outlives_its_layer(monkeypatch, hungry):
    """The second stage begins and ends with layers that save nothing, and peaks between them."""
    layers = [nn.Linear(6, 64), *map(Apply, [lambda x: x[:, :8] * 2, hungry, lambda x: x.repeat(1, 8)])]
    model = nn.Sequential(*layers, nn.Linear(64, CLASSES))

    def peak():
        pipe = pipeline(copy.deepcopy(model), 1, ("interleaved", 3), activations="store", partition=[1, 3, 1])
        x, y = batch(1024)
        return peak_bytes(torch.device("cpu"), lambda: pipe.step(x, y))

    shared = peak()
    monkeypatch.setattr(segments, "chained", lambda layers, _: layers)
    assert shared <= peak()
