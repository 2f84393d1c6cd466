"""The table of predicted memory at real sizes, against published counts, arithmetic and real steps."""

import csv
import sys
from dataclasses import replace
from functools import cache
from itertools import product

import pytest
import torch
import torch.nn.functional as F

import predict_fit
import tabulate_fit
from paper import artifacts
from revpipe import ChunkedCrossEntropy, Pipeline, models, results
from revpipe.experiments.headroom import MICROBATCHES_A_RANK, SCHEDULE, Cuts, Device, Prediction, bounds_of
from revpipe.experiments.workloads import Measured, Workload
from revpipe.measure.memory import peak_bytes
from revpipe.plan.plan import Plan
from revpipe.plan.tiling import tiled_paths

CPU = torch.device("cpu")
WIDTH, DEPTH, STATE_BYTES = 64, 5, 16  # a weight, its gradient and two moments, in fp32
SMALL = {
    "llama": Workload(
        models.architecture("llama-8b", depth=DEPTH, width=WIDTH, heads=4), 256, sizes=(256, 320)
    ),
    "vit": Workload(
        models.architecture("vit-l", depth=DEPTH, width=WIDTH, heads=4, patch=4), 10, (4, 6), (3, 32, 32)
    ),
}
BEYOND = {"llama": 384, "vit": 8}  # larger than any size that is measured


@cache
def measured(workload, reversible):
    return Measured(workload, reversible)


def prediction(workload, method, ranks, **options):
    cuts = Cuts.of(measured(workload, False), ranks)
    return Prediction(measured(workload, method == "reverse"), method, cuts, **options)


@pytest.mark.parametrize(("name", "published"), [("llama-8b", 8.03e9), ("llama-70b", 70.55e9)])
@pytest.mark.parametrize("method", ["checkpoint", "reverse"])
def test_the_ranks_state_is_that_of_the_published_number_of_weights(name, published, method):
    own = prediction(replace(predict_fit.CASES[name].workload, sizes=(128,)), method, 8)
    state = sum(rank.state for rank in own.held(128, own.cuts.even))
    assert state == pytest.approx(STATE_BYTES * published, rel=1e-3)


def real_totals(workload, size, plan):
    """Train for two steps, and return what each rank held at most by the allocator's count."""
    torch.manual_seed(0)
    arch, count = replace(workload.arch, reversible="reverse" in plan.activations), 2 * MICROBATCHES_A_RANK
    if workload.image:
        batch = torch.randn(count * size, *workload.image), torch.randint(workload.classes, (count * size,))
    else:
        batch = tuple(torch.randint(workload.classes, (2, count, size)))
    model = models.build(arch, workload.image or (size,), workload.classes)
    loss_fn = F.cross_entropy if workload.image else ChunkedCrossEntropy()
    pipe = Pipeline(model, loss_fn=loss_fn, num_microbatches=count, plan=plan, timeout=60)
    optimizer = torch.optim.AdamW(pipe.parameters())

    def train():
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16):
                pipe.step(*batch)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    return sum(parameter.nbytes for parameter in pipe.parameters()) + peak_bytes(CPU, train)


QUICK = [("llama", "reverse")]


@pytest.mark.parametrize(
    ("family", "method"),
    [
        case if case in QUICK else pytest.param(*case, marks=pytest.mark.slow)
        for case in product(SMALL, ("store", "checkpoint", "nested", "reverse"))  # a CPU cannot offload
    ],
)
def test_a_small_models_total_is_predicted_within_a_tenth_on_each_rank(ranks, family, method):
    workload, size = SMALL[family], BEYOND[family]
    own = prediction(workload, method, 2, on_gpu=False)
    cut, layers = own.cuts.even, own.measured.model.layers
    bounds = bounds_of(cut, 2 if method == "reverse" else 1)
    plan = Plan(SCHEDULE, 1, bounds, (method,) * len(layers), tiled=tiled_paths(layers))
    real = ranks(2).run(real_totals, workload, size, plan)
    assert [rank.total for rank in own.held(size, cut)] == pytest.approx(real, rel=0.1)


def test_the_host_holds_an_input_for_each_block_and_microbatch_in_flight():
    held = prediction(SMALL["llama"], "offload", 3).held(4096, (1, 3, 1))
    assert held[1].on_host == pytest.approx(2 * 3 * 4096 * WIDTH * 4, rel=0.01)
    assert not any(rank.on_host for rank in prediction(SMALL["llama"], "nested", 3).held(4096, (1, 3, 1)))


@pytest.mark.parametrize("method", predict_fit.METHODS)
def test_the_largest_size_is_the_best_of_all_allowed_cuts(method):
    own, device, sizes = (
        prediction(SMALL["llama"], method, 4),
        Device(10**8, 4 * 10**7),
        range(256, 2**15, 256),
    )
    allowed = [cut for cut in product(range(DEPTH), repeat=4) if sum(cut) == DEPTH and own.cuts.allows(cut)]

    def fits(size, cut):
        return all(
            rank.total <= device.memory and rank.on_host <= device.host for rank in own.held(size, cut)
        )

    largest, cut = own.largest(sizes, device)
    assert len(allowed) > 1
    assert cut in allowed
    assert fits(largest, cut)
    assert not any(fits(largest + sizes.step, other) for other in allowed)


def printed(folder, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["tabulate", str(folder / "table.tex"), str(folder / "fit.csv")])
    artifacts.tabulate(tabulate_fit.rows)
    with (folder / "table.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_the_table_says_what_does_not_fit_and_where_reversal_loses(tmp_path, monkeypatch):
    case = predict_fit.Case(SMALL["llama"], 512, range(256, 2**16, 256), ranks={8: 4})
    monkeypatch.setattr(predict_fit, "Measured", measured)
    cramped = predict_fit.rows("cramped", case, Device(10**5, 10**9))
    roomy = predict_fit.rows("roomy", case, Device(10**8, 10**9))
    predict_fit.write(tmp_path / "fit.csv", [*cramped, *roomy])
    tidy = results.load(str(tmp_path), tables=["fit"])["fit"]
    assert all(tidy[name].dtype == "int64" for name in tidy if name.endswith("_bytes"))

    first, *rows = printed(tmp_path, monkeypatch)
    assert (first["Method"], first["Predicted GB"]) == ("any", "does not fit")
    assert [row["Method"] for row in rows] == list(predict_fit.METHODS)
    assert {row["Ranks × replicas"] for row in rows} == {"4 × 2 = 8"}
    losses = {row["Method"]: row["Reversal loses"] for row in rows}
    assert (losses["store"], losses["offload"], losses["reverse"]) == ("", "in size", "")
