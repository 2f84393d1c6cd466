"""`weights=` and `save_pretrained` agree with `from_pretrained`, or refuse."""

import itertools
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from families import build, on_logits, own_forward, padded
from ranks import Ranks
from reference import classifier, pipeline
from revpipe import ConfigError, load_checkpoint, make_reversible, save_checkpoint
from revpipe.experiments.weights import export

LOAD = hf.AutoModelForCausalLM.from_pretrained


def blank(folder, **options):
    with torch.device("meta"):
        return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(folder), **options)


def piped(model, **options):
    return pipeline(model, loss_fn=on_logits, **options)


def loss_of(model):
    return own_forward(model, *padded())[0]


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def loaded_and_saved(folder, out):
    pipe = piped(blank(folder), weights=folder)
    torch.testing.assert_close(pipe.step(*padded()), loss_of(LOAD(folder)))
    pipe.save_pretrained(out)


def test_a_folders_own_head_overrules_a_config_that_ties_it(ranks, tmp_path):
    build("llama").save_pretrained(tmp_path / "in")
    head = torch.randn(61, 16)
    rewrite(tmp_path / "in", lambda tensors: tensors | {"lm_head.weight": head})
    ranks(2).run(loaded_and_saved, tmp_path / "in", tmp_path / "out")
    assert torch.equal(LOAD(tmp_path / "out").lm_head.weight, head)
    assert loss_of(LOAD(tmp_path / "out")) == loss_of(LOAD(tmp_path / "in"))


def test_the_generation_config_is_kept(ranks, tmp_path):
    model = build("llama")
    model.generation_config.update(eos_token_id=[2, 7], do_sample=True, temperature=0.6)
    model.save_pretrained(tmp_path / "in")
    ranks(2).run(loaded_and_saved, tmp_path / "in", tmp_path / "out")
    kept = LOAD(tmp_path / "out").generation_config
    assert (kept.eos_token_id, kept.temperature, kept.do_sample) == ([2, 7], 0.6, True)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_quantised_weights_are_refused(tmp_path, dtype):
    build("llama").save_pretrained(tmp_path)
    key = "model.layers.1.mlp.up_proj.weight"
    rewrite(tmp_path, lambda own: own | {key: (own[key] * 50).to(dtype), f"{key}_scale": torch.tensor(0.02)})
    with pytest.raises(ConfigError, match=f"is quantised .{key} is .*dequantise it"):
        piped(blank(tmp_path), weights=tmp_path)


def test_what_from_pretrained_keeps_in_fp32_stays_so(tmp_path):
    config = hf.T5Config(vocab_size=61, d_model=16, d_kv=4, d_ff=24, num_layers=2, num_heads=2)
    hf.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    with torch.device("meta"):
        model = hf.AutoModelForSeq2SeqLM.from_config(config, dtype=torch.float16)
    found = piped(model, weights=tmp_path, blocks=["encoder.block", "decoder.block"]).state_dict()
    expected = hf.AutoModelForSeq2SeqLM.from_pretrained(tmp_path, dtype=torch.float16).state_dict()
    assert {tensor.dtype for tensor in expected.values()} == {torch.float16, torch.float32}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.fixture
def adapted(tmp_path):
    build("llama").save_pretrained(tmp_path / "base")
    config = peft.LoraConfig("CAUSAL_LM", r=2, init_lora_weights=False)
    peft.get_peft_model(LOAD(tmp_path / "base"), config).save_pretrained(tmp_path / "adapter")
    return tmp_path / "base", tmp_path / "adapter"


def adapter_on_the_meta_device(base, adapter):
    model = peft.PeftModel.from_pretrained(blank(base), adapter, is_trainable=True)
    pipe = piped(model, weights=base)
    with pytest.raises(ConfigError, match=r"peft drops an adapter.*load_adapter"):
        pipe.step(*padded())
    model.load_adapter(adapter, "default", is_trainable=True)
    expected = loss_of(peft.PeftModel.from_pretrained(LOAD(base), adapter, is_trainable=True))
    torch.testing.assert_close(pipe.step(*padded()), expected)


def test_an_adapter_that_peft_has_dropped_is_refused_until_it_is_loaded(ranks, adapted):
    ranks(2).run(adapter_on_the_meta_device, *adapted)


def test_a_whole_model_is_not_saved_into_an_adapters_folder(adapted):
    base, adapter = adapted
    before = {file: file.read_bytes() for file in adapter.iterdir()}
    with pytest.raises(ConfigError, match=r"holds an adapter.*choose another folder"):
        piped(LOAD(base)).save_pretrained(adapter)
    assert {file: file.read_bytes() for file in adapter.iterdir()} == before


def test_an_ordinary_models_weights_never_get_into_a_reversible_one(tmp_path):
    folder, saved = tmp_path / "folder", tmp_path / "saved"
    build("llama").save_pretrained(folder)
    save_checkpoint(saved, piped(build("llama")))
    export(saved, tmp_path / "export.safetensors")
    for attempt in (
        lambda: make_reversible(LOAD(folder)),
        lambda: piped(make_reversible(blank(folder)), weights=folder),
        lambda: piped(make_reversible(blank(folder)), weights=tmp_path / "export.safetensors"),
        lambda: load_checkpoint(saved, piped(make_reversible(build("llama")))),
    ):
        with pytest.raises(ConfigError, match="do not survive make_reversible"):
            attempt()


def saved_reversible(folder):
    pipe = piped(make_reversible(build("llama")))
    pipe.save_pretrained(folder / "folder")
    save_checkpoint(folder / "saved", pipe)
    return pipe.evaluate(*padded())


def test_nor_a_reversible_models_into_an_ordinary_one(ranks, tmp_path):
    expected = ranks(2).run(saved_reversible, tmp_path)[0]
    make_reversible(build("llama")).save_pretrained(tmp_path / "by itself")
    export(tmp_path / "saved", tmp_path / "export.safetensors")
    for folder in (tmp_path / "folder", tmp_path / "by itself"):
        with pytest.raises(OSError, match=r"REVERSIBLE.*trust_remote_code=True"):
            LOAD(folder)
        for attempt in (
            lambda folder: piped(blank(folder), weights=folder),
            lambda folder: piped(LOAD(folder, variant="reversible")),
            lambda folder: piped(blank(folder), weights=tmp_path / "export.safetensors"),
            lambda folder: load_checkpoint(tmp_path / "saved", piped(build("llama"))),
        ):
            with pytest.raises(ConfigError, match=r"trained on two streams.*make_reversible"):
                attempt(folder)
        for pipe in (
            piped(make_reversible(blank(folder)), weights=folder),
            piped(make_reversible(LOAD(folder, variant="reversible"))),
        ):
            assert pipe.evaluate(*padded()) == expected


def killed_within(save, at):
    """Run it in a child that gets SIGKILL before its `at`-th change to a folder. Say whether it did."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    changes = itertools.count()

    def fatal(change):
        def changing(*args, **kwargs):
            if next(changes) == at:
                os.kill(os.getpid(), signal.SIGKILL)
            return change(*args, **kwargs)

        return changing

    try:
        for name in ("rename", "replace", "unlink", "rmdir"):
            setattr(os, name, fatal(getattr(os, name)))
        save()
    finally:
        os._exit(0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("changes", [{}, {"num_hidden_layers": 3}], ids=["same config", "another config"])
@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_a_kill_within_save_pretrained_leaves_one_whole_model(tmp_path, changes, shard_size):
    earlier, later = build("llama"), build("llama", seed=1, **changes)
    either, pipe = [loss_of(earlier), loss_of(later)], piped(later)
    for at in itertools.count():
        earlier.save_pretrained(folder := tmp_path / str(at), max_shard_size=shard_size)
        was_killed = killed_within(lambda: pipe.save_pretrained(folder), at)
        assert loss_of(LOAD(folder)) in either[not was_killed :]
        if not was_killed:
            break
        pipe.save_pretrained(folder)
        assert loss_of(LOAD(folder)) == either[1] and not list(folder.glob(".*"))
    assert at > 3


def saving(path, seed):
    pipe, model = pipeline(classifier(seed=seed)), piped(build("llama", seed))
    for _ in range(6):
        save_checkpoint(path / "saved", pipe, extra=seed)
        model.save_pretrained(path / "folder")


def test_two_jobs_that_save_to_one_path_leave_one_whole_save(ranks, tmp_path):
    other = Ranks(1)
    try:
        other.run(saving, tmp_path / "warm", 0)
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda job, seed: job.run(saving, tmp_path, seed), (ranks(2), other), (1, 2)))
    finally:
        other.close()
    seed = load_checkpoint(tmp_path / "saved", pipe := pipeline(classifier()))
    torch.testing.assert_close(pipe.state_dict(), classifier(seed=seed).state_dict(), rtol=0, atol=0)
    assert loss_of(LOAD(tmp_path / "folder")) in [loss_of(build("llama", seed)) for seed in (1, 2)]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["folder", "saved", "warm"]


def test_an_index_that_names_a_file_outside_its_folder_is_refused(tmp_path):
    build("llama").save_pretrained(tmp_path, max_shard_size="20KB")
    index = json.loads((file := Path(tmp_path, "model.safetensors.index.json")).read_text())
    index["weight_map"]["model.norm.weight"] = "../other/model.safetensors"
    file.write_text(json.dumps(index))
    with pytest.raises(ConfigError, match="which lie outside it"):
        piped(blank(tmp_path), weights=tmp_path)
