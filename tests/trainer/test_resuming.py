"""A pipelined Trainer's checkpoints: what they hold, and going on from them on other ranks."""

import json
import os
import signal

import pytest
import torch
import transformers as hf
import trl
from peft import LoraConfig, PeftModel
from torch import nn

import revpipe
from families import WORDS, build, on_logits, padded
from revpipe import ConfigError, RankError, make_reversible
from revpipe.checkpoint.load import read_model
from trainers import assert_same_logs, logged, trainer

LOAD = hf.AutoModelForCausalLM.from_pretrained


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.blocks = nn.Embedding(WORDS, 8), nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, input_ids, attention_mask, labels):
        x = self.table(input_ids)
        for block in self.blocks:
            x = x + block(x).tanh()
        return {"loss": nn.functional.cross_entropy((x @ self.table.weight.T).transpose(1, 2), labels)}


def adapted(dropout=0.0):
    return {"peft_config": LoraConfig("CAUSAL_LM", target_modules="all-linear", lora_dropout=dropout)}


SHORT = {"max_steps": 9, "eval_steps": 3}
SCRIPTS = {
    "trainer": dict,
    "sft": lambda: {"kind": trl.SFTTrainer, "given": adapted()},
    "dropout": lambda: {"kind": trl.SFTTrainer, "given": adapted(0.3), **SHORT},
    "reversible": lambda: {"model": make_reversible(build("llama")), **SHORT},
    "plain": lambda: {"model": Plain(), **SHORT},
}


class Killing(hf.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 9 and state.is_world_process_zero:
            os.kill(os.getpid(), signal.SIGKILL)


class Stopping(hf.TrainerCallback):
    def on_save(self, args, state, control, **kwargs):
        control.should_training_stop = state.global_step == 7


def run(folder, script, pipeline=None, resume=None, callback=None, **changes):
    saving = {"save_strategy": "steps", "save_steps": 7, "save_total_limit": 2}
    made = trainer(folder, pipeline, **saving | SCRIPTS[script]() | changes)
    if callback:
        made.add_callback(callback)
    made.train(resume)
    # These count from the start of a process, in one process too.
    return {
        key: value for key, value in logged(made).items() if not key[1].endswith(("train_loss", "num_tokens"))
    }


@pytest.mark.slow
@pytest.mark.parametrize("script", ["trainer", "sft"])
def test_killed_and_resumed_on_other_ranks_it_goes_on_as_one_process_does(ranks, tmp_path, script):
    expected, folder = run(tmp_path / "alone", script), tmp_path / "piped"
    with pytest.raises(RankError, match="rank 0 ended with status -9"):
        revpipe.launch(lambda: run(folder, script, {}, callback=Killing), 2)
    (folder / "checkpoint-14").mkdir()  # as a kill in the midst of a save leaves it
    assert_same_logs(ranks(3).run(run, folder, script, {}, resume=True), expected)
    assert sorted(own.name for own in folder.glob("checkpoint-*")) == ["checkpoint-14", "checkpoint-20"]


@pytest.mark.parametrize("script", ["dropout", "reversible", pytest.param("plain", marks=pytest.mark.slow)])
def test_on_other_ranks_it_goes_on_as_it_would_have(ranks, tmp_path, script):
    expected = ranks(2).run(run, tmp_path / "whole", script, {})[0]
    ranks(2).run(run, tmp_path / "parts", script, {}, callback=Stopping)
    assert_same_logs(ranks(3).run(run, tmp_path / "parts", script, {}, resume=True), expected, 1e-5)
    assert not read_model(tmp_path / "parts/checkpoint-7/pipeline")  # the weights are not saved twice


@pytest.mark.slow
def test_it_goes_on_from_an_ordinary_trainer_which_cannot_go_on_from_it(ranks, tmp_path):
    expected = run(tmp_path, "trainer", **SHORT)
    resumed = ranks(2).run(run, tmp_path / "piped", "trainer", {}, str(tmp_path / "checkpoint-7"), **SHORT)
    assert_same_logs(resumed, expected)
    with pytest.raises(ValueError, match="parameter groups"):
        run(tmp_path / "piped", "trainer", resume=True)
    with pytest.raises(ConfigError, match="no whole checkpoint"):
        run(tmp_path / "empty", "trainer", {}, resume=True)


def best(folder, script, pipeline=None):
    """The worst model counts as the best, so that it is the first."""
    options = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    options |= {
        "save_strategy": "steps",
        "save_steps": 2,
        "eval_steps": 2,
        "max_steps": 4,
        "save_total_limit": 1,
    }
    made = trainer(
        folder, pipeline, **SCRIPTS[script]() | options | {"learning_rate": 0.01, "warmup_steps": 0}
    )
    made.train()
    made.save_model(folder / "final")
    return made.evaluate()["eval_loss"]


@pytest.mark.parametrize("script", ["sft", pytest.param("trainer", marks=pytest.mark.slow)])
def test_the_best_model_is_loaded_at_the_end_and_saved_with_its_tokenizer(ranks, tmp_path, script):
    expected = best(tmp_path / "alone", script)
    assert ranks(2).run(best, tmp_path / "piped", script, {}) == pytest.approx([expected] * 2, abs=1e-4)
    (kept,) = (tmp_path / "piped").glob("checkpoint-*")
    assert json.loads((kept / "trainer_state.json").read_text())["best_global_step"] == 2

    def loss_of(folder):
        assert hf.AutoTokenizer.from_pretrained(folder).eos_token == "</s>"
        model = PeftModel.from_pretrained(build("llama"), folder) if script == "sft" else LOAD(folder)
        return on_logits(model(**padded()[0]), padded()[1]).item()

    assert loss_of(tmp_path / "piped/final") == pytest.approx(loss_of(tmp_path / "alone/final"), abs=1e-4)
