"""What `selective`, `restart` and `reverse-stage` compute, keep and send."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from peaks import ROWS, peaks
from reference import (
    WIDTH,
    assert_same_bits,
    batch,
    check_step,
    classifier,
    gradients,
    pipeline,
)
from revpipe import StreamError, models


def gpt(name, depth=4, **options):
    torch.manual_seed(0)
    return models.build(models.architecture(name, depth=depth, width=32, tied=False, **options), (16,), 50)


def token_loss(logits, tokens):
    return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())


TOKENS = torch.randint(50, (8, 16), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", ["gpt-tiny", "revgpt-tiny"])
@pytest.mark.parametrize("autocast", [False, True])
def test_selective_gives_the_stored_bits_with_attention_and_dropout(name, autocast):
    found = []
    for policy in ("store", "selective"):
        pipe = pipeline(gpt(name, dropout=0.2), 2, ("gpipe", 1), token_loss, activations=policy)
        with torch.autocast("cpu", torch.bfloat16, autocast):
            pipe.step(TOKENS, TOKENS)
        found.append(gradients(pipe))
    assert_same_bits(*found)


def operations(policy):
    pipe = pipeline(classifier(), 1, ("gpipe", 1), activations=policy)
    pipe.step(*batch(8))
    with FlopCounterMode(display=False) as counter:
        pipe.step(*batch(8))
    return counter.get_total_flops()


def test_selective_repeats_no_product_and_lies_between_the_others_in_memory():
    assert operations("selective") == operations("store") < operations("checkpoint")
    stored, selective, checkpointed = (peaks(8, 1, mode=m) for m in ("store", "selective", "checkpoint"))
    assert checkpointed < selective < stored


class Overwriting(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, WIDTH), nn.Linear(WIDTH, 6)

    def forward(self, x):
        hidden = self.up(x)
        hidden[:, :3].mul_(2)
        return self.down(hidden.relu_()).tanh()


def test_a_product_that_is_overwritten_in_place_is_computed_again():
    torch.manual_seed(0)
    check_step(
        nn.Sequential(Overwriting(), Overwriting(), nn.Linear(6, 5)), *batch(8), activations="selective"
    )


def test_a_kept_product_does_not_hide_a_rerun_that_differs():
    noise = torch.Generator().manual_seed(0)

    class Noisy(Overwriting):
        def forward(self, x):
            return self.down(self.up(x + torch.rand(x.shape, generator=noise)).tanh())

    pipe = pipeline(nn.Sequential(Noisy(), nn.Linear(6, 5)), activations="selective")
    with pytest.raises(StreamError, match="rerun"):
        pipe.step(*batch(8))


def sent(name, **options):
    pipe = pipeline(gpt(name), 4, loss_fn=token_loss, **options)
    pipe.step(TOKENS, TOKENS)
    return sum(pipe.mesh.gather(pipe.bytes_sent))


def test_restart_sends_twice_an_ordinary_pipelines_bytes_in_memory_that_is_flat_in_depth(ranks):
    ordinary = 2 * TOKENS.numel() * 32 * 4  # an fp32 activation and its gradient
    assert ranks(2).run(sent, "gpt-tiny", activations="store")[0] == ordinary
    assert ranks(2).run(sent, "revgpt-tiny", activations="reverse")[0] == 3 * ordinary
    assert ranks(2).run(sent, "revgpt-tiny", activations="restart")[0] == 2 * ordinary
    shallow, deep = (ranks(2).run(peaks, blocks, 4, mode="restart", rows=ROWS // 4) for blocks in (4, 40))
    assert deep == pytest.approx(shallow, rel=0.05)


def test_reverse_stage_holds_one_microbatchs_graphs_however_many_are_in_flight(ranks):
    def first_rank(blocks, microbatches):
        return ranks(2).run(peaks, blocks, microbatches, ("gpipe", 1), "reverse-stage", rows=ROWS // 4)[0]

    assert first_rank(16, 2) > 2 * first_rank(4, 2)
    assert first_rank(16, 8) < 1.2 * first_rank(16, 2)


def checked(stream, policy):
    check_step(classifier(6, stream=stream), *batch(8), activations=policy)


@pytest.mark.parametrize("policy", ["restart", "reverse-stage"])
def test_stages_that_run_forward_again_work_on_a_float_stream(ranks, policy):
    ranks(3).run(checked, "fp32", policy)
