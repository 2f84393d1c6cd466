"""Families that do all sorts of things to their logits train without ever holding them whole."""

import peft
import pytest
import torch

from families import DECODER, ENDS, QUIET, SIZES, build, check_model, own_loss
from reference import slow
from revpipe.measure.memory import peak_bytes

WORDS, LENGTH = 49_152, 384
LARGE = {**DECODER, **ENDS, "vocab_size": WORDS, "num_hidden_layers": 2}
ENCODER = {**SIZES, **QUIET, "vocab_size": WORDS, "num_hidden_layers": 2}
FAMILIES = {
    "gemma2": (
        "Gemma2ForCausalLM",
        {**LARGE, "head_dim": 4, "final_logit_softcapping": 3.0, "sliding_window": 40},
    ),
    "cohere": ("CohereForCausalLM", {**LARGE, "logit_scale": 0.3}),
    "granite": ("GraniteForCausalLM", {**LARGE, "logits_scaling": 4.0, "embedding_multiplier": 2.0}),
    "phi": ("PhiForCausalLM", {**LARGE, "hidden_size": 32}),
    "qwen3-moe": (
        "Qwen3MoeForCausalLM",
        {**LARGE, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    ),
    "falcon": ("FalconForCausalLM", {**ENCODER, "alibi": True}),
    "gpt-neox": ("GPTNeoXForCausalLM", {**LARGE, "hidden_size": 64}),
    "bloom": ("BloomForCausalLM", {"hidden_size": 16, "n_layer": 2, "n_head": 2, "vocab_size": WORDS}),
    "mamba": (
        "MambaForCausalLM",
        {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 2, "vocab_size": WORDS},
    ),
    "bert": ("BertForMaskedLM", ENCODER),
    "deberta": ("DebertaV2ForMaskedLM", {**ENCODER, "legacy": False, "relative_attention": True}),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2, "vocab_size": WORDS}
        | {"dropout_rate": 0.0, "decoder_start_token_id": 0},
    ),
    "adapted head": ("LlamaForCausalLM", LARGE),
}


def share_of_the_logits(name):
    model = build(FAMILIES[name])
    if name == "adapted head":
        adapter = peft.LoraConfig(
            "CAUSAL_LM", r=2, target_modules=["q_proj", "lm_head"], init_lora_weights=False
        )
        model = peft.get_peft_model(model, adapter)
    tokens = torch.randint(3, WORDS, (2, LENGTH), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [300]])).long()
    inputs = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.where(mask == 1, -100)}
    blocks = ["encoder.block", "decoder.block"] if name == "t5" else None
    pipe = check_model(model, inputs, None, own_loss, microbatches=2, blocks=blocks)
    return peak_bytes(torch.device("cpu"), lambda: pipe.step(inputs, None)) / (4 * LENGTH * WORDS)


@pytest.mark.parametrize("name", ["gemma2", *slow(*list(FAMILIES)[1:])])
def test_loss_and_gradients_are_its_own_in_less_memory_than_the_logits_take(ranks, name):
    assert max(ranks(2).run(share_of_the_logits, name)) < 0.8  # its own forward takes three times their size
