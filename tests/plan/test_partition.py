"""The default cut against the arithmetic that torch counts on a real batch."""

from collections import Counter
from itertools import combinations, pairwise

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from revpipe import models
from revpipe.models.blocks import Mlp
from revpipe.own_forward.model import layered
from revpipe.plan.request import Request
from revpipe.schedule.generators import generate

TOKENS, IMAGES = torch.zeros(1, 8, dtype=torch.long), torch.zeros(1, 1, 16, 16)


def cut(model, stages, partition=None):
    return (
        Request.checked("1f1b", 4, 1, "store", partition, None)
        .first_plan(layered(model).layers, stages)
        .bounds
    )


def block(width, hidden):
    made = Mlp(width, nn.Identity())
    made.up, made.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
    return made


def language(vocabulary, hidden):
    blocks = [block(16, size) for size in hidden]
    return nn.Sequential(nn.Embedding(vocabulary, 16), *blocks, nn.LayerNorm(16), nn.Linear(16, vocabulary))


def dense(*widths):
    return nn.Sequential(*(m for a, b in pairwise(widths) for m in (nn.Linear(a, b), nn.ReLU())))


CASES = {
    "a final norm": (lambda: language(8, [64] * 8), TOKENS),
    "a large vocabulary": (lambda: language(500, [64] * 8), TOKENS),
    "unequal blocks": (lambda: language(8, [256, 256, 32, 32, 32, 32, 32, 32]), TOKENS),
    "unequal widths": (lambda: dense(4, 64, 64, 64, 8, 8, 8, 8, 8, 2), torch.zeros(1, 4)),
    "a tied head": (lambda: models.build(models.architecture("gpt-tiny", depth=8), (8,), 3000), TOKENS),
    "a pooled head": (
        lambda: models.build(models.architecture("vit-tiny", depth=8, patch=1), (1, 16, 16), 3000),
        IMAGES,
    ),
}


@pytest.mark.parametrize("stages", [2, 4])
@pytest.mark.parametrize("case", CASES)
def test_the_default_cuts_costliest_stage_is_the_cheapest_possible(case, stages):
    make, x = CASES[case]
    model, flops = make(), []
    for layer in layered(model).layers:
        with FlopCounterMode(display=False) as counter:
            x = layer.module(x)
        flops.append(counter.get_total_flops())

    def costliest(bounds):
        return max(sum(flops[start:end]) for start, end in pairwise(bounds))

    best = min(costliest((0, *inner, len(flops))) for inner in combinations(range(1, len(flops)), stages - 1))
    bounds = cut(model, stages)
    assert costliest(bounds) <= 1.02 * best
    for start, end in pairwise(bounds):
        assert any(list(layer.module.parameters()) for layer in layered(model).layers[start:end])


def test_even_still_counts_layers():
    assert cut(language(500, [64] * 8), 2, "even") == (0, 6, 11)


def test_layers_without_matrices_are_counted():
    model = nn.Sequential(nn.Linear(4, 64), *(nn.LayerNorm(64) for _ in range(8)), nn.Linear(64, 2))
    assert cut(model, 2) == (0, 5, 10)


def test_models_that_pool_as_they_widen_are_cut_evenly():
    widening = nn.Sequential(*(block(width, 4 * width) for width in (8, 8, 16, 16, 32, 32, 64, 64)))
    for model in (widening, models.build("revnet-tiny", (1, 8, 8), 10)):
        assert cut(model, 2) == cut(model, 2, "even") != cut(model, 2, "parameters")


@pytest.mark.parametrize("chunks", [2, 3])
@pytest.mark.parametrize("depth", [24, 40, 52])
def test_a_tapered_cut_has_thin_first_stages_and_equal_ranks(depth, chunks):
    layers = layered(nn.Sequential(*(block(16, 16) for _ in range(depth)))).layers
    plan = Request.checked("tapered-v", 16, chunks, "store", None, None).first_plan(layers, 4)
    sizes = [end - start for start, end in pairwise(plan.bounds)]
    assert len(set(sizes[:4])) == 1
    assert 2 * sizes[0] <= min(sizes[4:]) <= 6 * sizes[0]
    assert Counter(plan.owners(generate("tapered-v", 4, 16, chunks))) == dict.fromkeys(range(4), depth // 4)
