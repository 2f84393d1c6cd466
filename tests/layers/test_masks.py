"""A packed mask comes back with the same bits, and is all that crosses a rank or waits in flight."""

import random

import pytest
import torch

from families import DECODER, build, check_model, own_loss
from reference import pipeline
from revpipe import make_reversible
from revpipe.layers.masks import packed
from revpipe.measure.memory import peak_bytes


@pytest.mark.parametrize("seed", range(20))
def test_a_drawn_mask_comes_back_from_a_small_code(seed):
    draw = random.Random(seed)
    length, dtype = (
        draw.randint(200, 300),
        draw.choice([torch.bool, torch.float32, torch.bfloat16, torch.int64]),
    )
    keys, queries = torch.arange(length), torch.arange(length - draw.choice([0, 9]))[:, None]
    ends = torch.tensor([draw.randint(1, length) for _ in range(3)])[:, None, None, None]
    document, window = draw.randint(5, length), draw.randint(5, length)
    mask = (
        (keys <= queries)
        & (keys < ends)
        & (keys // document == queries // document)
        & (queries - keys < window)
    )
    if dtype.is_floating_point:
        mask = torch.where(mask, draw.choice([0.0, -0.0]), draw.choice([-torch.inf, torch.finfo(dtype).min]))
    mask = mask.to(dtype)
    code = packed(mask)
    assert code.code.nbytes < 0.1 * mask.nbytes
    assert code.unpacked().view(torch.uint8).equal(mask.view(torch.uint8))


def test_relative_positions_are_packed_and_noise_is_not():
    relative = (torch.arange(50) - torch.arange(40)[:, None]) * torch.tensor([0.5, 3])[None, :, None, None]
    assert packed(relative).unpacked().equal(relative)
    assert packed(torch.zeros(40, 40)).unpacked().equal(torch.zeros(40, 40))
    assert packed(torch.rand(1, 1, 40, 40)) is None


def llama(reversible=False, **changes):
    model = build(("LlamaForCausalLM", {**DECODER, "hidden_size": 64, "use_cache": False}), **changes)
    return make_reversible(model) if reversible else model


def batches(length, size=2):
    tokens = torch.randint(3, 50, (size, length), generator=torch.Generator().manual_seed(0))
    full, positions = {"input_ids": tokens, "labels": tokens}, torch.arange(length).expand(size, -1)
    yield full
    yield full | {"attention_mask": (positions < length - 5).long()}
    yield full | {"position_ids": positions % 37}


def traffic(reversible, attention):
    pipe, sent = pipeline(llama(reversible, attn_implementation=attention), 2, loss_fn=own_loss), []
    pipe.step(next(batches(40)), None)
    for batch in batches(256):
        before = pipe.bytes_sent
        pipe.step(batch, None)
        sent.append(sum(pipe.mesh.gather(pipe.bytes_sent - before)))
    return sent


@pytest.mark.parametrize(("reversible", "attention"), [(False, "sdpa"), (True, "sdpa"), (False, "eager")])
def test_a_padded_or_packed_batch_sends_about_what_a_full_one_does(ranks, reversible, attention):
    hidden = 2 * 256 * 64 * 4
    full, *others = ranks(2).run(traffic, reversible, attention)[0]
    assert full < (6.6 if reversible else 2.6) * hidden  # the rotary tables are half of one
    assert max(others) < 1.1 * full


def right_with_masks():
    for policy, schedule in (("nested", "gpipe"), ("store", "zb-h1")):
        for batch in list(batches(48))[1:]:
            check_model(llama(), batch, None, own_loss, 2, activations=policy, schedule=(schedule, 1))
    check_model(llama(True), batch, None, own_loss, 2)


def test_gradients_with_a_packed_mask_are_those_of_the_models_own_forward(ranks):
    ranks(2).run(right_with_masks)


@pytest.mark.parametrize("reversible", [False, True])
def test_no_whole_mask_waits_with_a_microbatch_in_flight(reversible):
    def peak(microbatches):
        pipe = pipeline(
            llama(reversible, num_hidden_layers=1, hidden_size=8), microbatches, ("gpipe", 1), own_loss
        )
        pipe.step(padded := list(batches(1024, microbatches))[1], None)
        return peak_bytes(torch.device("cpu"), lambda: pipe.step(padded, None))

    assert peak(4) - peak(2) < 0.5 * 1024**2
