"""From a pipeline's second step on, usual branches take a shorter way than the general half step."""

import copy
import itertools

import pytest
import torch
from torch import nn

from reference import (
    WIDTH,
    assert_matches,
    assert_same_bits,
    batch,
    classifier,
    gradients,
    pipeline,
    reference,
)
from revpipe import ConfigError, StreamError, add_loss


class Penalised(nn.Linear):
    def forward(self, x):
        add_loss("size", x.square().mean())
        return super().forward(x)


def second_step(activations, schedule, bf16):
    model = classifier(3, dropout=0.3)
    model[1].blocks[1].f = Penalised(WIDTH, WIDTH)
    model[1].blocks[2].f = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(WIDTH, WIDTH))
    pipe = pipeline(model, 3, (schedule, 1), activations=activations)
    for seed in range(2):
        pipe.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, bf16):
            loss = pipe.step(*batch(9, seed))
    return {"loss": loss, **gradients(pipe)}


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("schedule", ["1f1b", "zb-h1"])
@pytest.mark.parametrize("activations", ["reverse", "store"])
def test_it_gives_the_bits_of_the_general_half_step(activations, schedule, bf16):
    assert_same_bits(second_step(activations, schedule, bf16), second_step("checkpoint", "1f1b", bf16))


class Awakening(nn.Linear):
    """It acts on its input with `act` from a call that only the test knows."""

    def forward(self, x):
        return super().forward(ACTS[-1](self, x) if ACTS else x)


ACTS, CALLS = [], itertools.count()


@pytest.fixture
def awakening():
    model = classifier(2)
    model[1].blocks[1].f = Awakening(WIDTH, WIDTH)
    pipe = pipeline(model, 1)
    for _ in range(2):
        pipe.step(*batch(4))
        pipe.zero_grad()
    yield model, pipe
    ACTS.clear()


def test_a_branch_that_begins_to_keep_state_is_still_rerun_as_it_ran(awakening):
    def count(module, x):
        module.calls = getattr(module, "calls", 1) + 1
        return x * module.calls

    model, pipe = awakening
    ACTS.append(count)
    expected = reference(copy.deepcopy(model), *batch(4))[1]
    pipe.step(*batch(4))
    assert_matches(pipe, expected)
    assert model[1].blocks[1].f.calls == 2


@pytest.mark.parametrize(
    ("act", "error", "message"),
    [
        (lambda _, x: x + next(CALLS), StreamError, "other bits when rerun"),
        (lambda _, x: x[:2], ConfigError, "must keep its input's shape"),
    ],
)
def test_one_that_begins_to_misbehave_is_refused(awakening, act, error, message):
    ACTS.append(act)
    with pytest.raises(error, match=rf"blocks\.1\.f .*{message}"):
        awakening[1].step(*batch(4))
