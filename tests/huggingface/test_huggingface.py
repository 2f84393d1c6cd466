"""Unmodified Hugging Face and peft models train as under their own forward, and load and save as usual."""

import copy
import json
import warnings

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from families import (
    DECODER,
    ENDS,
    FAMILIES,
    LABELS,
    QUIET,
    SIZES,
    WORDS,
    batch_for,
    build,
    check_model,
    on_logits,
    own_forward,
    own_loss,
    padded,
)
from reference import SCHEDULES, assert_same_bits, gradients, pipeline
from revpipe import ConfigError, RevpipeWarning, load_checkpoint, save_checkpoint

STILL = {"dropout": 0.0, "attention_dropout": 0.0}
# The mechanism was not built with these in mind.
OTHERS = {
    "opt": (
        "OPTForCausalLM",
        {**SIZES, **STILL, "ffn_dim": 24, "word_embed_proj_dim": 8, "vocab_size": WORDS},
    ),
    "gemma3": (
        "Gemma3ForCausalLM",
        {
            **DECODER,
            "head_dim": 4,
            "sliding_window": 3,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
        },
    ),
    "bloom": ("BloomForCausalLM", {"hidden_size": 16, "n_layer": 4, "n_head": 4, "vocab_size": WORDS}),
    "deberta": (
        "DebertaV2ForMaskedLM",
        {
            **SIZES,
            **QUIET,
            "vocab_size": WORDS,
            "relative_attention": True,
            "pos_att_type": ["c2p", "p2c"],
            "position_buckets": 4,
        },
    ),
    "mamba": (
        "MambaForCausalLM",
        {"hidden_size": 16, "num_hidden_layers": 4, "state_size": 4, "vocab_size": WORDS},
    ),
    "convnext": (
        "ConvNextForImageClassification",
        {
            "hidden_sizes": [4, 8, 8],
            "depths": [1, 2, 1],
            "num_stages": 3,
            "image_size": 16,
            "num_labels": LABELS,
        },
    ),
}
T5 = (
    "T5ForConditionalGeneration",
    {
        "d_model": 16,
        "d_kv": 4,
        "d_ff": 24,
        "num_layers": 2,
        "num_heads": 4,
        "vocab_size": WORDS,
        "dropout_rate": 0.0,
        "decoder_start_token_id": 0,
    },
)


def strictly(function, *args, **kwargs):
    with warnings.catch_warnings(action="error", category=RevpipeWarning):
        return function(*args, **kwargs)


def matches(family, **options):
    model = build(family)
    return gradients(strictly(check_model, model, *batch_for(model), **options))


@pytest.mark.parametrize("family", [*FAMILIES, *OTHERS])
def test_loss_and_gradients_are_those_of_the_models_own_forward(ranks, family):
    family = OTHERS.get(family, family)
    alone = matches(family, activations="store")
    for world, schedule in ((2, ("zb-h1", 1)), (3, ("1f1b", 1))):
        parts = ranks(world).run(matches, family, schedule=schedule)
        assert_same_bits({name: grad for part in parts for name, grad in part.items()}, alone)


def other_ways():
    for schedule in SCHEDULES:
        matches("llama", schedule=schedule)
    matches("gpt2", activations="auto", schedule=("auto", 1), memory_budget=1e8, sample=padded())
    inputs, labels = padded()
    check_model(
        build("llama"), inputs["input_ids"], labels, side={"attention_mask": inputs["attention_mask"]}
    )
    (model := build("llama")).gradient_checkpointing_enable()
    strictly(check_model, model, inputs, labels)
    # The model's own loss is a mean over another number of tokens in each microbatch.
    strictly(check_model, build("llama"), {**inputs, "labels": labels}, None, own_loss, schedule=("gpipe", 1))
    strictly(
        check_model,
        build(T5),
        {**inputs, "labels": labels},
        None,
        own_loss,
        blocks=["encoder.block", "decoder.block"],
    )


def test_every_schedule_the_planner_and_each_way_of_passing_a_batch_work(ranks):
    ranks(2).run(other_ways)


def on_all_states(output, labels):
    return on_logits(output, labels) + sum(state.square().mean() for state in output.hidden_states)


def collected_outputs():
    inputs, labels = padded()
    model, routed = build("mixtral"), {**inputs, "labels": labels, "output_router_logits": True}
    assert own_forward(model, routed, None, lambda output, _: output.aux_loss)[0] > 1
    strictly(check_model, model, routed, None, own_loss, microbatches=1)
    side = {"output_hidden_states": True}
    strictly(check_model, build("bert"), inputs, labels, on_all_states, microbatches=1, side=side)


def test_router_logits_and_hidden_states_are_collected_from_all_ranks(ranks):
    ranks(3).run(collected_outputs)


def predicted():
    model, (inputs, labels) = build("gpt2", resid_pdrop=0.5), padded()
    with torch.no_grad():
        expected = copy.deepcopy(model).eval()(**inputs)
    pipe = pipeline(model, 3, loss_fn=on_logits)
    torch.testing.assert_close(pipe.evaluate(inputs, labels), on_logits(expected, labels))
    if (found := pipe.predict(inputs)) is not None:
        torch.testing.assert_close(found.logits, expected.logits)


def test_evaluation_and_predictions_are_the_models_own(ranks):
    ranks(2).run(predicted)


def blank(folder, kind=None, **changes):
    config = hf.AutoConfig.from_pretrained(folder, **changes)
    with torch.device("meta"):
        return getattr(hf, kind or config.architectures[0])(config)


def trained(pipe, model, steps=range(2)):
    optimizer = torch.optim.SGD(pipe.parameters(), 0.1)
    for step in steps:
        inputs, labels = batch_for(model, seed=step)
        if pipe is model:
            on_logits(model(**inputs), labels).backward()
        else:
            pipe.step(inputs, labels)
        optimizer.step()
        optimizer.zero_grad()
    return pipe


def assert_same_outputs(found, expected):
    inputs = batch_for(expected)[0]
    torch.testing.assert_close(
        found.eval()(**inputs).logits, expected.eval()(**inputs).logits, rtol=1e-3, atol=1e-4
    )


def from_folder_to_folder(source, target):
    model = blank(source)
    pipe = strictly(pipeline, model, loss_fn=on_logits, weights=source)
    assert {parameter for parameter in model.parameters() if not parameter.is_meta} == set(pipe.parameters())
    strictly(trained(pipe, model).save_pretrained, target)


@pytest.mark.parametrize("family", FAMILIES)
def test_ranks_read_their_own_weights_and_write_what_from_pretrained_loads(ranks, tmp_path, family):
    model = build(family)
    model.save_pretrained(tmp_path / "source", max_shard_size="20KB" if family == "llama" else "1GB")
    (tmp_path / "target").mkdir()
    (tmp_path / "target/notes.txt").write_text("mine")
    model.save_pretrained(tmp_path / "target")  # an earlier save, in one file
    ranks(2).run(from_folder_to_folder, tmp_path / "source", tmp_path / "target")
    loaded, report = type(model).from_pretrained(tmp_path / "target", output_loading_info=True)
    assert not any(report.values())
    assert_same_outputs(loaded, trained(model, model))
    assert (tmp_path / "target/notes.txt").read_text() == "mine"
    stored = [
        {key for file in (tmp_path / name).glob("*.safetensors") for key in load_file(file)}
        for name in ("source", "target")
    ]
    assert stored[0] == stored[1]


def adapted(model):
    targets = ["q_proj", "v_proj"]
    return peft.get_peft_model(
        model, peft.LoraConfig("CAUSAL_LM", r=2, target_modules=targets, layers_to_transform=[1, 3])
    )


def with_lora(source, folder):
    model = adapted(blank(source))
    pipe = strictly(pipeline, model, loss_fn=on_logits, weights=source)
    pipe.save_pretrained(folder / "untrained")
    save_checkpoint(folder / "checkpoint", trained(pipe, model, range(1)))
    model = adapted(blank(source))
    pipe = pipeline(model, loss_fn=on_logits, weights=source, partition=[2, 4])
    load_checkpoint(folder / "checkpoint", pipe)
    strictly(trained(pipe, model, range(1, 3)).save_pretrained, folder / "trained")


def test_lora_starts_as_the_identity_trains_resumes_and_is_saved_as_an_adapter(ranks, tmp_path):
    base = build("llama")
    base.save_pretrained(tmp_path / "base")
    ranks(2).run(with_lora, tmp_path / "base", tmp_path)
    expected = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "untrained", is_trainable=True)
    assert_same_outputs(expected, base)
    found = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "trained")
    assert_same_outputs(found, trained(expected, expected, range(3)))
    assert len(load_file(tmp_path / "trained/adapter_model.safetensors")) == 8
    with pytest.raises(AssertionError):
        assert_same_outputs(found, base)


def used_afterwards(source):
    model, expected = blank(source), build("llama")
    pipeline(model, loss_fn=on_logits, weights=source)
    pipe = trained(strictly(pipeline, model, loss_fn=on_logits), model)
    state = pipe.full_state_dict()
    if state:  # the second Pipeline has kept the head tied
        torch.testing.assert_close(state, trained(expected, expected).state_dict())

    model = build("llama")
    state, inputs = trained(pipeline(model, loss_fn=on_logits), model).full_state_dict(), batch_for(model)[0]
    with pytest.raises(ConfigError, match="has only its own layers"):
        model.generate(**inputs, max_new_tokens=1)
    if state:
        model.load_state_dict(state)
        strictly(assert_same_outputs, model, expected)
        assert_same_outputs(copy.deepcopy(model), expected)


def test_a_model_can_be_used_again_once_it_has_all_its_trained_weights(ranks, tmp_path):
    build("llama").save_pretrained(tmp_path)
    ranks(2).run(used_afterwards, tmp_path)


def test_adapters_may_copy_a_tied_head_or_come_from_a_folder(tmp_path):
    base, config = build("llama"), peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    base.save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(blank(tmp_path / "base"), config)
    pipe = strictly(pipeline, model, loss_fn=on_logits, weights=tmp_path / "base")
    assert_same_outputs(model, base)
    trained(pipe, model.train()).save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(blank(tmp_path / "base"), tmp_path / "adapter")
    pipeline(again, weights=tmp_path / "base")
    again.load_adapter(tmp_path / "adapter", "default", is_trainable=True)
    assert_same_outputs(again, model)
    again = peft.PeftModel.from_pretrained(build("llama", 1), tmp_path / "adapter")
    strictly(pipeline, again, weights=tmp_path / "base")  # which must not overwrite the trained head
    assert_same_outputs(again, model)


def from_scratch(family):
    config = build(family).config
    with torch.device("meta"):
        model = getattr(hf, FAMILIES[family][0])(config)
    pipe = pipeline(model, loss_fn=on_logits)
    return pipe.full_state_dict(), pipe.evaluate(*batch_for(model))


@pytest.mark.parametrize("family", ["llama", "gpt2", "vit"])
def test_on_the_meta_device_it_is_initialised_as_its_constructor_would(ranks, family):
    (state, loss), model = ranks(2).run(from_scratch, family)[0], build(family)
    assert_same_bits(state, from_scratch(family)[0])
    for name, built in model.state_dict().items():
        torch.testing.assert_close(state[name].std(), built.std(), rtol=0.6, atol=0)
    model.load_state_dict(state)
    torch.testing.assert_close(loss, own_forward(model, *batch_for(model))[0])


def test_weights_of_another_model_or_in_a_broken_file_are_refused(tmp_path):
    folder = tmp_path / "bert"
    build("bert").save_pretrained(folder)
    for model, weights, message in (
        (blank(folder), tmp_path / "org/name", "snapshot_download"),
        (blank(folder), tmp_path, "neither model.safetensors"),
        (blank(folder, hidden_size=32), folder, r"is \(61, 32\) here, but it has \(61, 16\)"),
        (blank(folder, num_hidden_layers=5), folder, r"lacks bert\.encoder\.layer\.4"),
        (build("gpt2"), folder, "another model"),
    ):
        with pytest.raises(ConfigError, match=message):
            pipeline(model, weights=weights)
    with pytest.warns(RevpipeWarning) as caught:
        pipeline(blank(folder, "BertForSequenceClassification"), weights=folder)
    assert "lacks 4 tensors" in str(caught[0].message) and "does not use" in str(caught[1].message)
    state = load_file(folder / "model.safetensors")
    save_file(
        {key: state[key] for key in state if "word_embeddings" not in key}, tmp_path / "part.safetensors"
    )
    with pytest.raises(ConfigError, match=r"lacks bert\.embeddings\.word_embeddings"):
        pipeline(blank(folder), weights=tmp_path / "part.safetensors")
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(ConfigError, match="not a whole safetensors file"):
        pipeline(blank(folder), weights=folder)


def test_a_base_models_file_loads_into_a_model_with_a_head_and_in_another_type(tmp_path):
    """As GPT-2 is published: without the prefix, and without the tied head."""
    model = build("gpt2", vocab_size=2**17 + 3)  # its table is read in pieces
    save_file(
        {key: value.bfloat16() for key, value in model.transformer.state_dict().items()},
        tmp_path / "any.safetensors",
    )
    (tmp_path / "config.json").write_text(json.dumps(model.config.to_dict() | ENDS))
    pipe = strictly(pipeline, blank(tmp_path, "GPT2LMHeadModel"), weights=tmp_path)
    assert_same_bits(pipe.full_state_dict(), model.bfloat16().float().state_dict())
