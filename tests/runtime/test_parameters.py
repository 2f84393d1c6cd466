"""Every parameter gets plain autograd's gradient, or every rank is told which one does not."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import parts
from reference import (
    CLASSES,
    POLICIES,
    WIDTH,
    assert_matches,
    batch,
    check_step,
    classifier,
    gradients,
    pipeline,
    plain_forward,
    reference,
)
from revpipe import ConfigError, StreamError

TOKENS = torch.randint(CLASSES, (2, 8), generator=torch.Generator().manual_seed(0))


def borrowing(reach, device="cpu"):
    torch.manual_seed(0)
    with torch.device(device):
        first = nn.Linear(6, WIDTH)
        layers = [
            first,
            nn.BatchNorm1d(WIDTH),
            parts.Borrowing(lambda: reach(model)),
            nn.Linear(WIDTH, CLASSES),
        ]
    return (model := nn.Sequential(*layers))


def penalised(parameters):
    return lambda y, t: F.cross_entropy(y, t) + 0.1 * sum(p.square().sum() for p in parameters())


def used_elsewhere():
    message = r"0\.weight is used on rank 1.*attribute of the layer that uses it"
    for reach in (
        lambda model: model[0].weight,
        lambda model: model[0].weight.detach(),
        lambda m: m[0].weight.data,
    ):
        for device in ("cpu", "meta"):
            with pytest.raises(ConfigError, match=message):
                pipeline(borrowing(reach, device), partition=[2, 2]).step(*batch(8))
    with pytest.raises(ConfigError, match=r"1\.running_mean is used on rank 1"):
        pipeline(borrowing(lambda model: model[1].running_mean), partition=[2, 2]).step(*batch(8))
    model = classifier()
    with pytest.raises(ConfigError, match=message):
        pipeline(model, loss_fn=penalised(model.parameters)).step(*batch(8))
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}

    def shaped(model):  # its shape and type are as good as the owner's
        return model[0].weight.new_ones(model[0].weight.shape[0]).to(model[0].weight)

    model, twin = borrowing(shaped), borrowing(shaped)
    F.cross_entropy(twin(batch(8)[0]), batch(8)[1]).backward()
    (pipe := pipeline(model, 1, partition=[2, 2])).step(*batch(8))
    assert_matches(pipe, gradients(twin))


def test_a_parameter_that_is_used_on_a_rank_that_does_not_train_it_is_named(ranks):
    ranks(2).run(used_elsewhere)


@pytest.mark.parametrize("mode", [*POLICIES, "auto"])
def test_on_its_own_rank_a_closure_and_a_penalty_give_the_reference(mode):
    model, twin = (borrowing(lambda model: model[0].weight) for _ in range(2))
    penalised(twin.parameters)(twin(batch(8)[0]), batch(8)[1]).backward()
    pipe = pipeline(model, 1, loss_fn=penalised(model.parameters), activations=mode)
    pipe.step(*batch(8))
    assert_matches(pipe, gradients(twin))


def tied_model(sparse=False, **options):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(CLASSES, WIDTH, sparse=sparse, **options),
        parts.Part(),
        nn.Linear(WIDTH, CLASSES),
        nn.Tanh(),
    )
    model[2].weight = model[0].weight
    return model


def one_copy_alone():
    model, twin = tied_model(), tied_model()
    penalised(lambda: [twin[2].weight])(twin(TOKENS[0]), TOKENS[1]).backward()
    pipe = pipeline(model, loss_fn=penalised(lambda: [model[2].weight]), partition=[2, 2])
    pipe.step(*TOKENS)
    assert_matches(pipe, gradients(twin))

    message = r"copies of {} on ranks 0 and 1 differ.*after the optimizer's step"
    torch.optim.SGD(pipe.parameters(), 0.1 + dist.get_rank()).step()
    with pytest.raises(ConfigError, match=message.format(r"0\.weight")):
        pipe.step(*TOKENS)
    with pytest.raises(ConfigError, match=message.format(r"0\.weight")):
        pipeline(tied_model(max_norm=1.0), partition=[2, 2], activations="store").step(*TOKENS)
    model = nn.Sequential(nn.Linear(6, WIDTH), parts.FrozenStatistic())
    with pytest.raises(ConfigError, match=message.format(r"1\.mean")):
        pipeline(model, data_parallel=2).step(*batch(8, dist.get_rank()))
    model = nn.Sequential(nn.Linear(6, WIDTH), *[parts.FrozenStatistic()] * 2)
    with pytest.raises(ConfigError, match=r"1\.mean changes in forward and is shared between ranks"):
        pipeline(model, partition=[2, 1]).step(*batch(8))

    pipe = pipeline(model := tied_model(), partition=[2, 2])
    model[0].weight.data[0, 0] *= 1 + 2e-7 * dist.get_rank()  # as another processor might round
    pipe.step(*TOKENS)
    assert torch.equal(*pipe.mesh.gather(model[0].weight))


def test_a_gradient_in_one_copy_reaches_all_and_a_change_to_one_is_named(ranks):
    ranks(2).run(one_copy_alone)


def ignored_output():
    for mode in POLICIES:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, WIDTH), parts.Pair(), parts.First(), nn.Linear(WIDTH, CLASSES))
        check_step(model, *batch(8), partition=[2, 2], activations=mode)
        assert model[1].second.weight.grad is None


def test_an_output_that_the_next_layer_ignores_leaves_none(ranks):
    ranks(2).run(ignored_output)


def sparse(replicas, tied):
    torch.manual_seed(0)
    model = nn.Sequential(nn.EmbeddingBag(40, WIDTH, sparse=True), parts.Part(), nn.Linear(WIDTH, CLASSES))
    if tied:
        table = nn.Embedding(40, WIDTH, sparse=True)
        table.weight = model[0].weight
        model[1] = parts.Borrowing(None)
        model[1].table, model[1].reach = table, None
        model[1].forward = lambda x, table=table: x * table(torch.tensor(39))
    x, y = torch.randint(20, (8, 3)), batch(8)[1]
    expected = torch.autograd.grad(2 * F.cross_entropy(model(x), y), model[0].weight)[0]
    pipe = pipeline(
        model, 2, data_parallel=replicas, partition=None if replicas == dist.get_world_size() else [1, 2]
    )
    for _ in range(2):
        pipe.step(x.chunk(replicas)[pipe.replica], y.chunk(replicas)[pipe.replica])
    if pipe.is_first or tied:
        found = model[0].weight.grad
        assert found.coalesce().indices().equal(expected.coalesce().indices())
        torch.testing.assert_close(found.to_dense(), expected.to_dense())
        torch.optim.SparseAdam([model[0].weight]).step()
    assert pipe.clip_grad_norm_(1.0).isfinite()


@pytest.mark.parametrize(("world", "replicas", "tied"), [(2, 2, False), (2, 1, True), (4, 2, True)])
def test_a_sparse_gradient_stays_sparse(ranks, world, replicas, tied):
    ranks(world).run(sparse, replicas, tied)


def outside_module():
    model, (x, y), source = classifier(), batch(8), batch(8, seed=2)[0]
    model[1][0].f, encoder = parts.Gated(), nn.Linear(6, WIDTH)
    twin, twin_x = copy.deepcopy(encoder), x.clone().requires_grad_()
    expected = reference(model, twin_x, y, gate=twin(source))[1]
    pipe = pipeline(model, 2, data_parallel=2)
    own, wrapped = slice(*(0, 3, 8)[pipe.replica :][:2]), DistributedDataParallel(encoder)
    with warnings.catch_warnings(action="error"):
        pipe.step(inputs := x[own].requires_grad_(), y[own], gate=wrapped(source[own]))
    assert_matches(pipe, expected)
    torch.testing.assert_close(gradients(encoder), gradients(twin), rtol=1e-3, atol=1e-5)
    if pipe.is_first:
        torch.testing.assert_close(inputs.grad, twin_x.grad[own], rtol=1e-3, atol=1e-5)

    (bare := copy.deepcopy(encoder)).zero_grad()
    pipe.step(x[own], y[own], gate=bare(source[own]))
    torch.testing.assert_close(gradients(bare), gradients(twin), rtol=1e-3, atol=1e-5)
    with pytest.raises(ConfigError, match=r"computed from 0\.(weight|bias)"):
        (model := classifier())[1][0].f = parts.Gated()
        pipeline(model, 2, data_parallel=2).step(x[own], y[own], gate=model[0](source[own]))
    scale = torch.ones((), requires_grad=True)
    with pytest.raises(ConfigError, match="no parameter of the model"):
        pipeline(classifier(), 2, loss_fn=lambda y, t: F.cross_entropy(y * scale, t), data_parallel=2).step(
            x, y
        )


@pytest.mark.parametrize("world", [2, 4])
def test_gradients_that_leave_the_pipeline_suit_distributed_data_parallel(ranks, world):
    ranks(world).run(outside_module)


def side_channel(mode):
    def built():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, WIDTH), parts.Part(), parts.Balancing(), nn.Linear(WIDTH, CLASSES))
        return model, lambda y, t: F.cross_entropy(y, t) + model[2].extra

    def step(partition):
        model, loss_fn = built()
        pipeline(model, 2, ("zb-h1", 1), loss_fn, partition=partition, activations=mode).step(*batch(8))

    with pytest.raises(ConfigError, match=r"layer 2 keeps a tensor with its graph.*add_loss"):
        step([3, 1])
    with pytest.raises((ConfigError, StreamError), match=r"reaches layer 2 by another way.*add_loss"):
        step([1, 3])


@pytest.mark.parametrize("mode", POLICIES)
def test_a_loss_that_leaves_its_layer_by_a_side_channel_is_refused(ranks, mode):
    ranks(2).run(side_channel, mode)


def growing_in_one_replica():
    model, (x, y) = nn.Sequential(nn.Linear(6, WIDTH), parts.GrowingTable()), batch(8)
    pipe = pipeline(model, 4, data_parallel=2)
    twin, own = copy.deepcopy(model), slice(2) if pipe.replica else slice(8)
    for rows in x[own].chunk(4):
        plain_forward(twin, rows)
    pipe.step(x[own], y[own])
    assert model[1].table.equal(twin[1].table)


def test_a_buffer_that_grows_in_one_replica_stays_that_replicas(ranks):
    ranks(2).run(growing_in_one_replica)


def odd_buffers():
    model = classifier()
    model[0].register_buffer("positions", torch.arange(3.0).add(dist.get_rank()).expand(2, 3))
    model[0].register_buffer("edges", torch.eye(3).to_sparse())
    pipeline(model, data_parallel=2).step(*batch(8))
    assert model[0].positions.tolist() == [[0, 1, 2]] * 2


def test_replicas_may_have_expanded_and_sparse_buffers(ranks):
    ranks(2).run(odd_buffers)
