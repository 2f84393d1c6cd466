"""Habits of real models that a pipeline could get silently wrong."""

import collections
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from reference import (
    CLASSES,
    POLICIES,
    WIDTH,
    Apply,
    assert_matches,
    batch,
    check_step,
    classifier,
    gradients,
    pipeline,
    plain_forward,
    sequence,
)
from revpipe import ConfigError, Plan


class Averaging(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("mean", torch.ones(WIDTH))

    def forward(self, x):
        y = super().forward(x * self.mean.clone())
        self.mean.data.mul_(0.5).add_(x.detach().abs().mean(0))
        return y


@pytest.mark.parametrize("mode", POLICIES)
def test_a_buffer_written_through_data_is_replayed(mode):
    model, (x, y) = classifier(), batch(8)
    model[1][0].f = Averaging()
    model.insert(1, Averaging())
    twin = copy.deepcopy(model)
    twin[2].activations = "store"
    for part, target in zip(x.chunk(4), y.chunk(4), strict=True):
        (F.cross_entropy(twin(part), target) / 4).backward()
    pipe = pipeline(model, 4, ("gpipe", 1), activations=mode)
    pipe.step(x, y)
    assert_matches(pipe, gradients(twin))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float32])
def test_a_buffer_on_the_meta_device_is_initialised_or_named(dtype):
    class Forgetful(nn.Linear):
        def __init__(self):
            super().__init__(6, CLASSES)
            self.register_buffer("table", torch.ones(256, dtype=dtype))

    class Careful(Forgetful):
        def reset_parameters(self):
            super().reset_parameters()
            for table in self.buffers():
                table.copy_(torch.arange(256))

    with torch.device("meta"):
        forgetful, careful = nn.Sequential(Forgetful()), nn.Sequential(Careful())
    with pytest.raises(ConfigError, match=r"0\.table is on the meta device and nothing initialises it"):
        pipeline(forgetful)
    assert pipeline(careful).state_dict()["0.table"].equal(torch.arange(256).to(dtype))


def test_a_rerun_that_overwrites_its_input_unseen_leaves_the_layer_before_alone():
    def step(overwrite):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), Apply(overwrite), nn.Linear(6, CLASSES))
        pipe = pipeline(model, plan=Plan("1f1b", 1, (0, 4), ("store", "store", "checkpoint", "store")))
        pipe.step(*batch(8))
        return gradients(pipe)

    found = step(lambda x: (x.data.sign_(), x.sin())[1])
    torch.testing.assert_close(found, step(lambda x: (x + (x.sign() - x).detach()).sin()))


class Constant(nn.Linear):
    def forward(self, x):
        return self.bias.expand_as(x)


def test_a_branch_may_return_a_view_of_a_parameter():
    model, (x, y) = classifier(), batch(8)
    model[1][1].f = Constant(1, WIDTH)
    predicted = check_step(model, x, y).predict(x)
    torch.testing.assert_close(predicted, plain_forward(model, x).detach(), rtol=1e-3, atol=1e-3)


def inner_sequence(schedule, mode):
    torch.manual_seed(0)
    inner = sequence(2, activations="checkpoint" if mode == "store" else "store")
    layers = [nn.Linear(6, WIDTH), nn.Linear(WIDTH, WIDTH), Apply(inner), nn.Linear(2 * WIDTH, CLASSES)]
    check_step(nn.Sequential(*layers), *batch(8), schedule=schedule, activations=mode)
    assert inner.activations == mode


@pytest.mark.parametrize("mode", POLICIES)
@pytest.mark.parametrize("schedule", [("1f1b", 1), ("zb-h1", 1), ("zb-v", 2)])
def test_a_sequence_inside_a_module_follows_the_pipelines_mode(ranks, schedule, mode):
    ranks(2).run(inner_sequence, schedule, mode)


def linear_probe(mode):
    model = classifier()
    model.insert(2, Apply(torch.Tensor.detach))
    check_step(model, *batch(8), activations=mode)


@pytest.mark.parametrize("mode", POLICIES)
@pytest.mark.parametrize("world", [1, 3])
def test_layers_before_a_detach_get_no_gradient(ranks, world, mode):
    ranks(world).run(linear_probe, mode)


class Rotating(nn.Linear):
    def forward(self, x, rope):
        return super().forward(x) * rope[0] + rope[1]


def test_a_tuple_of_side_inputs_follows_a_branchs_chunks():
    model = classifier(chunks=2)
    model[1][0].f = Rotating(WIDTH, WIDTH)
    check_step(model, *batch(16), side={"rope": (torch.randn(16, WIDTH), torch.tensor(0.5))})


def test_a_container_that_cannot_be_rebuilt_is_named():
    inputs, targets = batch(8)
    model = nn.Sequential(Apply(lambda given: given["x"]), nn.Linear(6, 2))
    with pytest.raises(ConfigError, match="a defaultdict cannot be rebuilt"):
        pipeline(model).step((collections.defaultdict(list, x=inputs),), targets)
