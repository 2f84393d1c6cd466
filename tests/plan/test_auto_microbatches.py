"""`num_microbatches="auto"`: the choice keeps to the budget, is exact, and is repeated by a resume."""

import json
from dataclasses import replace

import pytest
import torch
from torch import nn

from launching import ROOT, TINY, rows, run_here, stopping
from reference import assert_matches, assert_same_bits, batch, branch, classifier, merged, pipeline, reference
from revpipe import (
    ConfigError,
    Plan,
    ReversibleBlock,
    ReversibleSequence,
    RevpipeWarning,
    add_loss,
    load_checkpoint,
    save_checkpoint,
)
from revpipe.cli.main import main
from revpipe.distributed.mesh import Mesh
from revpipe.huggingface.models import initialisers
from revpipe.measure.memory import peak_bytes
from revpipe.own_forward.model import layered
from revpipe.plan.costs import CHUNKS
from revpipe.plan.measuring import Measuring, strategies_to_measure
from revpipe.plan.probe import Probe
from revpipe.plan.request import Request
from revpipe.plan.sample import Sample
from revpipe.runtime.loss.objective import Objective

X, Y = batch(2048)
AUTO = {"microbatches": "auto", "schedule": ("auto", 1), "activations": "auto", "sample": (X, Y)}


def within_budgets():
    for budget in (40_000, 4_000_000):
        model = classifier()
        expected = reference(model, X, Y)[1]
        pipe = pipeline(model, memory_budget=budget, **AUTO)
        for parameter in pipe.parameters():
            parameter.grad = torch.zeros_like(parameter)
        assert peak_bytes(torch.device("cpu"), lambda pipe=pipe: pipe.step(X, Y)) <= budget
        assert_matches(pipe, expected)
        assert "bound by" in str(pipe.plan)
        assert "twice the budget" in str(pipe.plan)


def test_the_choice_keeps_to_its_budget_and_is_explained(ranks):
    ranks(2).run(within_budgets)


def resumed(path):
    def step(pipe):
        pipe.zero_grad()
        pipe.step(X, Y)
        return merged(pipe)

    first = pipeline(classifier(dropout=0.2), memory_budget=60_000, **AUTO)
    save_checkpoint(path, first)
    expected = step(first)
    second = pipeline(classifier(dropout=0.2), memory_budget=4_000_000, **AUTO)
    assert second.num_microbatches < first.num_microbatches
    load_checkpoint(path, second)
    assert second.num_microbatches == first.num_microbatches
    assert_same_bits(step(second), expected)
    assert_same_bits(step(pipeline(classifier(dropout=0.2), "auto", plan=path / "plan.json")), expected)
    told = pipeline(classifier(dropout=0.2), 3)
    load_checkpoint(path, told)
    assert told.num_microbatches == 3


def test_a_resume_repeats_the_choice_under_another_budget(ranks, tmp_path):
    ranks(2).run(resumed, tmp_path / "saved")


def test_a_choice_that_no_longer_fits_gives_a_warning_and_keeps_the_budget(tmp_path):
    save_checkpoint(tmp_path / "saved", pipeline(classifier(), **AUTO))
    pipe = pipeline(classifier(), memory_budget=60_000, **AUTO)
    planned = pipe.plan
    with pytest.warns(RevpipeWarning, match="cannot be repeated"):
        load_checkpoint(tmp_path / "saved", pipe)
    assert pipe.plan == planned
    with pytest.warns(RevpipeWarning, match="given a plan"):
        load_checkpoint(tmp_path / "saved", pipeline(classifier(), "auto", plan=planned))


class Balanced(nn.Sequential):
    def forward(self, x):
        add_loss("balance", x.mean(0).square().sum())
        return super().forward(x)


def test_a_branch_with_an_extra_loss_is_never_run_in_chunks():
    def can_be_chunked(kind):
        model = nn.Sequential(ReversibleSequence([ReversibleBlock(kind(branch()), kind(branch()))]))
        x, mesh = torch.randn(8, 8), Mesh(1, torch.device("cpu"), 60)
        cut, request = layered(model), Request.checked("1f1b", "auto", 1, "auto", None, None)
        strategies = strategies_to_measure(cut.layers, request, chunked=True, on_gpu=False)
        probe = Probe(cut, initialisers, strategies, optional=True, splits=False, compile=False)
        measuring = Measuring(
            mesh, probe, Objective(lambda y, _: y.mean()), None, Sample.of(mesh, (x, x, {}), 1, False), str
        )
        measuring.measure_memory(8)
        return measuring.sizes.metered[8].usable[:2, CHUNKS > 1].any()

    assert can_be_chunked(nn.Sequential)
    assert not can_be_chunked(Balanced)


def test_a_run_resumes_with_its_own_microbatches(ranks, tmp_path):
    options = {**TINY, "patch": 1, "batch_size": 16, "num_microbatches": "auto", "dropout": 0.1, "steps": 4}
    ranks(2).run(stopping, out=tmp_path / "parts", stop_after=2, memory_budget="150KiB", **options)
    number = Plan.load(tmp_path / "parts/plan.json").num_microbatches
    assert number > 4
    ranks(2).run(run_here, out=tmp_path / "parts", resume=True, **options)
    run_here(out=tmp_path / "whole", **{**options, "num_microbatches": number})
    assert rows(tmp_path / "parts") == rows(tmp_path / "whole")
    record = json.loads((tmp_path / "parts/run.json").read_text())
    assert record["settings"]["num_microbatches"] == record["plan"]["num_microbatches"] == number


def test_a_slow_link_gets_a_plan_that_sends_less(tmp_path):
    def planned(*link):
        sizes = ["--depth=8", "--patch=1", "--batch-size=16", "--num-microbatches=auto", "--schedule=1f1b"]
        main(["plan", "--ranks=2", *sizes, "--memory-budget=1MiB", f"--out={tmp_path}/plan.json", *link])
        plan = Plan.load(tmp_path / "plan.json")
        return plan.activations[plan.bounds[1] - 1], plan.explanation[0]

    last, explanation = planned("--bandwidth=10kB")
    assert last != "reverse"  # its output would have to come back
    assert explanation.startswith("bound by transfers")
    assert "transfers 0%" in planned()[1]


def stored_tapered_plan():
    model, (x, y) = classifier(4), batch(12)
    expected = reference(model, x, y)[1]
    pipe = pipeline(model, 6, plan=ROOT / "tests/fixtures/plan-v4.json")
    pipe.step(x, y)
    assert_matches(pipe, expected)
    assert pipe.schedule.lag == 3
    assert pipe.pace == (((40, 120, 80, 40),) * 2 + ((80, 240, 160, 80),) * 2, 7)


def test_a_stored_plan_of_version_4_runs_with_its_lag_and_pace(ranks):
    ranks(2).run(stored_tapered_plan)


def test_a_stored_plan_of_version_2_runs_with_its_microbatches_and_chunks():
    path = ROOT / "tests/fixtures/plan-v2.json"
    model, (x, y) = classifier(2), batch(12)
    expected, sizes = reference(model, x, y)[1], set()
    model[1].blocks[0].g.register_forward_pre_hook(lambda _, inputs: sizes.add(len(inputs[0])))
    pipe = pipeline(model, "auto", plan=path)
    pipe.step(x, y)
    assert_matches(pipe, expected)
    assert max(sizes) == 2  # 12 samples in 3 microbatches of 2 chunks
    with pytest.raises(ConfigError, match="for 3 microbatches, not 4"):
        pipeline(classifier(2), 4, plan=path)
    with pytest.raises(ConfigError, match="did not choose num_microbatches"):
        pipeline(classifier(2), "auto", plan=replace(pipe.plan, num_microbatches=None))


def test_what_auto_cannot_work_with_is_refused():
    with pytest.raises(ConfigError, match="needs sample"):
        pipeline(classifier(), "auto")
    with pytest.raises(ConfigError, match="a batch and no list"):
        pipeline(classifier(), "auto", sample=([X], [Y]))
    with pytest.raises(ConfigError, match="a dict of side inputs"):
        pipeline(classifier(), "auto", sample=(X, Y, None))
    with pytest.raises(ConfigError, match="is empty"):
        pipeline(classifier(), "auto", sample=(X[:0], Y[:0]))
    with pytest.raises(ConfigError, match="give batch-size instead"):
        run_here(num_microbatches="auto", microbatch_size=2)


def test_measuring_leaves_batchnorms_statistics_alone():
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 5))
    pipe = pipeline(model, **{**AUTO, "microbatches": 2, "sample": batch(16)})
    assert model[1].num_batches_tracked == 0
    assert pipe.step(*batch(16)).isfinite()
