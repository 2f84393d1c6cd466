"""The planner tiles what treats positions independently, and nothing else."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from launching import ROOT
from reference import assert_matches, assert_same_bits, check_step, gradients, pipeline, reference
from revpipe import ConfigError, Plan, add_loss
from revpipe.measure.memory import peak_bytes

WIDTH, LENGTH = 8, 200


def wide(*middle):
    return nn.Sequential(nn.Linear(WIDTH, 16 * WIDTH), *middle, nn.GELU(), nn.Linear(16 * WIDTH, WIDTH))


class Around(nn.Module):
    """It does something with the positions around an MLP that is written out, so it is tiled whole or not."""

    def __init__(self, function):
        super().__init__()
        self.up, self.down, self.function = (
            nn.Linear(WIDTH, 16 * WIDTH),
            nn.Linear(16 * WIDTH, WIDTH),
            function,
        )
        self.gate, self.calls = nn.Parameter(torch.zeros(())), 0

    def forward(self, x):
        return self.function(self, self.down(F.gelu(self.up(x))))


def counting(module, x):
    module.calls += 1
    return x


def with_capacity(module, x):
    chosen = F.one_hot(x.argmax(-1), WIDTH)
    return x * ((chosen.cumsum(-2) * chosen).sum(-1, keepdim=True) < 0.9 * LENGTH)


def with_extra_loss(module, x):
    add_loss("spread", 0 * x.std())
    return x


NOT_TILED = {
    "mixes positions": lambda module, x: x - x.mean(-2, keepdim=True),
    "mixes behind a zero": lambda module, x: x + module.gate * x.cumsum(-2),
    "knows its position": lambda module, x: x * torch.arange(x.shape[-2])[:, None] / LENGTH,
    "drops whole samples": lambda module, x: x * (torch.rand(len(x), 1, 1) < 2),
    "counts its calls": counting,
    "has a capacity": with_capacity,
    "adds a loss": with_extra_loss,
}


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return x.cumsum(1) / 20 + self.inner(x)


def model_of(*inner):
    return nn.Sequential(*map(Block, inner), nn.Linear(WIDTH, 3))


def loss(output, target):
    return F.cross_entropy(output.flatten(0, 1), target.flatten())


torch.manual_seed(0)
X, Y = torch.randn(4, LENGTH, WIDTH), torch.randint(3, (4, LENGTH))


def least_budget(model, **options):
    with pytest.raises(ConfigError, match="smallest that can") as refusal:
        pipeline(model, 2, loss_fn=loss, memory_budget=1, sample=(X, Y), **options)
    return int(re.search(r"is (\d+) bytes", str(refusal.value))[1])


def test_tiles_are_used_only_if_the_budget_asks_for_them_and_give_autograds_gradients():
    torch.manual_seed(0)
    model = model_of(wide(), wide(nn.LayerNorm(16 * WIDTH)))
    least, options = (
        least_budget(model, loss_weight=len),
        {"loss_fn": loss, "loss_weight": len, "sample": (X, Y)},
    )
    pipe = check_step(model, X, Y, 2, memory_budget=least, **options)
    assert pipe.plan.tiled == ("0.inner", "1.inner")
    assert "in tiles: *.inner" in str(pipe.plan)
    assert 0.9 * least < peak_bytes(torch.device("cpu"), lambda: pipe.step(X, Y)) <= least
    roomy = pipeline(model, 2, memory_budget="1GiB", **options).plan
    assert not roomy.tiled
    assert least < 0.4 * roomy.predicted_bytes[0]


def with_tiles(model, paths, **options):
    plan = pipeline(model, 2, loss_fn=loss, **options).plan
    return pipeline(model, 2, loss_fn=loss, plan=replace(plan, tiled=paths))


@pytest.mark.parametrize("name", NOT_TILED)
def test_a_module_that_tiles_would_change_runs_whole_even_if_a_plan_names_it(name):
    found = []
    for paths in ((), ("0.inner",)):
        torch.manual_seed(0)
        pipe = with_tiles(model := model_of(Around(NOT_TILED[name])), paths)
        pipe.step(X, Y)
        found.append({**gradients(pipe), "calls": torch.tensor(model[0].inner.calls)})
    assert_same_bits(*found)


def test_a_hook_within_the_module_sees_whole_microbatches():
    model, lengths = model_of(wide()), set()
    model[0].inner[0].register_forward_hook(lambda module, inputs, output: lengths.add(output.shape[1]))
    with_tiles(model, ("0.inner",)).step(X, Y)
    assert lengths == {LENGTH}


def test_dropout_in_tiles_has_the_same_masks_in_backward_under_every_policy():
    def stepped(policy, shift=0.0):
        torch.manual_seed(0)
        model = model_of(wide(nn.Dropout(0.5)), wide(nn.Dropout(0.5))).double()
        model[0].inner[0].bias.data[0] += shift
        pipe = with_tiles(model, ("0.inner", "1.inner"), activations=policy)
        return pipe.step(X.double(), Y), gradients(pipe)

    _, stored = stepped("store")
    for policy in ("selective", "checkpoint", "nested"):
        assert_same_bits(stepped(policy)[1], stored)
    slope = (stepped("store", 1e-5)[0] - stepped("store", -1e-5)[0]) / 2e-5
    torch.testing.assert_close(stored["0.inner.0.bias"][0], slope, rtol=1e-5, atol=1e-10)


def test_a_stored_plan_of_version_3_runs_with_its_tiles():
    torch.manual_seed(0)
    model, lengths = model_of(Around(lambda module, x: lengths.add(x.shape[1]) or x), wide()), set()
    expected = reference(model, X, Y, loss)[1]
    pipe = pipeline(model, 2, loss_fn=loss, plan=ROOT / "tests/fixtures/plan-v3.json")
    pipe.step(X, Y)
    assert_matches(pipe, expected)
    lengths.clear()
    pipe.step(X, Y)
    assert lengths == {LENGTH // 8}
    with pytest.raises(ConfigError, match=r"runs 0\.outer in tiles"):
        pipeline(model, 2, plan=Plan("1f1b", 1, (0, 3), ("store",) * 3, tiled=("0.outer",)))
