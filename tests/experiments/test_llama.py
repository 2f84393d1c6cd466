"""The built-in Llama, and the two measures that the figures `context` and `scaling` rest on."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM

from launching import rows, run_here, summary
from revpipe import ConfigError, models
from revpipe.experiments.parsing import settings_from

NAMES = {
    "embedding": "model.embed_tokens",
    "body": "model.layers",
    "f.norm": "input_layernorm",
    "g.norm": "post_attention_layernorm",
    **{f"f.{name}": f"self_attn.{name[0]}_proj" for name in ("query", "key", "value", "out")},
    **{f"g.{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    "head.norm": "model.norm",
    "head.logits": "lm_head",
}


def name_in_transformers(name):
    for ours, theirs in NAMES.items():
        name = name.replace(ours, theirs)
    return name


@pytest.mark.parametrize(("name", "keys"), [("llama-tiny", 8), ("llama-8b", 2), ("llama-70b", 1)])
def test_it_has_the_logits_and_gradients_of_transformers_llama(name, keys):
    torch.manual_seed(0)
    ours = models.build(models.architecture(name, depth=2, width=32, heads=8, tied=False), (12,), 50)
    sizes = {"hidden_size": 32, "intermediate_size": 112, "num_hidden_layers": 2, "num_attention_heads": 8}
    config = LlamaConfig(vocab_size=50, num_key_value_heads=keys, rope_theta=5e5, rms_norm_eps=1e-5, **sizes)
    theirs = LlamaForCausalLM(config)
    theirs.load_state_dict({name_in_transformers(key): value for key, value in ours.state_dict().items()})
    tokens = torch.randint(50, (3, 12))
    logits = ours(tokens), theirs(tokens).logits
    torch.testing.assert_close(*logits)
    for own in logits:
        F.cross_entropy(own.flatten(0, 1), tokens.flatten()).backward()
    for key, parameter in ours.named_parameters():
        torch.testing.assert_close(parameter.grad, theirs.get_parameter(name_in_transformers(key)).grad)


def test_the_large_llamas_keep_their_own_head_on_the_command_line():
    tied = {name: settings_from({"model": name}).architecture.tied for name in ("revllama-s", "revllama-8b")}
    assert tied == {"revllama-s": True, "revllama-8b": False}


@pytest.fixture
def llama(tmp_path):
    np.save(tmp_path / "tokens.npy", np.random.default_rng(0).integers(500, size=20_000))
    sizes = {"depth": 4, "width": 16, "heads": 1, "tied": False, "loss_chunk": 16, "partition": "even"}
    data = {"dataset": "tokens", "data_dir": tmp_path / "tokens.npy", "context": 32}
    return {"exp_mode": "profiling", "microbatch_size": 1, "num_microbatches": 2, **sizes, **data}


@pytest.mark.parametrize(
    "method",
    [{"model": "revllama-tiny"}, {"model": "llama-tiny", "engine": "torch", "activations": "nested"}],
)
def test_a_run_at_the_longest_context_fits_and_a_longer_one_does_not(ranks, tmp_path, llama, method):
    budget, options = 2**20, llama | method
    ranks(2).run(run_here, out=tmp_path / "search", measure="context", context_budget=budget, **options)
    longest, totals = summary(tmp_path / "search")["longest_context"], []
    for context in (longest, int(1.04 * longest) + 1):
        out = tmp_path / str(context)
        ranks(2).run(run_here, out=out, measure="memory", **options | {"context": context})
        totals.append(max(np.add(summary(out)["peak_activation_bytes"], summary(out)["state_bytes"])))
    assert totals[0] == summary(tmp_path / "search")["total_bytes_at_longest"]
    assert totals[0] <= budget < totals[1]


def test_weights_that_fill_the_budget_leave_no_context(tmp_path, llama):
    run_here(out=tmp_path / "run", model="revllama-tiny", measure="context", context_budget="100KiB", **llama)
    assert summary(tmp_path / "run")["longest_context"] == 0


def test_an_emulated_run_waits_as_it_says_and_has_the_real_models_memory(tmp_path, monkeypatch):
    options = {
        "exp_mode": "profiling",
        "depth": 3,
        "width": 16,
        "heads": 1,
        "batch_size": 4,
        "num_microbatches": 2,
    }
    run_here(out=tmp_path / "real", measure="memory", **options)
    waited = []
    monkeypatch.setattr(
        "revpipe.experiments.emulation.Wait.__call__", lambda self, *_: waited.append(self.seconds)
    )
    run_here(out=tmp_path / "emulated", measure="memory,time", emulate=0.5, steps=2, **options)
    found = summary(tmp_path / "emulated")
    assert found["peak_activation_bytes"] == pytest.approx(
        summary(tmp_path / "real")["peak_activation_bytes"], rel=0.01
    )
    # Each of 6 branches runs forward twice, and has two halves of a backward pass.
    assert found["waits"] == [{"F": 3.0, "B": 9.0, "I": 6.0, "W": 3.0}]
    assert sum(waited) == 12.0 * 2 * len(rows(tmp_path / "emulated"))
    assert json.loads((tmp_path / "emulated/run.json").read_text())["settings"]["emulate"] == 0.5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "gpt-tiny", "measure": "context", "context_budget": "1GiB"}, "needs a built-in Llama"),
        ({"model": "llama-tiny", "measure": "context"}, "needs --context-budget"),
        ({"model": "llama-8b", "heads": 2}, "groups of 4"),
        ({"model": "llama-tiny", "width": 6}, "even width"),
        ({"emulate": 0.1, "exp_mode": "training"}, "needs profiling"),
        ({"emulate": 0.1, "model": "revnet-tiny"}, "needs a built-in transformer"),
        ({"emulate": 0.1, "activations": "auto"}, "needs activations store or reverse"),
        ({"emulate": 0.1, "measure": "trace"}, "needs measures among"),
    ],
)
def test_what_cannot_be_measured_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        settings_from({"exp_mode": "profiling", **settings}).resolved(1)
