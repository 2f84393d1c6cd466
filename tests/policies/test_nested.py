"""What `nested` computes, keeps and repeats."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from families import build, padded
from reference import assert_same_bits, branch, merged, pipeline
from revpipe import StreamError
from revpipe.measure.memory import peak_bytes

ROWS, WIDTH = 1024, 8
HIDDEN = ROWS * WIDTH * 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = branch(dropout=0.1)

    def forward(self, x):
        return x.add_(self.body(x.clone()))


class Looping(nn.Module):
    """Between some of its blocks it changes the hidden state, in place or not."""

    def __init__(self, blocks):
        super().__init__()
        self.stem, self.blocks = nn.Linear(WIDTH, WIDTH), nn.ModuleList(Block() for _ in range(blocks))

    def forward(self, x):
        x = self.stem(x)
        for number, block in enumerate(self.blocks):
            x = block(x)
            x = x.mul_(0.9) if number == 2 else x * 0.8 if number == 5 else x
        return x


def stepped(kind, blocks, policy, microbatches=2, schedule="gpipe", frozen=0):
    torch.manual_seed(0)
    model = Looping(blocks) if kind == "own" else nn.Sequential(*(Block() for _ in range(blocks)))
    for parameter in list(model.parameters())[:frozen]:
        parameter.requires_grad_(False)
    data = torch.randn(microbatches * ROWS, WIDTH), torch.arange(microbatches * ROWS) % WIDTH
    pipe = pipeline(model, microbatches, (schedule, 1), activations=policy)
    pipe.step(*data)
    return pipe, lambda: pipe.step(*data)


def bits(*arguments, **options):
    return merged(stepped(*arguments, **options)[0])


@pytest.mark.parametrize("kind", ["own", "listed"])
@pytest.mark.parametrize("frozen", [0, 20])
def test_it_gives_the_bits_of_store(ranks, kind, frozen):
    stored = bits(kind, 11, "store", 4, frozen=frozen)
    assert_same_bits(bits(kind, 11, "nested", 4, "1f1b", frozen), stored)
    for schedule in ("1f1b", "zb-h1"):
        assert_same_bits(ranks(2).run(bits, kind, 11, "nested", 4, schedule, frozen)[0], stored)


def peak(*arguments):
    return peak_bytes(torch.device("cpu"), stepped(*arguments)[1])


def test_with_many_microbatches_in_flight_each_keeps_only_the_stages_input():
    def llama_peak(microbatches):
        inputs, labels = padded(2 * microbatches)
        pipe = pipeline(
            build("llama", hidden_size=64),
            microbatches,
            ("gpipe", 1),
            lambda o, _: o.loss,
            activations="nested",
        )
        pipe.step(inputs := {**inputs, "labels": labels}, None)
        return peak_bytes(torch.device("cpu"), lambda: pipe.step(inputs, None))

    assert peak("listed", 8, "nested", 16) - peak("listed", 8, "nested", 8) < 8 * 1.2 * HIDDEN
    assert peak("listed", 8, "checkpoint", 16) - peak("listed", 8, "checkpoint", 8) > 8 * 5 * HIDDEN
    hidden = 2 * 9 * 64 * 4  # the last layer keeps its gradient, and the first its rotary tables
    assert llama_peak(12) - llama_peak(6) < 6 * 2.6 * hidden


@pytest.mark.parametrize("kind", ["own", "listed"])
def test_a_deep_stage_holds_far_less_than_checkpoints_for_one_more_forward_pass(kind):
    def flops(step):
        with FlopCounterMode(display=False) as counter:
            step()
        return counter.get_total_flops()

    assert peak(kind, 64, "nested") < 0.4 * peak(kind, 64, "checkpoint")
    counts = {}
    for policy in ("store", "checkpoint", "nested"):
        counts[policy] = flops(stepped(kind, 16, policy)[1])
    assert counts["checkpoint"] < counts["nested"] < counts["checkpoint"] + counts["store"] / 3


def test_a_layer_that_differs_when_it_is_run_for_the_next_ones_input_is_refused():
    noise = torch.Generator().manual_seed(0)

    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x.tanh()) + torch.rand(len(x), 1, generator=noise)

    model = nn.Sequential(Noisy(WIDTH, WIDTH), *(Block() for _ in range(3)))
    with pytest.raises(StreamError, match="rerun"):
        pipeline(model, 4, ("gpipe", 1), activations="nested").step(torch.randn(8, WIDTH), torch.arange(8))
