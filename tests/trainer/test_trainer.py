"""`pipelined(Trainer)` and `pipelined(SFTTrainer)` beside the same script in one process."""

import datasets
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers as hf
import trl
from peft import LoraConfig, get_peft_model

import revpipe
from families import LABELS, QUIET, SIZES, WORDS, build
from revpipe import ConfigError, RankError, make_reversible
from revpipe.huggingface import pipelined
from trainers import USUAL, assert_same_logs, logged, sentences, tokenizer, tokens, trainer

LORA = {"task_type": "CAUSAL_LM", "target_modules": "all-linear"}
SHORT = {"max_steps": 6, "eval_steps": 3}


def accuracy(prediction):
    right = prediction.predictions[:, :-1] == prediction.label_ids[:, 1:]
    return {"right": right.sum(), "losses": prediction.losses.sum()}


class Weighted(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        revpipe.log_metric("label", labels.float().mean())
        loss = F.cross_entropy(outputs.logits, labels, weight=torch.tensor([1.0, 5.0, 0.2]))
        return (loss, outputs) if return_outputs else loss


class Contrastive(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = F.cross_entropy(outputs.logits @ outputs.logits.T, torch.arange(len(outputs.logits)))
        return (loss, outputs) if return_outputs else loss


class Penalised(hf.Trainer):
    """Its two terms count the microbatches differently: by their labels, and by their samples."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        loss = loss + outputs.logits.logsumexp(-1).square().mean()
        return (loss, outputs) if return_outputs else loss


def by_items(output, labels, num_items_in_batch=None):
    logits = output.logits[:, :-1].flatten(0, 1)
    return F.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum") / num_items_in_batch


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(tokens(70, 0))


def classifier(kind=hf.Trainer, **given):
    model = build(
        ("BertForSequenceClassification", {**SIZES, **QUIET, "vocab_size": WORDS, "num_labels": LABELS})
    )
    data = [[{"input_ids": own, "label": own[0] % LABELS} for own in sentences(n, n)] for n in (46, 13)]
    given |= {
        "train_dataset": data[0],
        "eval_dataset": data[1],
        "data_collator": hf.DataCollatorWithPadding(tokenizer()),
    }
    return {"model": model, "kind": kind, "given": given, **SHORT}


def partly_unlabelled():
    data = [
        {"input_ids": own[:3], "labels": own[:3] if n % 8 > 4 else [-100] * 3}
        for n, own in enumerate(sentences(48, 0))
    ]
    given = {"train_dataset": data, "data_collator": hf.default_data_collator, "eval_dataset": data[5:8]}
    return {
        "given": given,
        "per_device_train_batch_size": 4,
        "train_sampling_strategy": "sequential",
        **SHORT,
    }


def few_labels():
    """A batch has fewer labels than microbatches, or none."""
    rows = enumerate(sentences(30, 0))
    data = datasets.Dataset.from_list(
        [{"input_ids": own[:3], "labels": [-100, -100, own[2] if n % 7 == 6 else -100]} for n, own in rows]
    )
    script = {"kind": trl.SFTTrainer, "dataset_kwargs": {"skip_prepare_dataset": True}, **SHORT}
    return script | {
        "given": {"train_dataset": data, "eval_dataset": data},
        "train_sampling_strategy": "sequential",
    }


METRICS = {"compute_metrics": accuracy, "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)}
SCRIPTS = {
    "trainer": lambda: {"given": METRICS, "include_for_metrics": ["loss"]},
    "sft": lambda: {"kind": trl.SFTTrainer, "given": {"peft_config": LoraConfig(**LORA)}},
    "sft, whole batches": lambda: {"kind": trl.SFTTrainer, "gradient_accumulation_steps": 6, **SHORT},
    "sft, metrics": lambda: {
        "kind": trl.SFTTrainer,
        "given": METRICS,
        "include_for_metrics": ["loss"],
        **SHORT,
    },
    "sft, packing": lambda: {"kind": trl.SFTTrainer, "packing": True, "max_length": 24, **SHORT},
    "sft, padding-free": lambda: {"kind": trl.SFTTrainer, "padding_free": True, "max_length": None, **SHORT},
    "sft, mixture": lambda: {
        "kind": trl.SFTTrainer,
        "model": build("mixtral"),
        "gradient_accumulation_steps": 5,
        **SHORT,
    },
    "whole batches": lambda: {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 5, **SHORT},
    "peft": lambda: {
        "model": get_peft_model(build("llama"), LoraConfig(**LORA)),
        "max_grad_norm": 0,
        **SHORT,
    },
    "reversible": lambda: {"model": make_reversible(build("llama"), stream="fp64"), **SHORT},
    "smoothing": lambda: {"label_smoothing_factor": 0.1, "activation_checkpointing": True, **SHORT},
    "classifier": lambda: classifier(compute_metrics=lambda own: {"mean": own.predictions.mean()}),
    "two terms": lambda: {"kind": Penalised, **SHORT},
    "loss function": lambda: {
        "given": {"compute_loss_func": by_items, **METRICS},
        "include_for_metrics": ["loss"],
        **SHORT,
    },
    "class weights": lambda: classifier(Weighted),
    "contrastive": lambda: classifier(Contrastive),
    "streamed": lambda: {
        "given": {"train_dataset": Stream()},
        "include_num_input_tokens_seen": "non_padding",
        **SHORT,
    },
    "sft, few labels": few_labels,
    "partly unlabelled": partly_unlabelled,
    "masked, with workers": lambda: {
        "model": build("bert"),
        "given": {
            "data_collator": hf.DataCollatorForLanguageModeling(masking_tokenizer(), mlm_probability=0.5)
        },
        "dataloader_num_workers": 1,
        "eval_strategy": "no",
        "max_steps": 3,
    },
    "bf16": lambda: {"bf16": True, **SHORT},
}


def masking_tokenizer():
    made = tokenizer()
    made.mask_token = "<s>"
    return made


def run(folder, script, pipeline=None, **changes):
    made = trainer(folder, pipeline, **SCRIPTS[script]() | changes)
    made.train()
    return logged(made)


@pytest.mark.parametrize("script", ["trainer", "sft"])
def test_twenty_steps_log_what_one_process_logs(ranks, tmp_path, script):
    expected = run(tmp_path, script)
    assert {"loss", "grad_norm", "eval_loss"} <= {name for step, name in expected if step == 20}
    for world in (2, 3):
        assert_same_logs(ranks(world).run(run, tmp_path, script, {}), expected)


QUICK = [
    "sft, whole batches",
    "sft, few labels",
    "reversible",
    "class weights",
    "two terms",
    "partly unlabelled",
]
OTHERS = [name for name in SCRIPTS if name not in ("trainer", "sft", "bf16", "masked, with workers")]


@pytest.mark.parametrize(
    "script", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in OTHERS]
)
def test_so_do_other_scripts(ranks, tmp_path, script):
    found = ranks(2).run(run, tmp_path, script, {})
    assert_same_logs(found, run(tmp_path, script))
    assert ((1, "label") in found[0]) == (script == "class weights")


@pytest.mark.parametrize("script", ["sft, metrics", pytest.param("whole batches", marks=pytest.mark.slow)])
def test_replicas_share_each_batch(ranks, tmp_path, script):
    assert_same_logs(ranks(4).run(run, tmp_path, script, {"data_parallel": 2}), run(tmp_path, script))


def mixing_on_replicas(folder):
    with pytest.raises(ConfigError, match="may need all of a batch's samples"):
        run(folder, "contrastive", {"data_parallel": 2})
    return run(folder, "contrastive", {"data_parallel": 2, "num_microbatches": 1})


def test_replicas_do_not_split_a_batch_whose_loss_mixes_its_samples(ranks, tmp_path):
    assert_same_logs(ranks(2).run(mixing_on_replicas, tmp_path), run(tmp_path, "contrastive"))


def with_other_data(folder):
    with pytest.raises(ConfigError, match="rank 0 and rank 1 have read different batches"):
        trainer(folder, {}, given={"eval_dataset": tokens(13, dist.get_rank())}).evaluate()


class StoppingOnRank1(hf.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_save = control.should_training_stop = state.global_step == 2 and dist.get_rank() == 1


def stopped_on_one_rank(folder):
    return trainer(folder, {}, given={"callbacks": [StoppingOnRank1]}).train().global_step


def test_ranks_need_the_same_data_and_all_do_what_one_ranks_callback_asks(ranks, tmp_path):
    ranks(2).run(with_other_data, tmp_path)
    assert ranks(2).run(stopped_on_one_rank, tmp_path) == [2, 2]
    assert (tmp_path / "checkpoint-2/trainer_state.json").exists()


def test_bf16_differs_from_fp32_and_follows_one_process(ranks, tmp_path):
    found, expected = ranks(2).run(run, tmp_path, "bf16", {"num_microbatches": 1}), run(tmp_path, "bf16")
    assert_same_logs(found, expected, 5e-3)
    assert found[0][1, "loss"] == pytest.approx(expected[1, "loss"], abs=1e-5)
    assert found[0][1, "loss"] != pytest.approx(run(tmp_path, "bf16", bf16=False)[1, "loss"], abs=1e-4)
    losses = {key: value for key, value in expected.items() if key[1].endswith("loss")}
    assert_same_logs(ranks(2).run(run, tmp_path, "bf16", {}), losses, 2e-2)


@pytest.mark.slow
def test_a_random_collator_in_workers_gives_every_rank_the_same_batch(tmp_path):
    found = revpipe.launch(lambda: run(tmp_path, "masked, with workers", {}), 2)
    assert_same_logs([found], run(tmp_path, "masked, with workers"))


@pytest.mark.slow
def test_launch_may_copy_a_model_and_arguments_that_were_made_before_it(tmp_path):
    model, given = build("llama"), {"args": hf.TrainingArguments(tmp_path, **USUAL | SHORT)}

    def train():
        made = pipelined(hf.Trainer)(
            model, **given, train_dataset=tokens(46, 0), eval_dataset=tokens(13, 1), data_collator=collator
        )
        made.train()
        return logged(made), made.pipe.mesh.gather(made.args.should_save)

    collator = hf.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    logs, saving = revpipe.launch(train, 2)
    assert saving == [True, False]
    (expected := trainer(tmp_path, **SHORT)).train()
    assert_same_logs([logs], logged(expected))


def from_the_meta_device(folder, pipeline):
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(folder))
    made = trainer(folder / "out", pipeline, model, **SHORT)
    made.train()
    assert sum(not parameter.is_meta for parameter in model.parameters()) < len(list(model.parameters()))
    return logged(made)


def test_a_model_on_the_meta_device_gets_only_its_own_weights(ranks, tmp_path):
    build("llama").save_pretrained(tmp_path)
    (expected := trainer(tmp_path / "out", **SHORT)).train()
    assert_same_logs(ranks(2).run(from_the_meta_device, tmp_path, {"weights": tmp_path}), logged(expected))


def planned(folder):
    sample = hf.DataCollatorForLanguageModeling(tokenizer(), mlm=False)([{"input_ids": [3] * 14}] * 5)
    options = {
        "num_microbatches": "auto",
        "activations": "auto",
        "memory_budget": "4MiB",
        "sample": (sample, None),
    }
    return run(folder, "sft", options, **SHORT)


@pytest.mark.slow
def test_the_planner_may_choose(ranks, tmp_path):
    assert_same_logs(ranks(2).run(planned, tmp_path), run(tmp_path, "sft", **SHORT))


class Sampling(hf.TrainerCallback):
    def __init__(self):
        self.samples = []

    def on_step_end(self, args, state, control, **kwargs):
        self.samples.append(self.generate(torch.tensor([[3, 4]]), max_new_tokens=3, use_cache=True).tolist())


def with_callbacks(folder, pipeline=None):
    sampling = Sampling()
    made = trainer(folder, pipeline, report_to="tensorboard", given={"callbacks": [sampling]}, **SHORT)
    sampling.generate = (made.model if pipeline is None else made.pipe).generate
    made.train()
    predictions = made.predict([{"input_ids": own} for own in sentences(7, 3)]).predictions
    return logged(made), sampling.samples, predictions, made.is_world_process_zero()


def test_callbacks_sample_tensorboard_is_written_once_and_every_rank_gets_predictions(ranks, tmp_path):
    logs, samples, predictions, _ = with_callbacks(tmp_path / "alone")
    found = list(zip(*ranks(2).run(with_callbacks, tmp_path / "piped", {}), strict=True))
    assert_same_logs(found[0], logs)
    assert found[1] == (samples, samples)
    torch.testing.assert_close(found[2], (predictions, predictions), rtol=0, atol=1e-3)
    assert found[3] == (True, False)
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (file,) = (tmp_path / "piped").rglob("events.*")
    scalars = EventAccumulator(str(file)).Reload().Scalars("train/loss")
    assert [own.value for own in scalars] == pytest.approx(
        [logs[step, "loss"] for step in range(1, 7)], abs=1e-4
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"fp16_full_eval": True}, "fp16_full_eval"),
        ({"torch_compile": True}, "torch_compile"),
        ({"auto_find_batch_size": True}, "auto_find_batch_size"),
        ({"save_on_each_node": True}, "save_on_each_node"),
        ({"optim": "lomo"}, "optim=lomo"),
        ({"accelerator_config": {"dispatch_batches": True}}, "dispatch_batches"),
        ({"activation_checkpointing": True, "activation_checkpointing_kwargs": {"offload": True}}, "offload"),
        ({"kind": trl.SFTTrainer, "activation_offloading": True}, "activation_offloading"),
        ({"pipeline": {"loss_fn": F.mse_loss}}, "takes no loss_fn"),
        ({"pipeline": {"num_microbatchs": 2}}, "num_microbatches"),
    ],
)
def test_an_argument_that_it_cannot_honour_is_refused_by_name(tmp_path, changes, cause):
    with pytest.raises(ConfigError, match=cause):
        trainer(tmp_path, **{"pipeline": {}} | changes)


def overriding(folder, body, cause):
    class Own(hf.Trainer):
        def compute_loss(self, model, inputs, **options):
            exec(body)
            return super().compute_loss(model, inputs, **options)

    with pytest.raises((ConfigError, RankError), match=cause):
        trainer(folder, {}, kind=Own).train()


def test_so_is_an_overridden_method(ranks, tmp_path):
    class Stepping(pipelined(hf.Trainer)):
        def training_step(self, model, inputs, num_items_in_batch=None):
            return model(**inputs).loss

    for attempt, cause in (
        (lambda: pipelined(trl.DPOTrainer), "DPOTrainer overrides (training|prediction)_step"),
        (lambda: Stepping(build("llama")), "Stepping overrides training_step"),
        (
            lambda: pipelined(hf.Trainer)(
                model_init=lambda: build("llama"), args=hf.TrainingArguments(tmp_path)
            ),
            "model_init",
        ),
        (lambda: pipelined(build), "takes a Trainer class"),
    ):
        with pytest.raises(ConfigError, match=cause):
            attempt()
    ranks(2).run(overriding, tmp_path, "self.calls = 1", "compute_loss changes self.calls")
    ranks(2).run(overriding, tmp_path, "self.label_names.append(1)", "changes self.label_names")
    ranks(2).run(overriding, tmp_path, "self.log({})", "compute_loss calls self.log")
    ranks(2).run(overriding, tmp_path, "model(**inputs)", "calls the model twice")
