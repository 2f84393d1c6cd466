"""Replicas average their gradients while the backward pass goes on."""

import copy
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from reference import Apply, assert_matches, gradients, pipeline, reference

WIDTH = 400  # so that a bucket takes one layer's weight, and the bias of the layer before it


def network(depth=4):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(depth)))


def shares(seed, sizes=(6, 6)):
    generator = torch.Generator().manual_seed(seed)
    return [
        (torch.randn(size, WIDTH, generator=generator), torch.randint(WIDTH, (size,), generator=generator))
        for size in sizes
    ]


def add_plain_gradient(twin, batches):
    F.cross_entropy(torch.cat([twin(x) for x, _ in batches]), torch.cat([y for _, y in batches])).backward()


def reductions_before_the_first_layer(activations, schedule):
    """Return how many have begun each time that backward comes to the first layer's weight."""
    model, counts = network(), []

    class Noting(nn.Linear):
        def forward(self, x):
            weight = self.weight * 1
            weight.register_hook(lambda _: counts.append(reduce.call_count))
            return F.linear(x, weight, self.bias)

    model[0].__class__ = Noting
    pipe = pipeline(model, 3, (schedule, 1), data_parallel=2, activations=activations)
    with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce:
        pipe.step(*shares(0)[pipe.replica])
    return counts, reduce.call_count


@pytest.mark.parametrize(
    ("activations", "schedule"), [("store", "1f1b"), ("checkpoint", "gpipe"), ("store", "zb-h1")]
)
def test_a_bucket_starts_when_the_last_microbatch_has_left_its_layers(ranks, activations, schedule):
    assert ranks(2).run(reductions_before_the_first_layer, activations, schedule) == [([0, 0, 2], 4)] * 2


def steps_with(clearing, schedule):
    model = network(6)
    twin, pipe = copy.deepcopy(model), pipeline(model, 3, (schedule, 1), data_parallel=2, activations="store")
    if clearing == "own buffer":
        for parameter in pipe.parameters():
            parameter.grad = torch.zeros(parameter.numel() + 1)[1:].view_as(parameter)
    buffers, kept = [parameter.grad for parameter in pipe.parameters()], []
    for seed, sizes in enumerate([(6, 6), (7, 4), (6, 2), (6, 6)]):  # 2 samples make fewer microbatches
        batches = shares(seed, sizes)
        pipe.step(*batches[pipe.replica])
        add_plain_gradient(twin, batches)
        assert_matches(pipe, gradients(twin))
        if clearing == "own buffer":
            assert all(own.grad is buffer for own, buffer in zip(pipe.parameters(), buffers, strict=True))
        elif clearing == "to none":
            kept += [(own.grad, own.grad.clone()) for own in pipe.parameters()]
        if clearing != "never":
            for owner in (model, twin):
                owner.zero_grad(set_to_none=clearing == "to none")
    assert all(grad.equal(before) for grad, before in kept)


@pytest.mark.parametrize("clearing", ["to none", "to zero", "never", "own buffer"])
@pytest.mark.parametrize(("world", "schedule"), [(2, "1f1b"), (4, "tapered-v")])
def test_the_mean_is_right_however_gradients_are_cleared(ranks, world, schedule, clearing):
    ranks(world).run(steps_with, clearing, schedule)


class Sometimes(nn.Linear):
    """It is used only for a batch of positive inputs."""

    def forward(self, x):
        return x + super().forward(x) if x.min() > 0 else x


def odd_gradients():
    def made():
        model = nn.Sequential(Sometimes(WIDTH, WIDTH), Apply(None), *network(3))
        model[0].load_state_dict(model[2].state_dict())
        # This gradient comes when its bucket is under way.
        model[1].function = lambda x: x + model[-1].weight.mean(0)
        return model

    twin, pipe = made(), pipeline(made(), 2, data_parallel=2, activations="store")
    for replica_that_uses_it in (None, 1):
        batches = [(x.abs() if own == replica_that_uses_it else x, y) for own, (x, y) in enumerate(shares(0))]
        pipe.step(*batches[pipe.replica])
        add_plain_gradient(twin, batches)
        assert_matches(pipe, gradients(twin))
        assert (twin[0].weight.grad is None) == (replica_that_uses_it is None)


def test_a_gradient_may_come_late_or_in_one_replica_or_in_none(ranks):
    ranks(2).run(odd_gradients)


class Positions(nn.Module):
    """For one sample, autograd makes its `.grad` a view of its input's gradient."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(1024, WIDTH))

    def forward(self, x):
        return x + self.table.unsqueeze(0)


def aliased_gradient(replicas, microbatches, **options):
    first, last = network(2)
    model, samples = nn.Sequential(first, Positions(), last), replicas * microbatches
    x, y = torch.randn(2, samples, 1024, WIDTH, generator=torch.Generator().manual_seed(0))
    expected = reference(model, x, y, F.mse_loss)[1]
    pipe = pipeline(
        model, microbatches, loss_fn=F.mse_loss, data_parallel=replicas, activations="store", **options
    )
    pipe.step(x.chunk(replicas)[pipe.replica], y.chunk(replicas)[pipe.replica])
    assert_matches(pipe, expected)


def test_a_gradient_on_its_way_is_not_overwritten_through_a_parameters_view_of_it(ranks):
    ranks(2).run(aliased_gradient, 2, 1)
    aliased_gradient(1, 3, schedule=("looped-bfs", 2), partition=[1, 2])
