"""`pipelined`, and the Trainer's methods that it replaces.

For a class such as TRL's, Python looks for a method in this order: `_Above`, that class, `_Below`, `Trainer`.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar, cast

import torch
from accelerate.utils import AutocastKwargs
from torch import Tensor
from transformers import Trainer

from revpipe.errors import ConfigError
from revpipe.trainer import arguments, process
from revpipe.trainer.batches import Batch, Batches
from revpipe.trainer.checkpoints import Checkpointing, newest_whole
from revpipe.trainer.losses import Predictions
from revpipe.trainer.trl_metrics import is_trl

Kind = TypeVar("Kind", bound=type)
_REQUESTS = ("should_save", "should_evaluate", "should_training_stop", "should_epoch_stop")


def pipelined(trainer_class: Kind) -> Kind:
    """Return a subclass of that Trainer class which trains on a pipeline over all ranks.

    It takes the same arguments, and `pipeline={...}` with those of `Pipeline`. Batch sizes mean what they do
    in one process, however many ranks there are. `trainer.pipe` is the Pipeline. Without `weights` in
    `pipeline`, a model on the meta device starts from random weights.

    `resume_from_checkpoint=True` takes the newest checkpoint that was finished. Dropout then goes on with the
    same random numbers, if the numbers of microbatches and replicas are the same. TRL's own metrics work as
    they are, and any that you add to its `_metrics` counts as a mean over samples.

    Args:
        trainer_class: `transformers.Trainer`, or a subclass such as `trl.SFTTrainer`.

    Raises:
        ConfigError: For an argument or an overridden method that a pipeline cannot honour.
    """
    if not (isinstance(trainer_class, type) and issubclass(trainer_class, Trainer)):
        raise ConfigError(
            f"pipelined takes a Trainer class, as in pipelined(Trainer)(...), not {trainer_class!r}"
        )
    arguments.refuse_overrides(trainer_class)
    kind: Any = trainer_class
    return cast(Kind, kind if issubclass(kind, _Above) else _subclass(kind))


@cache
def _subclass(kind: type) -> type:
    bases = (_Above, _Below) if kind is Trainer else (_Above, kind, _Below)
    return type(f"Pipelined{kind.__name__}", bases, {"__module__": __name__})


class _Below(Checkpointing):
    """Its methods stand in for the Trainer's own, so a subclass reaches them through `super()`."""

    _batches: Batches

    def create_accelerator_and_postprocess(self) -> None:
        arguments.refuse_arguments(self.args, self.model)
        process.join_as_one_process(self.args)
        super().create_accelerator_and_postprocess()
        self.accelerator.device_placement = False
        # A cached copy of a weight would be shared by the graphs of all microbatches.
        self.accelerator.autocast_handler = AutocastKwargs(cache_enabled=False)

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        """The pipeline moves each rank's own layers."""

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with process.as_rank_0():
            return super()._get_dataloader(*args, **kwargs)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            control = self.pipe.mesh.control
            resume_from_checkpoint = control.on_rank_0(lambda: newest_whole(self.args.output_dir))
        # The pipeline checkpoints or reverses each block by itself.
        asked, self.args.activation_checkpointing = self.args.activation_checkpointing, False
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self.args.activation_checkpointing = asked

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        is_summed = self.loss_is_scaled_for_ga
        if is_summed is None:
            is_counted = self.model_accepts_loss_kwargs and num_items_in_batch is not None
            is_summed = is_counted or self.compute_loss_func is not None
        loss = self._batches.train(self._batches.checked(inputs), num_items_in_batch, is_summed)
        if (every := self.args.torch_empty_cache_steps) and self.state.global_step % every == 0:
            torch.cuda.empty_cache()
        return torch.tensor(loss, device=self.args.device)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """What a callback asks for on one rank, as after a signal or by the clock, all ranks do."""
        for flags in self.pipe.mesh.gather({name: getattr(self.control, name) for name in _REQUESTS}):
            vars(self.control).update({name: True for name, is_set in flags.items() if is_set})
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _clip_grad_norm(self, model: Any) -> Tensor:
        return self.pipe.clip_grad_norm_(self.args.max_grad_norm)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        return self.pipe.clip_grad_norm_(float("inf")) if grad_norm is None else grad_norm

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """`prediction_step` preprocesses the logits, on the rank that has them. Rank 0's metrics count."""
        self._preprocess, self.preprocess_logits_for_metrics = self.preprocess_logits_for_metrics, None
        try:
            output = super().evaluation_loop(*args, **kwargs)
            return output._replace(metrics=self.pipe.mesh.gather(output.metrics)[0])
        finally:
            self.preprocess_logits_for_metrics, self._preprocess = self._preprocess, None

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs |= {name: sum(values) / len(values) for name, values in self._batches.metrics.items()}
            self._batches.metrics.clear()
        super().log(logs, start_time)


class _Above:
    """Its methods come before those of the user's class."""

    _preprocess: Any = None

    def __init__(self: Any, *args: Any, pipeline: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        arguments.refuse_overrides(type(self))
        options = arguments.checked_options(pipeline)
        super().__init__(*args, **kwargs)
        if getattr(self.model, "is_activation_checkpointing", False):
            self.model.activation_checkpointing_disable()
        self.accelerator.prepare_model(self.model, evaluation_mode=True)  # it puts autocast around forward
        try:
            self._batches = Batches(self, options)
        except ConfigError as error:
            error.add_note("in building the Pipeline, whose arguments you pass as pipeline={...}")
            raise
        self.pipe = self._batches.pipe

    def prediction_step(
        self: Any, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor | None, Any, Any]:
        batch, loss = self._batches.checked(inputs), None
        has_loss = all(batch.get(name) is not None for name in self.label_names)
        has_loss = has_loss and bool(self.label_names or batch.get("return_loss", self.can_return_loss))
        items = None if is_trl(self) else self._get_num_items_in_batch([batch], self.args.device)
        if has_loss:
            loss = torch.tensor(self._batches.evaluate(batch, items), device=self.args.device)
        if prediction_loss_only:
            return loss, None, None

        def labels_of(rows: Batch) -> Any:
            labels = tuple(rows.get(name) for name in self.label_names)
            return None if not has_loss else labels[0] if len(labels) == 1 else labels

        def preprocess(logits: Any, rows: Batch) -> Any:
            return self._preprocess(logits, labels_of(rows)) if self._preprocess else logits

        if ignore_keys is None:
            ignore_keys = getattr(getattr(model, "config", None), "keys_to_ignore_at_inference", ["cache"])
        predictions = Predictions(self, items, has_loss, ignore_keys)
        return loss, self._batches.predict(batch, predictions, preprocess), labels_of(batch)
