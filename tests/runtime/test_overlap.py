"""A stage reruns its last layer while the gradient is on its way, and transfers keep their one order."""

import time
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

from revpipe import Pipeline, ReversibleBlock, ReversibleSequence


def model(blocks):
    torch.manual_seed(0)
    body = ReversibleSequence([ReversibleBlock(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(blocks)])
    return nn.Sequential(nn.Linear(3, 8), body, nn.Linear(16, 2))


def step(network, microbatches, **options):
    pipe = Pipeline(network, loss_fn=nn.MSELoss(), num_microbatches=microbatches, **options)
    return lambda: pipe.step(torch.randn(microbatches, 3), torch.randn(microbatches, 2))


def rerun_seen_downstream(folder, activations):
    """The second stage holds its gradient back until the first has begun a second run of its last branch."""
    network, runs, seen = model(blocks=2), [], []
    first, second = network[1]

    def note_run(*_):
        runs.append(None)
        (folder / f"run{len(runs)}").touch()

    def hold_back(_):
        deadline = time.monotonic() + 60
        while not (folder / "run2").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        seen.append((folder / "run2").exists())

    first.g.register_forward_pre_hook(note_run)
    second.f.weight.register_hook(hold_back)
    step(network, 1, activations=activations, partition=[3, 3])()
    return len(runs), seen


@pytest.mark.parametrize("activations", ["checkpoint", "reverse"])
def test_the_first_rerun_does_not_wait_for_the_gradient(ranks, tmp_path, activations):
    assert ranks(2).run(rerun_seen_downstream, tmp_path, activations) == [(2, []), (0, [True])]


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
    ("schedule", "chunks", "links"), [("1f1b", 1, 1), ("gpipe", 1, 1), ("interleaved", 2, 3), ("zb-h1", 1, 1)]
)
def test_both_ends_post_their_transfers_in_one_order(ranks, schedule, chunks, links):
    first, second = ranks(2).run(transfers, schedule, chunks)
    assert first == second
    assert len(first) == 6 * 4 * links
