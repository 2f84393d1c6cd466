"""A reversible model's folder, as someone who has only transformers loads it."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers as hf

import llama_specs
import own_specs
from families import DECODER, FAMILIES, SIZES, WORDS, batch_for, build, on_logits, own_loss, padded
from launching import ROOT, environment, run_here, summary
from reference import gradients, pipeline
from revpipe import ConfigError, make_reversible
from revpipe.cli import export

LOAD = hf.AutoModelForCausalLM.from_pretrained
KINDS = {
    **FAMILIES,
    "gemma3": ("Gemma3ForCausalLM", {**DECODER, "head_dim": 4, "sliding_window": 4}),
    "neox": ("GPTNeoXForCausalLM", {**SIZES, "vocab_size": WORDS}),  # its files name the head otherwise
    "bloom": ("BloomForCausalLM", {"hidden_size": 16, "n_layer": 4, "n_head": 4, "vocab_size": WORDS}),
}
AUTO = {"bert": hf.AutoModelForMaskedLM, "vit": hf.AutoModelForImageClassification}


@pytest.fixture(autouse=True)
def modules_in_a_temporary_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.getbasetemp() / "modules"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder))


def piped(model, **options):
    return pipeline(model, 2, loss_fn=on_logits, **options)


def saved(folder, kind="llama", **options):
    """Train a little, save, and return a held-out loss and some greedy tokens."""
    pipe = piped(model := make_reversible(build(KINDS[kind]), **options))
    pipe.step(*batch_for(model))
    torch.optim.AdamW(pipe.parameters(), lr=0.01).step()
    pipe.save_pretrained(folder)
    tokens = pipe.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=6).tolist() if kind not in AUTO else None
    return pipe.evaluate(*batch_for(model, seed=2)).item(), tokens


def loss_of(model):
    inputs, labels = batch_for(model, seed=2)
    return on_logits(model(**inputs), labels)


COLLEAGUE = """
import json, sys
sys.modules.update(revpipe=None, peft=None, accelerate=None)  # so they cannot be imported
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("folder", trust_remote_code=True)
loss, lengths = model(**torch.load("batch.pt")).logits, []
model.model.layers[-1].register_forward_pre_hook(lambda block, args: lengths.append(args[0].shape[1]))
torch.save((loss, model.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=6).tolist(), lengths), "found.pt")
"""


def test_without_revpipe_it_has_the_pipelines_loss_and_generates_with_a_cache(ranks, tmp_path):
    loss, tokens = ranks(2).run(saved, tmp_path / "folder")[0]
    inputs, labels = padded(seed=2)
    torch.save(dict(inputs), tmp_path / "batch.pt")
    variables = environment() | {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", COLLEAGUE], check=True, cwd=tmp_path, env=variables)
    logits, generated, lengths = torch.load(tmp_path / "found.pt")
    assert torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()).item() == pytest.approx(
        loss, abs=1e-4
    )
    assert (generated, lengths) == (tokens, [3, 1, 1, 1, 1, 1])


@pytest.mark.parametrize("kind", KINDS)
def test_each_family_loads_with_the_flag_and_is_refused_without_it(tmp_path, kind):
    (loss, tokens), auto = saved(tmp_path, kind), AUTO.get(kind, hf.AutoModelForCausalLM)
    model, report = auto.from_pretrained(tmp_path, trust_remote_code=True, output_loading_info=True)
    assert not any(report.values())
    assert loss_of(model).item() == pytest.approx(loss, abs=1e-4)
    assert tokens is None or model.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=6).tolist() == tokens
    for kind_asked in (auto, getattr(hf, KINDS[kind][0])):
        with pytest.raises(OSError, match="trust_remote_code=True"):
            kind_asked.from_pretrained(tmp_path)


@pytest.mark.parametrize("options", [{"fraction_bits": 4}, {"stream": "bf16"}])
@pytest.mark.filterwarnings("ignore::revpipe.RevpipeWarning")
def test_a_coarse_stream_is_rounded_as_it_was_in_training(tmp_path, options):
    loss, _ = saved(tmp_path, **options)
    assert loss_of(LOAD(tmp_path, trust_remote_code=True)).item() == pytest.approx(loss, abs=1e-4)


def by_hand(model, tokens):
    """Return the mean of the two streams before the first block and after each, from an ordinary Llama."""
    first = second = model.model.embed_tokens(tokens)
    means, tables = [first], model.model.rotary_emb(first, torch.arange(tokens.shape[1])[None])
    for block in model.model.layers:
        first, second = second, first + block(second, position_embeddings=tables) - second
        means.append((first + second) / 2)
    return (*means[:-1], model.model.norm(means[-1]))


def hidden_states(scale):
    tokens, model = padded()[0].input_ids, make_reversible(build("llama", initializer_range=scale))
    expected = by_hand(build("llama", initializer_range=scale), tokens)
    with torch.no_grad():
        found = [model(tokens, output_hidden_states=True)]
    pipe = piped(model)
    found += [pipe.predict(tokens, output_hidden_states=True) for _ in range(2)]
    for output in filter(None, found):
        torch.testing.assert_close(output.hidden_states[:-1], expected[:-1], rtol=0, atol=2e-3 * scale)
        torch.testing.assert_close(output.hidden_states[-1], expected[-1], rtol=0, atol=2e-3)
    with pytest.raises(ConfigError, match="hidden states only in inference"):
        pipe.step(tokens, tokens, output_hidden_states=True)


def test_hidden_states_are_the_means_of_the_streams_alone_in_a_pipeline_and_exported(ranks, tmp_path):
    hidden_states(1e-3)  # the first grid is too coarse for these
    ranks(3).run(hidden_states, 0.2)
    make_reversible(build("llama")).save_pretrained(tmp_path)
    tokens = padded()[0].input_ids
    for auto in (hf.AutoModelForCausalLM, hf.AutoModel, hf.AutoModelForSequenceClassification):
        found = auto.from_pretrained(tmp_path, trust_remote_code=True)(tokens, output_hidden_states=True)
        torch.testing.assert_close(found.hidden_states, by_hand(build("llama"), tokens))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_it_can_be_trained_further_and_saved_again(tmp_path, checkpointed):
    saved(tmp_path)
    pipe = piped(make_reversible(LOAD(tmp_path, trust_remote_code=True)))
    pipe.step(*padded(seed=2))
    model = LOAD(tmp_path, trust_remote_code=True).train()
    if checkpointed:
        model.activation_checkpointing_enable()
    loss_of(model).backward()
    torch.testing.assert_close(gradients(model), gradients(pipe), rtol=1e-3, atol=1e-4)
    with pytest.raises(ConfigError, match="make_reversible"):
        piped(model)
    with pytest.raises(ConfigError, match="make_reversible"):
        piped(hf.AutoModelForCausalLM.from_config(model.config, trust_remote_code=True))

    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.save_pretrained(tmp_path)  # over revpipe's own files
    with pytest.raises(OSError, match="trust_remote_code=True"):
        LOAD(tmp_path)
    assert loss_of(LOAD(tmp_path, trust_remote_code=True)) == loss_of(model)
    again = piped(make_reversible(build("llama", seed=1)), weights=tmp_path)
    assert again.evaluate(*padded(seed=2)).item() == pytest.approx(loss_of(model).item(), abs=1e-4)
    pipe.save_pretrained(tmp_path)  # and over those
    expected = pipe.evaluate(*padded(seed=2)).item()
    assert loss_of(LOAD(tmp_path, trust_remote_code=True)).item() == pytest.approx(expected, abs=1e-4)


def test_an_ordinary_model_of_the_same_config_stays_ordinary(tmp_path):
    saved(tmp_path)
    LOAD(tmp_path, trust_remote_code=True)
    ordinary = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(tmp_path))
    assert type(ordinary) is hf.LlamaForCausalLM
    piped(ordinary).save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*reversible*"))
    assert loss_of(LOAD(tmp_path, trust_remote_code=True)) == loss_of(ordinary)


class Doubling(hf.LlamaForCausalLM):
    pass


def test_a_class_of_ones_own_gets_no_modelling_file(tmp_path, caplog):
    piped(make_reversible(Doubling(build("llama").config))).save_pretrained(tmp_path)
    assert "only revpipe can load" in caplog.text
    with pytest.raises(OSError, match="make_reversible"):
        LOAD(tmp_path, trust_remote_code=True)


@pytest.mark.parametrize("version", [1, 2])
def test_stored_folders_load(tmp_path, version):
    folder = shutil.copytree(ROOT / f"tests/fixtures/reversible-folder-v{version}", tmp_path / "folder")
    tokens, stored_loss = torch.arange(12).view(2, 6), 3.135244846343994
    with torch.device("meta"):
        blank = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(folder))
    loaded = LOAD(folder) if version == 1 else LOAD(folder, trust_remote_code=True)
    for model, options in ((blank, {"weights": folder}), (loaded, {})):
        pipe = pipeline(make_reversible(model), 1, loss_fn=own_loss, **options)
        assert pipe.evaluate({"input_ids": tokens, "labels": tokens}, None).item() == pytest.approx(
            stored_loss, abs=1e-5
        )
    pipe.save_pretrained(folder)
    assert LOAD(folder, trust_remote_code=True)(tokens, labels=tokens).loss.item() == pytest.approx(
        stored_loss, abs=1e-4
    )


def test_the_command_exports_a_specs_model_as_a_folder(ranks, tmp_path):
    run, folder = tmp_path / "run", tmp_path / "folder"
    ranks(2).run(
        run_here, model="llama_specs:from_scratch", out=run, steps=3, batch_size=8, num_microbatches=2
    )
    export.main([str(run), str(folder)])
    inputs, target = llama_specs.tokenised(own_specs.sentences(21, 1))
    loss = own_specs.token_loss(LOAD(folder, trust_remote_code=True)(**inputs).logits, target)
    assert loss.item() == pytest.approx(summary(run)["test_loss"], abs=1e-4)
    checkpoint = max((run / "checkpoints").iterdir())
    with pytest.raises(ConfigError, match="holds a model"):
        export.main([str(checkpoint), str(folder)])

    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"identity": {"spec_code": "of other code"}}))
    with pytest.raises(ConfigError, match="has changed since the run"):
        export.main([str(run), str(folder), "--overwrite"])
    export.main([str(run), str(folder), "--overwrite", "--changed-spec"])
    export.main([str(run)])
    assert (run / "model.safetensors").is_file()
