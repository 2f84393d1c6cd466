"""Offloading, lazy logits, packed masks, tiles and the free memory, on a GPU."""

from unittest import mock

import pytest
import torch
import transformers as hf
from torch import nn

from families import own_forward, own_loss
from gpus import NEEDS_A_GPU
from reference import assert_matches, assert_same_bits, gradients, pipeline
from revpipe import ChunkedCrossEntropy
from revpipe.measure.memory import peak_bytes

pytestmark = NEEDS_A_GPU
ROWS, WIDTH = 512, 64


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Dropout(0.1))

    def forward(self, x):
        return x + self.body(x)


def stepped(blocks, policy, **options):
    torch.manual_seed(0)
    model, data = (
        nn.Sequential(*(Block() for _ in range(blocks))),
        (torch.randn(2 * ROWS, WIDTH), torch.arange(2 * ROWS) % 5),
    )
    pipe = pipeline(model, 2, ("gpipe", 1), activations=policy, device="cuda", sample=data, **options)
    pipe.step(*data)
    return pipe, peak_bytes(pipe.device, lambda: pipe.step(*data))


def test_offload_has_the_bits_of_store_and_holds_no_more_for_a_deeper_model():
    (offloaded, deep), (_, shallow) = stepped(24, "offload"), stepped(4, "offload")
    assert_same_bits(gradients(offloaded), gradients(stepped(24, "store")[0]))
    assert deep < 1.1 * shallow < 0.4 * stepped(24, "checkpoint")[1]


def test_the_planner_offloads_if_nothing_else_fits_and_the_host_has_room():
    budget = round(1.2 * stepped(4, "offload")[1])
    pipe, peak = stepped(24, "auto", memory_budget=budget)
    assert "offload" in pipe.plan.activations
    assert peak <= budget
    no_room = mock.patch("revpipe.plan.planning.host_memory_for_offloading", return_value=0)
    with no_room, pytest.raises(ValueError, match="cannot be met"):
        stepped(24, "auto", memory_budget=budget)


def test_auto_without_a_budget_takes_what_is_free():
    roomy, stored = stepped(24, "auto")
    assert roomy.plan.activations.count("store") > 20
    with mock.patch("torch.cuda.mem_get_info", return_value=(0.7 * stored, 2**34)):
        pipe, peak = stepped(24, "auto")
    assert peak + 4 * sum(parameter.nbytes for parameter in pipe.parameters()) <= 0.7 * stored


def test_a_padded_llama_with_a_large_vocabulary_matches_its_own_forward_in_tiles():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=2**14, tie_word_embeddings=True, **sizes))
    tokens, mask = torch.randint(100, (2, 64)), (torch.arange(64) < torch.tensor([[50], [60]])).long()
    inputs = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.where(mask == 1, -100)}
    loss, expected = own_forward(model, inputs, None, own_loss)
    plan = pipeline(model, 2, loss_fn=own_loss, activations="offload").plan
    plan = type(plan)(**vars(plan) | {"tiled": ("model.layers.1.mlp",)})
    pipe = pipeline(model, 2, loss_fn=own_loss, plan=plan, device="cuda")
    torch.testing.assert_close(pipe.step(inputs, None), loss)
    assert_matches(pipe, expected, 2e-3)


@pytest.mark.parametrize(
    ("tokens", "classes", "rows"), [(None, 256, 3000), (None, 2**14, 1024), (500, 256, 500)]
)
def test_a_chunked_loss_takes_more_positions_of_a_small_vocabulary_unless_it_is_told(tokens, classes, rows):
    torch.manual_seed(0)
    head, hidden, seen = nn.Linear(4, classes).cuda(), torch.randn(3000, 4).cuda(), []
    target = torch.randint(classes, (3000,)).cuda()
    expected = nn.functional.cross_entropy(head(hidden), target)
    head.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    torch.testing.assert_close(ChunkedCrossEntropy(tokens).with_head(head, hidden, target), expected)
    assert max(seen) == rows
    with torch.autocast("cuda", torch.bfloat16):
        loss = ChunkedCrossEntropy(tokens).with_head(head, hidden, target)
    found, wanted = (torch.autograd.grad(own, head.weight) for own in (loss, expected))
    torch.testing.assert_close(found, wanted, rtol=0.05, atol=1e-4)
