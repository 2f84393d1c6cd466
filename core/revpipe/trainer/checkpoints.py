"""The Trainer's checkpoints. Each rank writes and reads its own part, so they resume on any number of ranks.

The model lies in a checkpoint's folder as `save_pretrained` writes it. The subfolder `pipeline` is a
checkpoint of revpipe's with the rest, and without a second copy of the weights.
"""

import re
from collections import OrderedDict
from copy import copy
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME

from revpipe.checkpoint.load import load_checkpoint
from revpipe.checkpoint.save import save_checkpoint
from revpipe.cutting import absent, kinds
from revpipe.cutting.state_dicts import ModelState
from revpipe.errors import ConfigError
from revpipe.files import write_atomically
from revpipe.huggingface import folders
from revpipe.huggingface.saving import can_save
from revpipe.pipeline import Pipeline

_STATE = "pipeline"


class _NoWeights(ModelState):
    container_logic = None

    def __init__(self, state: ModelState) -> None:
        vars(self).update(vars(state))

    def state_dict(self) -> OrderedDict[str, Any]:
        return OrderedDict()

    def load(self, *args: Any, **kwargs: Any) -> None:
        """There is nothing to load."""


def _without_weights(pipe: Pipeline) -> Pipeline:
    twin = copy(pipe)
    twin.model_state = _NoWeights(pipe.model_state)
    return twin


def newest_whole(folder: str | Path) -> str:
    """Return the last checkpoint that was finished. The Trainer writes its state last."""
    states = Path(folder).glob(f"checkpoint-*/{TRAINER_STATE_NAME}")
    whole = [file.parent for file in states if file.read_bytes().rstrip().endswith(b"}")]
    numbered = {int(found[1]): own for own in whole if (found := re.fullmatch(r"checkpoint-(\d+)", own.name))}
    if not numbered:
        raise ConfigError(f"{folder} has no whole checkpoint to resume from")
    return str(numbered[max(numbered)])


class Checkpointing(Trainer):
    """These are the Trainer's methods that write or read a model's state."""

    pipe: Pipeline
    # The Trainer's attributes may be of many types.
    model: Any
    optimizer: Any
    lr_scheduler: Any
    args: Any

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        folder, pipe, state = Path(output_dir or self.args.output_dir), self.pipe, None
        if can_save(self.model):
            pipe.save_pretrained(folder)
        else:
            state = pipe.full_state_dict()
        with pipe.mesh.control.together():
            if state is not None:
                folder.mkdir(parents=True, exist_ok=True)
                metadata = kinds.metadata(pipe.model_state.made_reversible)
                tensors = {key: value.clone() for key, value in state.items()}  # tied ones share memory
                write_atomically(folder / folders.WEIGHTS, safetensors.torch.save(tensors, metadata))
            if self.args.should_save:
                tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
                if tokenizer is not None:
                    tokenizer.save_pretrained(folder)
                torch.save(self.args, folder / TRAINING_ARGS_NAME)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.args.should_save:  # an earlier run's would make it look whole too soon
            folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)
        super()._save_checkpoint(model, trial)
        self.pipe.mesh.gather(None)  # rank 0 has written the state, and deleted old checkpoints

    def _stateful(self) -> dict[str, Any]:
        return {
            "optimizer": getattr(self.optimizer, "optimizer", self.optimizer),
            "scheduler": self.lr_scheduler,
        }

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        save_checkpoint(Path(output_dir, _STATE), _without_weights(self.pipe), **self._stateful())
        if self.args.should_save:  # an ordinary Trainer fails on these, and would start afresh without them
            torch.save({"state": {}, "param_groups": []}, Path(output_dir, OPTIMIZER_NAME))
            torch.save({}, Path(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        if Path(checkpoint, _STATE).is_dir():
            twin = _without_weights(self.pipe)
            load_checkpoint(Path(checkpoint, _STATE), twin, **self._stateful())
            self.pipe.steps = twin.steps
            return
        super()._load_optimizer_and_scheduler(checkpoint)  # an ordinary Trainer has written it
        for parameter in self.pipe.model_state.foreign_parameters():
            self.optimizer.state.pop(parameter, None)

    def _save_rng_state(self, output_dir: str) -> None:
        if self.args.should_save:  # all ranks draw alike
            super()._save_rng_state(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not hasattr(self.model, "peft_config"):
            self.pipe.load_weights(resume_from_checkpoint)
            return
        with self.pipe.mesh.control.together(), absent.as_blanks():
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(str(self.pipe.mesh.gather(self.state.best_model_checkpoint)[0]))
