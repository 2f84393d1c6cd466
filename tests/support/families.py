"""Small Hugging Face models, and the reference: their own forward under plain autograd."""

import copy

import torch
import torch.nn.functional as F
import transformers as hf

from reference import assert_matches, gradients, pipeline

WORDS, LENGTH, LABELS = 61, 9, 3
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 4, "num_attention_heads": 4}
DECODER = {**SIZES, "vocab_size": WORDS, "num_key_value_heads": 2, "pad_token_id": 0}
QUIET = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
ENDS = {"bos_token_id": 1, "eos_token_id": 2}
FAMILIES = {
    "llama": ("LlamaForCausalLM", {**DECODER, "tie_word_embeddings": True}),
    "gpt2": (
        "GPT2LMHeadModel",
        {"n_embd": 16, "n_layer": 4, "n_head": 4, "vocab_size": WORDS, **ENDS}
        | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    ),
    "bert": ("BertForMaskedLM", {**SIZES, **QUIET, "vocab_size": WORDS}),
    "vit": ("ViTForImageClassification", {**SIZES, "image_size": 8, "patch_size": 4, "num_labels": LABELS}),
    "mixtral": ("MixtralForCausalLM", {**DECODER, "num_local_experts": 4, "router_aux_loss_coef": 0.5}),
}


def build(family, seed=0, **changes):
    name, settings = FAMILIES[family] if isinstance(family, str) else family
    kind = getattr(hf, name)
    torch.manual_seed(seed)
    return kind(kind.config_class(**{"initializer_range": 0.2, **settings, **changes}))


def padded(size=7, seed=1):
    """What a tokenizer gives, and labels that ignore the padding."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, LENGTH + 1, (size, 1), generator=generator)
    lengths[-2:] = LENGTH  # a microbatch without padding takes another way through forward
    mask = (torch.arange(LENGTH) < lengths).long()
    tokens = torch.randint(3, WORDS, (size, LENGTH), generator=generator) * mask
    return hf.BatchEncoding({"input_ids": tokens, "attention_mask": mask}), tokens.where(mask == 1, -100)


def batch_for(model, size=7, seed=1):
    if model.main_input_name != "pixel_values":
        return padded(size, seed)
    generator, side = torch.Generator().manual_seed(seed), getattr(model.config, "image_size", 32)
    images = torch.randn(size, 3, side, side, generator=generator)
    return {"pixel_values": images}, torch.randint(LABELS, (size,), generator=generator)


def on_logits(output, labels):
    return F.cross_entropy(output.logits.flatten(0, -2), labels.flatten())


def own_loss(output, _):
    return output.loss


def own_forward(model, inputs, targets, loss_fn=on_logits, **side):
    twin = copy.deepcopy(model)
    output = twin(inputs, **side) if isinstance(inputs, torch.Tensor) else twin(**inputs, **side)
    loss = loss_fn(output, targets)
    loss.backward()
    return loss.detach(), gradients(twin)


def check_model(model, inputs, targets, loss_fn=on_logits, microbatches=3, side=None, **options):
    """Twice, since later steps send less than the first."""
    loss, expected = own_forward(model, inputs, targets, loss_fn, **side or {})
    pipe = pipeline(model, microbatches, loss_fn=loss_fn, **options)
    for _ in range(2):
        pipe.zero_grad()
        torch.testing.assert_close(pipe.step(inputs, targets, **side or {}), loss, rtol=1e-5, atol=1e-5)
        assert_matches(pipe, expected, 5e-5)
    return pipe
