"""A pipeline within a larger job: a DeviceMesh, a sharded optimizer, and tensor parallelism."""

import copy
from functools import cache

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import forwards
from reference import POLICIES, assert_same_bits, batch, classifier, pipeline, plain_forward, reference
from revpipe import ConfigError, RankError, load_checkpoint, save_checkpoint


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_gradients(pipe, expected):
    for name, parameter in pipe.named_parameters():
        torch.testing.assert_close(whole(parameter.grad), expected[name], rtol=1e-3, atol=1e-4, msg=name)


def share(pipe, tensors):
    return [tensor.chunk(pipe.mesh.replicas)[pipe.replica] for tensor in tensors]


def on_meshes():
    model, (x, y), rank = classifier(), batch(8), dist.get_rank()
    loss, expected = reference(model, x, y)
    for grid, names in (
        ([[0, 1], [2, 3]], ("pp", "dp")),
        ([3, 1, 2], ("pp",)),
        ([[1], [3]], ("dp", "pp")),
        ([0, 2], ("pp",)),
    ):
        mesh = DeviceMesh("cpu", grid, mesh_dim_names=names)
        if mesh.get_coordinate() is None:
            with pytest.raises(ConfigError, match=f"rank {rank} is not in"):
                pipeline(classifier(), device_mesh=mesh)
            continue
        pipe = pipeline(classifier(), device_mesh=mesh)
        place = dict(zip(names, mesh.get_coordinate(), strict=True))
        assert (pipe.replica, pipe.is_first) == (place.get("dp", 0), place["pp"] == 0)
        torch.testing.assert_close(pipe.step(*share(pipe, (x, y))), loss, rtol=1e-4, atol=1e-4)
        assert_gradients(pipe, expected)
        copies = dist.get_process_group_ranks(mesh.get_group("dp")) if "dp" in names else [rank]
        assert dist.get_process_group_ranks(pipe.replica_group) == copies
        assert (pipe.full_state_dict() is not None) == (rank == mesh.mesh.min())
    with pytest.raises(ConfigError, match="needs 'pp'"):
        pipeline(model, device_mesh=init_device_mesh("cpu", (4,), mesh_dim_names=("pipe",)))
    pipeline(classifier()).step(x, y)  # the whole job can still make groups


def test_a_mesh_may_have_any_order_and_leave_ranks_out(ranks):
    ranks(4).run(on_meshes)


def plainly_trained(model, steps):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    for x, y in (batch(8, step) for step in range(steps)):
        F.cross_entropy(plain_forward(model, x), y).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return dict(model.state_dict())


def train(pipe, steps, load=None, save=None, sharded=False):
    options = {"lr": 1e-2, "eps": 1e-3}
    optimizer = (
        ZeroRedundancyOptimizer(list(pipe.parameters()), torch.optim.AdamW, pipe.replica_group, **options)
        if sharded
        else torch.optim.AdamW(pipe.parameters(), **options)
    )
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    if load:
        load_checkpoint(load, pipe, optimizer, scheduler=scheduler)
    for step in steps:
        pipe.step(*share(pipe, batch(8, step)))
        pipe.clip_grad_norm_(0.5)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    if save:
        save_checkpoint(save, pipe, optimizer, scheduler=scheduler)
    if sharded and pipe.mesh.replicas > 1:
        assert 0 < len(optimizer.optim.state) < len(list(pipe.parameters()))
    return pipe.full_state_dict()


def with_zero(folder):
    def run(replicas, *arguments, sharded=True, **options):
        return train(pipeline(classifier(), data_parallel=replicas), *arguments, sharded=sharded, **options)

    run(2, range(2), save=folder)
    resumed = [
        run(n, range(2, 4), folder, sharded=own) for n, own in ((2, True), (4, True), (1, True), (2, False))
    ]
    return run(2, range(4)), resumed


def test_a_sharded_optimizer_matches_a_plain_one_and_resumes_on_any_layout(ranks, tmp_path):
    unbroken, resumed = ranks(4).run(with_zero, tmp_path / "saved")[0]
    assert_same_bits(unbroken, resumed[0])
    for state in (unbroken, *resumed):
        torch.testing.assert_close(dict(state), plainly_trained(classifier(), 4), rtol=1e-3, atol=2e-4)


@cache  # torch takes equal meshes for one, and would go on using the first one's groups
def mesh_of(names, shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


def parallel(model, names=("pp", "tp"), shape=(2, 2)):
    mesh = mesh_of(names, shape)
    for module in model.modules():
        if isinstance(module, torch.nn.Sequential) and isinstance(module[0], torch.nn.LayerNorm):
            parallelize_module(module, mesh["tp"], {"1": ColwiseParallel(), "3": RowwiseParallel()})
    return {"model": model, "device_mesh": mesh}


def tensor_parallel_steps():
    x, y = batch(8)
    torch.manual_seed(0)
    hosted = forwards.EarlierValue()
    cases = [(classifier(), {"activations": mode}) for mode in POLICIES]
    cases += [(classifier(), {"schedule": ("zb-v", 2)}), (hosted, {})]
    cases += [(model, {"activations": "auto", "memory_budget": 1e8}) for model in (classifier(), hosted)]
    for model, options in cases:
        loss, expected = reference(model, x, y)
        pipe = pipeline(**parallel(copy.deepcopy(model)), **options)
        torch.testing.assert_close(pipe.step(x, y), loss, rtol=1e-4, atol=1e-4)
        assert_gradients(pipe, expected)
        assert any(isinstance(parameter, DTensor) for parameter in pipe.parameters())
    pipe = pipeline(**parallel(classifier(dropout=0.3)))
    torch.manual_seed(dist.get_rank())
    train(pipe, range(3))  # the copies of a norm would part, and be refused, if dropout differed


def test_tensor_parallel_branches_give_the_references_gradients(ranks):
    ranks(4).run(tensor_parallel_steps)


def zero_on_tensor_parallel_weights():
    pipe = pipeline(**parallel(classifier()))
    with pytest.raises(ConfigError, match="cannot step tensor-parallel weights"):
        train(pipe, range(1), sharded=True)
    return pipe.full_state_dict()


def test_a_sharded_optimizer_is_refused_before_it_changes_tensor_parallel_weights(ranks):
    assert_same_bits(ranks(4).run(zero_on_tensor_parallel_weights)[0], classifier().state_dict())


def tensor_parallel_training(folder):
    train(pipeline(**parallel(classifier())), range(2), save=folder)
    layouts = (
        parallel(classifier()),
        parallel(classifier(), ("dp", "tp", "pp"), (2, 2, 1)),
        {"model": classifier()},
    )
    with torch.device("meta"):
        blank = [classifier(), classifier()]
    started = [pipeline(**parallel(blank[0])).full_state_dict(), pipeline(blank[1]).full_state_dict()]
    return [train(pipeline(**layout), range(2, 4), folder) for layout in layouts], started


@pytest.mark.slow
def test_tensor_parallel_training_starts_on_the_meta_device_and_resumes_on_any_layout(ranks, tmp_path):
    states, started = ranks(4).run(tensor_parallel_training, tmp_path / "saved")[0]
    assert_same_bits(*started)
    for state in states:
        torch.testing.assert_close(dict(state), plainly_trained(classifier(), 4), rtol=1e-3, atol=2e-4)


def one_shard_fails():
    layout = parallel(classifier())
    pipe = pipeline(**layout)
    if dist.get_rank() == 3:
        layout["model"][1][3].f.register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises((RankError, ZeroDivisionError), match="division by zero"):
        pipe.step(*batch(8))


def test_a_failure_in_one_shard_is_named_on_all_ranks(ranks):
    ranks(4).run(one_shard_fails)
    ranks(4).close()
