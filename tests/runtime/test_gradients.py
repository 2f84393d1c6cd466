"""A pipeline's gradients are one-process autograd's, and its bits do not depend on mode or cut."""

import random
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from reference import (
    ALL_SCHEDULES,
    CLASSES,
    POLICIES,
    WIDTH,
    assert_same_bits,
    batch,
    branch,
    check_step,
    classifier,
    gradients,
    pipeline,
    sequence,
    slow,
)
from revpipe import Plan
from revpipe.own_forward.model import layered
from revpipe.schedule.generators import placement


def every_mode(schedule):
    for mode in POLICIES:
        check_step(classifier(), *batch(10), 4, schedule, activations=mode)


@pytest.mark.parametrize("schedule", ALL_SCHEDULES)
@pytest.mark.parametrize("world", [1, 2, 3, *slow(4)])
def test_every_schedule_and_mode_matches_autograd(ranks, world, schedule):
    ranks(world).run(every_mode, schedule)


def test_without_a_process_group_there_is_one_rank():
    every_mode(("interleaved", 3))


def deep_bits(schedule, mode):
    pipe = pipeline(classifier(12, dropout=0.2), 3, schedule, activations=mode)
    with torch.autocast("cpu", torch.bfloat16):
        loss = pipe.step(*batch(6))
    return {**gradients(pipe), "loss": loss}


@pytest.fixture(scope="module")
def stored_bits():
    return deep_bits(("1f1b", 1), "store")


@pytest.mark.parametrize("schedule", ALL_SCHEDULES)
def test_12_blocks_with_bf16_and_dropout_give_the_same_bits_in_every_mode_on_any_ranks(
    ranks, stored_bits, schedule
):
    """Each schedule meets every mode and every number of ranks, and so does each mode."""
    for turn, mode in enumerate(POLICIES, ALL_SCHEDULES.index(schedule)):
        parts = ranks(2 + turn % 3).run(deep_bits, schedule, mode)
        assert_same_bits({name: value for part in parts for name, value in part.items()}, stored_bits)


class Interrupted(nn.Module):
    """Partly compiled and partly eager."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = x.tanh()
        torch._dynamo.graph_break()
        return self.linear(x) * x[x > 0].mean()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_compiled_branches_keep_the_bits():
    found = []
    for mode in POLICIES:
        model = classifier(6, dropout=0.2)
        model[1][2].f = Interrupted()
        pipe = pipeline(model, 2, activations=mode, compile=True)
        pipe.step(*batch(8))
        found.append(gradients(pipe))
    for other in found[1:]:
        assert_same_bits(found[0], other)
    with torch.profiler.profile() as profiler:
        check_step(classifier(dropout=0.2).eval(), *batch(8), 2, compile=True)
    assert any(event.name == "CompiledFunctionBackward" for event in profiler.events())


def random_case(seed):
    rng, world = random.Random(seed), dist.get_world_size()
    torch.manual_seed(seed)
    shared, modules = nn.Linear(WIDTH, WIDTH), [nn.Linear(6, WIDTH)]
    name, chunks = rng.choice(ALL_SCHEDULES)
    stages = len(placement(name, world, chunks))
    while len(layered(nn.Sequential(*modules)).layers) < stages + 2 or rng.random() < 0.5:
        kind = rng.choice(["sequence", "sequence", "twice", "shared", "nested", "in place"])
        options = {"stream": rng.choice(["exact", "fp32", "fp64"]), "chunks": rng.choice([1, 2])}
        if kind == "sequence":
            modules += [sequence(rng.randint(1, 3), **options), nn.Linear(2 * WIDTH, WIDTH)]
        elif kind == "twice":
            modules += [sequence(1, **options), sequence(1, width=2 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)]
        elif kind == "in place":
            modules += [nn.Linear(WIDTH, WIDTH), nn.SiLU(inplace=True)]
        else:
            modules.append(shared if kind == "shared" else branch())
    model = nn.Sequential(*modules, nn.Linear(WIDTH, CLASSES))
    layers = layered(model).layers
    for layer in layers[: rng.choice([0, 0, 1, 4])] + rng.sample(layers[:-1], 1):
        layer.module.requires_grad_(False)
    model[-1].requires_grad_(True)
    bounds = (0, *sorted(rng.sample(range(1, len(layers)), stages - 1)), len(layers))
    plan = Plan(name, chunks, bounds, tuple(rng.choice(POLICIES) for _ in layers))
    check_step(model, *batch(rng.randint(1, 12), seed), rng.randint(1, 7), plan=plan)


@pytest.mark.parametrize("world", [1, 2, 3, *slow(4)])
def test_random_models_cuts_modes_schedules_and_batches_match_autograd(ranks, world):
    for seed in range(100 * world, 100 * world + 25):
        ranks(world).run(random_case, seed)


def against_torch():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    def ordinary():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, WIDTH), *(branch() for _ in range(4)), nn.Linear(WIDTH, CLASSES))

    rank, (x, y) = dist.get_rank(), batch(12)
    part = ordinary()[2 * rank : 2 * rank + 2]
    theirs = Schedule1F1B(PipelineStage(part, rank, 3, torch.device("cpu")), 4, F.cross_entropy)
    theirs.step(*([x] if rank == 0 else []), **({"target": y} if rank == 2 else {}))
    for mode in POLICIES:
        pipe = pipeline(ordinary(), 4, activations=mode, partition=["2", "4"])
        pipe.step(x, y)
        torch.testing.assert_close(gradients(pipe), gradients(part))


def test_gradients_agree_with_torchs_own_pipelining(ranks):
    ranks(3).run(against_torch)
