"""What would be wrong or would hang is an error on every rank, and names its cause."""

import time
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DeviceMesh, DTensor

from reference import WIDTH, batch, check_step, classifier, pipeline
from revpipe import ConfigError, DriftWarning, Plan, RankError, StreamError
from revpipe.distributed import control


class Sometimes(nn.Linear):
    def __init__(self, change):
        super().__init__(WIDTH, WIDTH)
        self.change = change

    def forward(self, x):
        return super().forward(self.change(x))


def wrong_branch(fault, mode):
    generator, model = torch.Generator(), classifier(fraction_bits=16)
    change, message = {
        "nan": (lambda x: x / 0, "gave NaN or inf; lower"),
        "overflow": (lambda x: x * 1e7, "overflows the exact stream.*fraction_bits='auto'"),
        "rerun": (
            lambda x: x + torch.rand(WIDTH, generator=generator),
            "gave other bits when rerun.*deterministic",
        ),
    }[fault]
    model[1][2].f = Sometimes(change)
    pipe = pipeline(model, activations=mode)
    with pytest.raises(StreamError, match=rf"1\.blocks\.2\.f {message}"):
        pipe.step(*batch(8))
    assert all(parameter.grad is None for parameter in pipe.parameters())
    model[1][2].f.change = lambda x: x
    assert pipe.step(*batch(8)).isfinite()


@pytest.mark.parametrize("mode", ["checkpoint", "reverse"])
@pytest.mark.parametrize("fault", ["nan", "overflow", "rerun"])
def test_a_wrong_branch_stops_the_step_on_all_ranks_and_leaves_no_gradient(ranks, fault, mode):
    ranks(3).run(wrong_branch, fault, mode)


def drifting():
    pipe = pipeline(classifier(48, stream="bf16"))
    with pytest.warns(DriftWarning):
        pipe.step(*batch(8))
    return pipe.drift


def test_all_ranks_report_a_float_streams_drift(ranks):
    first, second = ranks(2).run(drifting)
    assert first == second > 0.01


def bad_batches():
    rank, (x, y) = dist.get_rank(), batch(8)
    pipe = check_step(classifier(), x, y)
    for call, message in [
        (lambda: pipe.step(None, y), "rank 0 has the first stage"),
        (lambda: pipe.step(x, None), "rank 2 has the last stage"),
        (lambda: pipe.step(x, y[:5]), "inputs 8, targets 5"),
        (lambda: pipe.step(*batch(8 + rank)), "different batches"),
        (lambda: pipe.step(x, y, maks=x), "side input 'maks'"),
        (lambda: (pipe.evaluate if rank == 1 else pipe.step)(x, y), "rank 1 called evaluate"),
        (lambda: pipeline(classifier(4 + rank)), "ranks differ in model"),
        (lambda: pipeline(classifier(), 4 + rank), "ranks differ in microbatches"),
        (lambda: pipeline(classifier(1), schedule=("interleaved", 2)), "4 layers into 6 stages"),
        (lambda: pipeline(classifier(), data_parallel=2), "does not divide"),
        (lambda: pipeline(classifier(), partition=[5, 5]), "makes 2 stages"),
    ]:
        with pytest.raises(ConfigError, match=message):
            call()
    assert pipe.step(x if rank == 0 else None, y if rank == 2 else None).isfinite()


def test_bad_and_unequal_arguments_raise_on_all_ranks_and_break_nothing(ranks):
    ranks(3).run(bad_batches)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": ("1F1C", 1)}, "did you mean '1f1b'"),
        ({"schedule": ("gpipe", 2)}, "1 chunk a rank"),
        ({"microbatches": 0}, "num_microbatches must be"),
        ({"microbatches": 10**9}, "above the limit"),
        ({"activations": "keep"}, "unknown activations"),
        ({"timeout": -1}, "timeout must be"),
        ({"partition": "time"}, "needs sample"),
        ({"loss_fn": lambda output, target: output}, "as one number"),
        ({"loss_fn": nn.CrossEntropyLoss}, "is a class"),
        ({"plan": Plan("1f1b", 1, (0, 5, 10), ("store",) * 10)}, "pipeline of 2 ranks, but this one has 1"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ConfigError, match=message):
        pipeline(classifier(), **options).step(*batch(8))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model[1].register_forward_hook(print), "no forward or hooks"),
        (lambda model: model[1][0].register_forward_pre_hook(print), "no forward or hooks"),
        (lambda model: model.append(nn.LazyLinear(3)), "3.weight is lazy"),
    ],
)
def test_a_model_that_would_not_run_as_written_is_refused(change, message):
    change(model := classifier())
    with pytest.raises(ConfigError, match=message):
        pipeline(model)


def gathered(pairwise):
    """Items of one frame and of several, directly and by the collective that many ranks use."""
    with patch.object(control, "_MOST_RANKS_PAIRWISE", 3 if pairwise else 2):
        mesh = pipeline(classifier()).mesh
        return mesh.gather(mesh.rank), mesh.gather("x" * 1000 * mesh.rank)


@pytest.mark.parametrize("pairwise", [False, True])
def test_every_rank_gathers_every_ranks_item(ranks, pairwise):
    assert ranks(3).run(gathered, pairwise) == [([0, 1, 2], ["", "x" * 1000, "x" * 2000])] * 3


def misbehaving(how, where):
    def change(x):
        if how == "raise":
            raise KeyError("a bug")
        time.sleep(5)
        return x

    model = classifier()
    if where == "inside":
        model[1][1].g = Sometimes(change)
    pipe = pipeline(model, timeout=1 if how == "hang" else 60)
    if where == "outside" and dist.get_rank() == 1:
        change(None)
    with pytest.raises((RankError, KeyError)) as caught:
        pipe.step(*batch(2))
    with pytest.raises(RankError, match="closed after an earlier failure"):
        pipe.step(*batch(2))
    return str(caught.value)


@pytest.mark.parametrize(
    ("how", "where", "message"),
    [
        ("raise", "inside", "rank 1 failed: KeyError: 'a bug'"),
        ("hang", "inside", "rank 1 stopped answering"),
        ("hang", "outside", "rank 1 stopped answering"),
    ],
)
def test_the_rank_that_fails_or_hangs_is_named_by_the_others(ranks, how, where, message):
    first, _, last = ranks(3).run(misbehaving, how, where)
    assert first.startswith(message)
    assert last.startswith(message)


def sharded_weight():
    """A DTensor is no tensor that the ranks could average. The error is raised inside a collective."""
    model = classifier()
    pipe = pipeline(model, data_parallel=2)
    with pytest.raises((RuntimeError, RankError)) as caught, pipe.mesh.watchdog.waiting_for():
        weight = DTensor.from_local(model[0].weight, DeviceMesh("cpu", [0, 1]))
        weight + torch.ones(6) if dist.get_rank() else pipe.mesh.gather(None)
    return str(caught.value)


def test_an_error_in_the_midst_of_a_transfer_is_not_taken_for_a_lost_connection(ranks):
    for message in ranks(2).run(sharded_weight):
        assert "DTensor" in message
