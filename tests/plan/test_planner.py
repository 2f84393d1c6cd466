"""The planner keeps to its budget, predicts its memory, and never changes the result."""

import re

import pytest
import torch
from torch import nn

from reference import POLICIES, SCHEDULES, assert_same_bits, batch, gradients, merged, pipeline, rotated
from revpipe import ConfigError, Plan, models
from revpipe.measure.memory import peak_bytes
from revpipe.schedule.generators import generate
from revpipe.schedule.table import to_csv

X = torch.randn(32, 1, 8, 8, generator=torch.Generator().manual_seed(0))
Y = torch.arange(32) % 10


def network(name="revvit-tiny"):
    torch.manual_seed(0)
    return models.build(models.architecture(name, depth=6, width=32, patch=1, dropout=0.1), (1, 8, 8), 10)


def measured(pipe):
    for parameter in pipe.parameters():
        parameter.grad = torch.zeros_like(parameter)
    return peak_bytes(torch.device("cpu"), lambda: pipe.step(X, Y))


def within_budgets(name, path):
    def auto(budget):
        return pipeline(
            network(name), 4, ("auto", 1), activations="auto", memory_budget=budget, sample=(X, Y)
        )

    with pytest.raises(ConfigError, match="smallest that can") as refusal:
        auto(1000)
    least = int(re.search(r"is (\d+) bytes", str(refusal.value))[1])
    plain = pipeline(network(name), 4, activations="store")
    plain.step(X, Y)
    stored = []
    for budget in (least, 2 * least, 20 * least):
        pipe = auto(budget)
        peak = measured(pipe)
        assert peak <= budget
        assert pipe.plan.predicted_bytes[pipe.mesh.rank] == pytest.approx(peak, rel=0.1)
        if budget > 2 * least or not pipe.plan.tiled:  # tiles round otherwise, and draw other masks
            assert_same_bits(merged(pipe), merged(plain))
        stored.append(pipe.plan.activations.count("store"))
    assert stored[0] < stored[-1]
    if pipe.mesh.rank == 0:
        pipe.plan.save(path)
    pipe.mesh.gather(None)
    assert pipeline(network(name), 4, plan=path).plan == pipe.plan == Plan.load(path)


@pytest.mark.parametrize("name", ["revvit-tiny", "vit-tiny"])
def test_plans_meet_their_budget_from_the_smallest_up_with_the_same_bits(ranks, name, tmp_path):
    ranks(2).run(within_budgets, name, tmp_path / "plan.json")


def predicted(schedule):
    for mode in POLICIES if schedule[0] == "1f1b" else rotated(POLICIES, SCHEDULES.index(schedule), 2):
        pipe = pipeline(
            network(), 4, schedule, activations=mode, partition="even", memory_budget=2**30, sample=(X, Y)
        )
        planned, peak = pipe.plan.predicted_bytes[pipe.mesh.rank], measured(pipe)
        assert peak <= planned <= 1.1 * peak, f"{mode}: {planned} bytes predicted, {peak} measured"


@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda schedule: schedule[0])
def test_the_predicted_peak_is_at_most_a_tenth_above_the_real_one(ranks, schedule):
    ranks(2).run(predicted, schedule)


def planned_by_the_first_step():
    pipe, plain = (
        pipeline(network(), 4, ("auto", 1), activations="auto", memory_budget=4e6),
        pipeline(network(), 4),
    )
    owned = list(map(id, pipe.parameters()))
    pipe.step(X if pipe.is_first else None, Y if pipe.is_last else None)
    plain.step(X, Y)
    assert list(map(id, pipe.parameters())) == owned
    assert pipe.plan.predicted_seconds > 0
    assert_same_bits(merged(pipe), merged(plain))
    assert measured(pipe) <= 4e6


def test_without_a_sample_the_first_batch_decides_and_no_parameter_moves(ranks):
    ranks(3).run(planned_by_the_first_step)


def cut_in_every_way(path):
    plain = pipeline(network(), 4)
    plain.step(X, Y)
    for options, bounds in (
        ({"partition": [3, 11]}, (0, 3, 14)),
        ({"partition": ["body.blocks.4"]}, (0, 9, 14)),
        ({"partition": "parameters"}, (0, 7, 14)),
        ({"partition": "time", "sample": (X, Y)}, None),
        ({"schedule": (path, 1)}, (0, 4, 7, 10, 14)),
    ):
        pipe = pipeline(network(), 4, **options)
        pipe.step(X, Y)
        assert bounds in (None, pipe.plan.bounds)
        assert_same_bits(merged(pipe), merged(plain))


def test_each_kind_of_partition_and_a_csv_schedule_give_the_same_bits(ranks, tmp_path):
    (tmp_path / "v.csv").write_text(to_csv(generate("zb-v", 2, 4)))
    ranks(2).run(cut_in_every_way, tmp_path / "v.csv")


class Stateful(nn.Module):
    """It writes a frozen weight, and reaches a buffer and a caller's tensor through a closure."""

    def __init__(self, outside):
        super().__init__()
        self.mean, self.norm = nn.Parameter(torch.zeros(8), requires_grad=False), nn.BatchNorm1d(8)
        self.apply_both = lambda x: self.norm(x) * outside

    def forward(self, x):
        self.mean.data.lerp_(x.detach().mean(0), 0.1)
        return self.apply_both(x)


def test_planning_at_the_first_step_leaves_no_trace_in_it():
    found = []
    for budget in (None, 1e9):
        torch.manual_seed(0)
        outside = torch.ones(8, requires_grad=True)
        model = nn.Sequential(nn.Linear(6, 8), Stateful(outside), nn.Linear(8, 5))
        pipe = pipeline(model, activations="store", memory_budget=budget)
        pipe.step(*batch(16))
        found.append(
            {**model.state_dict(), **{f"d {k}": v for k, v in gradients(pipe).items()}, "": outside.grad}
        )
    assert_same_bits(*found)
