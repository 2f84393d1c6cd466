"""What a pipeline tells its user: where an error was raised, and how it is cut."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from families import build, own_loss, padded
from reference import pipeline
from revpipe import RankError, ReversibleBlock, ReversibleSequence


class Fragile(nn.Linear):
    """It fails on the third microbatch, which alone has one sample."""

    def __init__(self, in_backward):
        super().__init__(4, 4)
        self.in_backward = in_backward

    def forward(self, x):
        y = super().forward(x)
        if len(x) == 1 and self.in_backward:
            y.register_hook(lambda grad: 1 / 0)
        return y if len(x) > 1 or self.in_backward else 1 / 0


def failing(in_backward, schedule, policy):
    blocks = [
        ReversibleBlock(nn.Linear(4, 4), Fragile(in_backward) if n else nn.Linear(4, 4)) for n in (0, 1)
    ]
    model = nn.Sequential(nn.Linear(4, 4), ReversibleSequence(blocks), nn.Linear(8, 2))
    pipe = pipeline(model, 3, (schedule, 1), activations=policy, partition=[2, 4])
    direction = "backward" if in_backward else "forward"
    place = (
        rf"in layer 1\.blocks\.1\.g\W+in the {direction} pass of microbatch 2, which has the samples \[4:5\]"
    )
    with pytest.raises(ZeroDivisionError if dist.get_rank() else RankError, match=place):
        pipe.step(torch.randn(5, 4), torch.arange(5) % 2)


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize(("schedule", "policy"), [("1f1b", "reverse"), ("zb-h1", "store")])
def test_an_error_keeps_its_class_and_names_its_layer_and_microbatch_on_every_rank(
    ranks, in_backward, schedule, policy
):
    ranks(2).run(failing, in_backward, schedule, policy)


def test_so_does_one_in_a_models_own_forward():
    inputs, labels = padded(4)
    pipe = pipeline(model := build("llama"), 2, loss_fn=own_loss, loss_weight=len)
    for name, layer in (("input_ids", r"\(before model.layers\)"), ("labels", r"\(after model.layers\)")):
        batch = {**inputs, "labels": labels} | {name: labels.clamp(min=0).index_fill(0, torch.tensor(3), 999)}
        with pytest.raises(IndexError, match=rf"in layer {layer}\W+in the forward pass of microbatch 1"):
            pipe.step(batch, labels)
    model.model.layers[2].mlp.act_fn.forward = lambda x: 1 / 0
    with pytest.raises(ZeroDivisionError, match=r"in layer model\.layers\.2\W"):
        pipe.step(inputs, labels)


def printed():
    table, head = nn.Embedding(10, 4), nn.Linear(4, 10, bias=False)
    head.weight = table.weight
    with torch.device("meta"):
        body = [nn.Linear(4, 4).requires_grad_(n > 0) for n in range(3)]
    pipe = pipeline(nn.Sequential(table, *body, head), activations="store", partition=[3, 2], data_parallel=2)
    return str(pipe) if dist.get_rank() == 1 else None  # it waits for no other rank


def test_printing_shows_the_cut_the_policies_and_each_ranks_share(ranks):
    assert ranks(4).run(printed)[1].splitlines() == [
        "Pipeline on 2 replicas × 2 ranks: 1f1b, 4 microbatches",
        "  rank 0: 80 parameters (80%, 0.3 KiB), 60 trained",
        "    stage 0: 0 to 2; 3 store",
        "  rank 1: 60 parameters (60%, 0.2 KiB), 60 trained",
        "    stage 1: 3 to 4; 2 store",
        "  on several ranks: 0.weight",
    ]
