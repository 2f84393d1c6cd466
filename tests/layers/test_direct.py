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


class Constant(nn.Linear):
    def forward(self, x):
        return self.bias.expand_as(x)


class Transposed(nn.Linear):
    def forward(self, x):
        return super().forward(x).transpose(0, -1).contiguous().transpose(0, -1)


class Gated(nn.Linear):
    @torch.autocast("cpu", torch.bfloat16)  # it caches the casts of leaves
    def forward(self, x):
        return x * torch.sigmoid(super().forward(x) + x @ self.weight)


def second_step(activations, schedule, bf16):
    model = classifier(5, dropout=0.3)
    model[1].blocks[3].f, model[1].blocks[3].g = Constant(WIDTH, WIDTH), nn.Identity()
    model[1].blocks[4].f, model[1].blocks[4].g = Transposed(WIDTH, WIDTH), Gated(WIDTH, WIDTH)
    model[1].blocks[2].g.register_buffer("unused", torch.ones(1))  # which interrupts the loop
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


ACTS, CALLS, SCALES = [], itertools.count(), (2.0, 3.0, 4.0)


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


def test_one_that_begins_to_hand_its_input_to_a_later_layer_is_refused():
    model, kept = classifier(2), []
    pipe = pipeline(model, 1, loss_fn=lambda y, _: y.mean() + sum(x.sum() for x in kept), loss_weight=len)
    model[1].blocks[1].f.register_forward_hook(lambda _, args, out: kept.extend(args * (pipe.steps == 2)))
    for _ in range(2):
        pipe.step(*batch(4))
    with pytest.raises(ConfigError, match=r"gradient reaches layer 1\.blocks\.1\.f by another way"):
        pipe.step(*batch(4))


class Cut(nn.Linear):
    def forward(self, x):
        return super().forward(x.detach())


@pytest.mark.parametrize("activations", ["reverse", "store"])
def test_an_extra_loss_gives_a_gradient_where_the_model_s_own_loss_gives_none(activations):
    def run(activations):
        model = classifier(3)
        model[1].blocks[1].g = Penalised(WIDTH, WIDTH)
        pipe = pipeline(
            nn.Sequential(model[0], model[1], Cut(2 * WIDTH, 2 * WIDTH), model[2]), 2, activations=activations
        )
        for seed in range(2):
            pipe.zero_grad()
            pipe.step(*batch(4, seed))
        return gradients(pipe)

    found = run(activations)
    assert_same_bits(found, run("checkpoint"))
    assert found["0.weight"].any() and found["1.blocks.2.f.0.weight"] is None


class Shifted(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.shift, self.scale = nn.Parameter(torch.zeros(WIDTH)), 1.0

    def forward(self, x):
        return super().forward(x) * self.scale + self.shift[None]


@pytest.mark.parametrize("activations", ["reverse", "store"])
def test_parameters_that_take_over_a_stream_s_gradient_do_not_share_it(activations):
    model = classifier(3)
    blocks = model[1].blocks
    blocks[1].f, blocks[1].g, blocks[2].f = Shifted(), Constant(WIDTH, WIDTH), Shifted()
    expected = reference(copy.deepcopy(model), *batch(2))[1]
    pipe = pipeline(model, 2, activations=activations)
    for _ in range(2):
        pipe.zero_grad()
        pipe.step(*batch(2))
    assert_matches(pipe, expected)


def test_a_branch_is_rerun_with_what_an_earlier_one_has_handed_to_it():
    model = classifier(3)
    later = model[1].blocks[2].f = Shifted()
    twin, pipe = copy.deepcopy(model), pipeline(model, 1)
    model[1].blocks[1].f.register_forward_hook(lambda *_: setattr(later, "scale", SCALES[pipe.steps]))
    for _ in SCALES:
        pipe.zero_grad()
        pipe.step(*batch(4))
    twin[1].blocks[2].f.scale = SCALES[-1]
    assert_matches(pipe, reference(twin, *batch(4))[1])
