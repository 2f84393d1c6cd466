"""A script for Hugging Face's Trainer or TRL's, which runs in one process or on a pipeline."""

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

from families import WORDS, build
from revpipe.huggingface import pipelined

USUAL = {
    **{"max_steps": 20, "per_device_train_batch_size": 5, "gradient_accumulation_steps": 2},
    **{"learning_rate": 3e-3, "warmup_steps": 3, "lr_scheduler_type": "cosine", "weight_decay": 0.1},
    **{"logging_steps": 1, "eval_strategy": "steps", "eval_steps": 10, "per_device_eval_batch_size": 6},
    **{"save_strategy": "no", "use_cpu": True, "bf16": False, "disable_tqdm": True},
}


def tokenizer():
    words = {"<pad>": 0, "<s>": 1, "</s>": 2} | {f"w{number}": number for number in range(3, WORDS)}
    core = Tokenizer(models.WordLevel(words, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def sentences(size, seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 15, (size,), generator=generator).tolist()
    return [torch.randint(3, WORDS, (length,), generator=generator).tolist() for length in lengths]


def tokens(size, seed):
    return [{"input_ids": own} for own in sentences(size, seed)]


def dialogues(size, seed):
    import datasets

    datasets.disable_progress_bars()
    texts = [[f" w{number}" for number in own] for own in sentences(size, seed)]
    return datasets.Dataset.from_list(
        [{"prompt": "".join(own[:2]), "completion": "".join(own[2:])} for own in texts]
    )


def trainer(folder, pipeline=None, model=None, kind=hf.Trainer, given=None, **changes):
    """With `pipeline=None` it is the ordinary trainer. Neither data set fills its last batch."""
    settings, given = {**USUAL, **changes}, dict(given or {})
    if kind.__name__ == "SFTTrainer":
        import trl

        usual = {"args": trl.SFTConfig(str(folder), **settings), "processing_class": tokenizer()}
        usual |= {"train_dataset": dialogues(46, 0), "eval_dataset": dialogues(13, 1)}
    else:
        usual = {"args": hf.TrainingArguments(str(folder), **settings)}
        usual |= {"train_dataset": tokens(46, 0), "eval_dataset": tokens(13, 1)}
        usual |= {"data_collator": hf.DataCollatorForLanguageModeling(tokenizer(), mlm=False)}
    if pipeline is not None:
        kind, given["pipeline"] = pipelined(kind), {"timeout": 60, **pipeline}
    made = kind(model=model or build("llama"), **usual | given)
    made.remove_callback(hf.PrinterCallback)
    return made


def logged(made):
    """Return all that it has logged, by step and name, less the times."""
    timed = ("runtime", "per_second", "preparation_time")
    rows = made.state.log_history
    return {
        (row["step"], key): value for row in rows for key, value in row.items() if not key.endswith(timed)
    }


def assert_same_logs(found, expected, tolerance=1e-4):
    for own in found:
        pairs = {key: (own.get(key), value) for key, value in expected.items()}
        wrong = {key: pair for key, pair in pairs.items() if pair[0] != pytest.approx(pair[1], abs=tolerance)}
        assert not wrong, wrong
