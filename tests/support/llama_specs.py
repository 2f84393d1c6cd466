"""Hugging Face models as specs, for tests/experiments/test_specs.py."""

import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM

import revpipe
from own_specs import WORDS, padded, sentences
from revpipe.models.spec import ModelSpec


def llama(depth=2):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(
        vocab_size=WORDS, num_hidden_layers=depth, tie_word_embeddings=True, use_cache=False, **sizes
    )
    return LlamaForCausalLM(config)


def tokenised(samples):
    inputs, target = padded(samples)
    return {"input_ids": inputs["ids"], "attention_mask": inputs["mask"].long()}, target


def loss_fn(output, target):
    revpipe.log_metric("length", (target != -100).sum(1).float().mean())
    return F.cross_entropy(output.logits.flatten(0, 1), target.flatten())


def _spec(model, **more):
    data = {"data": sentences(8, 0), "test_data": sentences(21, 1), "collate_fn": tokenised}
    return ModelSpec(model=model, loss_fn=loss_fn, score="accuracy", blocks="model.layers", **data, **more)


def pretrained(settings):
    def model():
        with torch.device("meta"):
            return llama()

    return _spec(model, weights=settings.data_dir)


def from_scratch(settings):
    def model():
        plain = llama(settings.depth or 3)
        return plain if settings.ordinary else revpipe.make_reversible(plain, stream=settings.stream)

    return _spec(model)
