"""A rank computes while its messages are on their way, and transfers keep their one order."""

import operator
import random
import time
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

from reference import ALL_SCHEDULES, Apply, assert_matches, batch, classifier, pipeline, reference
from revpipe import Pipeline, Plan, ReversibleBlock, ReversibleSequence
from revpipe.distributed.frames import Incoming
from revpipe.measure.memory import peak_bytes
from revpipe.schedule.pace import Pace


def model(blocks):
    torch.manual_seed(0)
    body = ReversibleSequence([ReversibleBlock(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(blocks)])
    return nn.Sequential(nn.Linear(3, 8), body, nn.Linear(16, 2))


def step(network, microbatches, **options):
    pipe = Pipeline(network, loss_fn=nn.MSELoss(), num_microbatches=microbatches, **options)
    return lambda: pipe.step(torch.randn(microbatches, 3), torch.randn(microbatches, 2))


def appears(file):
    deadline = time.monotonic() + 30
    while not file.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    return file.exists()


def rerun_seen_downstream(folder, activations):
    """The second stage holds its gradient back until the first has begun a second run of its last branch."""
    network, runs, seen = model(blocks=2), [], []
    first, second = network[1]

    def note_run(*_):
        runs.append(None)
        (folder / f"run{len(runs)}").touch()

    def hold_back(_):
        seen.append(appears(folder / "run2"))

    first.g.register_forward_pre_hook(note_run)
    second.f.weight.register_hook(hold_back)
    step(network, 1, activations=activations, partition=[3, 3])()
    return len(runs), seen


@pytest.mark.parametrize("activations", ["checkpoint", "reverse"])
def test_the_first_rerun_does_not_wait_for_the_gradient(ranks, tmp_path, activations):
    assert ranks(2).run(rerun_seen_downstream, tmp_path, activations) == [(2, []), (0, [True])]


def late_header(folder):
    """The program receives microbatch 1 before the second stage's pass on 0, but it is made within that pass.

    The first stage can release it, and so begin its fourth pass, only once that receive is posted.
    """
    runs, seen = [], []

    def first_stage(x):
        runs.append(None)
        (folder / f"pass{len(runs)}").touch()
        if len(runs) == 2:
            seen.append(appears(folder / "begun"))
        return x

    def second_stage(x, file):
        if len(seen) < 2:
            (folder / "begun").touch()
            seen.append(appears(folder / file))
            time.sleep(0.2)  # for the header's way
        return x

    waiting = [Apply(partial(second_stage, file=file)) for file in ("pass3", "pass4")]
    network = nn.Sequential(nn.Linear(3, 8), Apply(first_stage), *waiting, nn.Linear(8, 2))
    plan = Plan("gpipe", 1, (0, 2, 5), ("store",) * 5, pace=Pace.estimated([(2, 0), (3, 0)]))
    step(network, 4, plan=plan)()
    return seen


def test_a_rank_computes_until_a_header_comes_and_then_posts_the_receive_between_layers(ranks, tmp_path):
    assert ranks(2).run(late_header, tmp_path) == [[True], [True, True]]


def changing_shapes(seed):
    """Every microbatch has another size, and the plan's pace has nothing to do with the real one."""
    rng = random.Random(seed)
    name, chunks = rng.choice([("tapered-v", 2), ("tapered-v", 3), ("eager-1f1b", 1), ("interleaved", 2)])
    sizes = [rng.randint(1, 4) for _ in range(14)]
    network, (x, y) = classifier(5), batch(sum(sizes))
    loss, expected = reference(network, x, y)
    usual = pipeline(classifier(5), 14, (name, chunks)).plan
    pace = Pace.estimated([(rng.choice([1, 2, 9]), 0) for _ in usual.bounds[1:]], rng.randrange(2))
    pipe = pipeline(network, 14, plan=replace(usual, pace=pace))
    torch.testing.assert_close(
        pipe.step(list(x.split(sizes)), list(y.split(sizes))), loss, rtol=1e-4, atol=1e-4
    )
    assert_matches(pipe, expected)


@pytest.mark.parametrize("seed", range(6))
def test_shapes_may_change_at_every_microbatch_at_any_pace(ranks, seed):
    ranks(3).run(changing_shapes, seed)


def peaks_with_early_and_late_headers(schedule, seed):
    """A rank either waits for each header as soon as it expects it, or sees none until it has to."""
    rng, (x, y), peaks = random.Random(seed), batch(6 * 256), []
    usual = pipeline(classifier(6), 6, schedule).plan
    pace = Pace.estimated([(rng.choice([1, 2, 9]), 0) for _ in usual.bounds[1:]], rng.choice([0, 0.1, 2]))
    pipe = pipeline(classifier(6), 6, plan=replace(usual, pace=pace))
    pipe.step(x, y)
    for early in (True, False):
        with patch.object(Incoming, "has_come", return_value=early):
            peaks.append(peak_bytes(torch.device("cpu"), lambda: pipe.step(x, y)))
    return peaks


@pytest.mark.parametrize("schedule", ALL_SCHEDULES, ids=lambda schedule: schedule[0])
def test_the_peak_does_not_depend_on_when_headers_come(ranks, schedule):
    # Under `looped-bfs`, a rank can reach its peak before the first header from one of the stages.
    agree = operator.le if schedule[0] == "looped-bfs" else operator.eq
    for seed in range(3):
        for early, late in ranks(3).run(peaks_with_early_and_late_headers, schedule, seed):
            assert agree(late, early), f"seed {seed}: {late} bytes with late headers, {early} with early ones"


def transfers(schedule, chunks):
    """This rank's tensors as (sender, bytes), in the order in which it posts them. Headers have a tag."""
    run, posted = step(model(blocks=4), 4, schedule=schedule, chunks_per_rank=chunks), []

    def noting(operation, sends):
        def noted(tensor, peer, group, *tag):
            if not tag:
                posted.append((dist.get_rank() if sends else peer, tensor.nbytes))
            return operation(tensor, peer, group, *tag)

        return noted

    with patch.multiple(dist, isend=noting(dist.isend, True), irecv=noting(dist.irecv, False)):
        run()
    return posted


@pytest.mark.parametrize(
    ("schedule", "chunks", "links"),
    [("1f1b", 1, 1), ("gpipe", 1, 1), ("interleaved", 2, 3), ("zb-h1", 1, 1), ("tapered-v", 2, 2)],
)
def test_both_ends_post_their_transfers_in_one_order(ranks, schedule, chunks, links):
    first, second = ranks(2).run(transfers, schedule, chunks)
    assert first == second
    assert len(first) == 6 * 4 * links
