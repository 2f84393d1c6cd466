"""Makes the Trainer's `compute_loss` a part of the model's forward, so that a subclass may override it.

Each stage runs it up to its own end, once for each microbatch and again in trials. So it works on a copy of
the trainer, and what TRL notes there is reported as the pipeline's metrics.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from revpipe import _torch
from revpipe.errors import ConfigError
from revpipe.layers.side import NUM_ITEMS
from revpipe.trainer import trl_metrics
from revpipe.trainer.trl_metrics import is_trl

# TRL's tile of logits is to be as large as this many positions' are. On a CPU it makes about 8 such tensors.
_ROWS = {"cpu": 16, "gpu": 1024}
_LARGE = 2**20  # a power of two, so that scaling by it is exact
_STOCK = ("transformers.trainer", "trl.trainer.sft_trainer")


def the_loss(output: Any, _: None) -> Tensor:
    """It is the Pipeline's `loss_fn`."""
    return output["loss"]  # type: ignore[no-any-return]


def has_stock_loss(trainer: Any) -> bool:
    """Say whether its loss is the model's own or TRL's, whose use of `num_items_in_batch` is known."""
    return trainer.compute_loss.__module__ in _STOCK and trainer.compute_loss_func is None


class ComputeLoss:
    """The pipeline calls it in place of the model. It returns the trainer's loss times `factor`.

    `items` is the Trainer's `num_items_in_batch`. A stock loss gets the pipeline's share of that instead,
    which spares it a proof. Any other has to prove how it adds up, or else gets the batch in one piece.
    """

    def __init__(self, trainer: Any, items: Any, factor: int, is_split: bool) -> None:
        self._trainer, self._items, self._factor, self._is_split = trainer, items, factor, is_split

    def __call__(self, model: nn.Module, /, **inputs: Any) -> dict[str, Tensor]:
        twin, share, given = _twin_of(self._trainer), inputs.pop(NUM_ITEMS, None), dict(inputs)
        if self._items is None:  # a share counts only this batch's labels
            twin.current_gradient_accumulation_steps = 1
        items, factor = share if has_stock_loss(twin) else self._items, self._factor
        if is_trl(twin) and has_stock_loss(twin) and share is not None:
            # TRL divides by at least 1, and a share may be less. So its terms are scaled down, and up again.
            items, factor = items * _LARGE, factor * _LARGE
            twin.router_aux_loss_coef /= _LARGE
        with _small_tiles(model, inputs) if is_trl(twin) else nullcontext():
            loss = _computed(twin, model, inputs, {NUM_ITEMS: items})
        if is_trl(twin):
            trl_metrics.report(twin, given, self._is_split)
        return {"loss": loss * factor}


class Predictions:
    """The pipeline calls it in place of the model. It returns what `compute_metrics` gets as predictions."""

    def __init__(self, trainer: Any, items: Any, has_loss: bool, ignored: list[str]) -> None:
        self._trainer, self._items, self._has_loss, self._ignored = trainer, items, has_loss, ignored

    def __call__(self, model: nn.Module, /, **inputs: Any) -> Any:
        trainer = self._trainer
        # TRL's `compute_loss` would call the model a second time for the logits.
        if not self._has_loss or (is_trl(trainer) and has_stock_loss(trainer)):
            inputs.pop("labels", None)
            with torch.autocast(trainer.args.device.type, enabled=False):
                output = model(**inputs)
        else:
            options = {NUM_ITEMS: self._items, "return_outputs": True}
            output = _computed(_twin_of(trainer), model, inputs, options)[1]
            output = output if isinstance(output, dict) else output[1:]  # a tuple begins with the loss
        if is_trl(trainer):
            return output.logits
        if isinstance(output, dict):
            output = tuple(value for key, value in output.items() if key not in (*self._ignored, "loss"))
        return output[0] if isinstance(output, tuple) and len(output) == 1 else output


def _twin_of(trainer: Any) -> Any:
    twin = copy(trainer)
    twin.log = _refuse_log
    if is_trl(twin):
        twin._metrics, twin._total_train_tokens = defaultdict(lambda: defaultdict(list)), 0
    return twin


@contextmanager
def _small_tiles(model: Any, inputs: dict[str, Any]) -> Iterator[None]:
    """TRL runs the head itself, on all positions and 32,768 words at a time. Let it take fewer words.

    It does so in a custom `autograd.Function`, which lazy logits cannot follow, and its usual tile would be
    most of a rank's peak.
    """
    import trl.trainer.utils as fused

    tokens, usual = inputs["input_ids"], fused._CHUNKED_LOGPROB_CHUNK_SIZE
    logits = model.config.get_text_config().vocab_size * _ROWS["cpu" if tokens.is_cpu else "gpu"]
    fused._CHUNKED_LOGPROB_CHUNK_SIZE = min(usual, max(logits // tokens.numel() // 1024, 1) * 1024)
    try:
        yield
    finally:
        fused._CHUNKED_LOGPROB_CHUNK_SIZE = usual


def _computed(twin: Any, model: nn.Module, inputs: dict[str, Any], options: dict[str, Any]) -> Any:
    """Return what `compute_loss` returns on that copy of the trainer."""
    before = _attributes(twin)
    # As in one process, autocast covers only the model's forward, which accelerate has wrapped.
    with (
        torch.autocast(twin.args.device.type, enabled=False),
        twin.compute_loss_context_manager(),
        _torch.called_as(model, _only_once(_torch.call_of(model))),
    ):
        result = twin.compute_loss(model, inputs, **options)
    for name, contents in _attributes(twin).items():
        if list(map(id, contents)) != list(map(id, before.get(name, ()))):
            raise ConfigError(
                f"compute_loss changes self.{name}, but it runs once for each microbatch, and to its end on "
                "one rank; change that in a callback, and report values with revpipe.log_metric"
            )
    return result


def _attributes(twin: Any) -> dict[str, list[Any]]:
    """Return each one's value with all that it holds, less the data sets and what TRL notes."""

    def contents(value: Any) -> list[Any]:
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        return [value, *(inner for item in items for inner in contents(item))]

    passed_over = ("train_dataset", "eval_dataset", *(trl_metrics.ATTRIBUTES if is_trl(twin) else ()))
    return {name: contents(value) for name, value in vars(twin).items() if name not in passed_over}


def _only_once(call: Callable[..., Any]) -> Callable[..., Any]:
    calls = [call]

    def once(*args: Any, **kwargs: Any) -> Any:
        if not calls:
            raise ConfigError(
                "compute_loss calls the model twice, and a pipeline runs it once; put both batches into one "
                "call. TRL's does so for label_smoothing_factor, compute_loss_func and return_outputs"
            )
        return calls.pop()(*args, **kwargs)

    return once


def _refuse_log(*args: Any, **kwargs: Any) -> None:
    raise ConfigError("compute_loss calls self.log, which only one rank would see; call revpipe.log_metric")
