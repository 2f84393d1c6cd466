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

from revpipe import _torch, tree
from revpipe.errors import ConfigError
from revpipe.layers.extras import log_metric
from revpipe.layers.side import NUM_ITEMS
from revpipe.runtime.loss.counts import IGNORED

# The names of metrics that are sums over the microbatches, for `note_trl_metrics`.
_TRL, _WEIGHT, _TOKENS = "trl/", "trl weight", "trl tokens"
# TRL's tile of logits is to be as large as this many positions' are. On a CPU it makes about 8 such tensors.
_ROWS = {"cpu": 16, "gpu": 1024}
_OF_TRL = ("_metrics", "_total_train_tokens")


def is_trl(trainer: Any) -> bool:
    return all(hasattr(trainer, name) for name in _OF_TRL)


def rows_of(batch: Any) -> int:
    return next((len(tensor) for tensor in tree.tensors_in(batch) if tensor.dim()), 1)


def the_loss(output: Any, _: None) -> Tensor:
    """It is the Pipeline's `loss_fn`."""
    return output["loss"]  # type: ignore[no-any-return]


class ComputeLoss:
    """The pipeline calls it in place of the model. It returns the trainer's loss times `factor`."""

    def __init__(self, trainer: Any, factor: int, has_items: bool, is_split: bool) -> None:
        self._trainer, self._factor, self._has_items, self._is_split = trainer, factor, has_items, is_split

    def __call__(self, model: nn.Module, /, **inputs: Any) -> dict[str, Tensor]:
        items, labels, rows = inputs.pop(NUM_ITEMS, None), inputs.get("labels"), rows_of(inputs)
        twin = _twin_of(self._trainer)
        if not self._has_items:  # the number is the pipeline's own, and counts only this batch's labels
            twin.current_gradient_accumulation_steps = 1
        with _small_tiles(model, inputs) if is_trl(twin) else nullcontext():
            loss = _computed(twin, model, inputs, {NUM_ITEMS: items})
        if is_trl(twin):
            weight = int((labels[..., 1:] != IGNORED).sum()) if self._is_split and labels is not None else 1
            for name, values in twin._metrics["train" if model.training else "eval"].items():
                log_metric(_TRL + name, sum(values) / len(values) * weight / rows)
            log_metric(_WEIGHT, weight / rows)
            log_metric(_TOKENS, twin._total_train_tokens / rows)
        return {"loss": loss * self._factor}


def outputs_for_metrics(
    trainer: Any, has_loss: bool, ignored: list[str], model: nn.Module, /, **inputs: Any
) -> Any:
    """Return what `compute_metrics` gets as predictions."""
    if is_trl(trainer):  # its `compute_loss` would call the model twice
        with torch.autocast(trainer.args.device.type, enabled=False):
            return (model(**{key: value for key, value in inputs.items() if key != "labels"}).logits,)
    if not has_loss:
        with torch.autocast(trainer.args.device.type, enabled=False):
            output = model(**inputs)
    else:
        _, output = _computed(_twin_of(trainer), model, inputs, {NUM_ITEMS: None, "return_outputs": True})
    if isinstance(output, dict):
        return tuple(value for key, value in output.items() if key not in (*ignored, "loss"))
    return output[1:] if has_loss else output


def _twin_of(trainer: Any) -> Any:
    twin = copy(trainer)
    twin.log = _refuse_log
    if is_trl(trainer):
        twin._metrics, twin._total_train_tokens = defaultdict(lambda: defaultdict(list)), 0
    return twin


@contextmanager
def _small_tiles(model: Any, inputs: dict[str, Any]) -> Iterator[None]:
    """TRL runs the head itself, on all positions and 32,768 words at a time. Let it take fewer words."""
    import trl.trainer.utils as fused

    tokens, usual = inputs["input_ids"], fused._CHUNKED_LOGPROB_CHUNK_SIZE
    words = (
        model.config.get_text_config().vocab_size * _ROWS["cpu" if tokens.is_cpu else "gpu"] // tokens.numel()
    )
    fused._CHUNKED_LOGPROB_CHUNK_SIZE = min(usual, max(words // 1024, 1) * 1024)
    try:
        yield
    finally:
        fused._CHUNKED_LOGPROB_CHUNK_SIZE = usual


def _computed(twin: Any, model: nn.Module, inputs: dict[str, Any], options: dict[str, Any]) -> Any:
    """Return what `compute_loss` returns on that copy of the trainer."""
    before = dict(vars(twin))
    # As in one process, autocast covers only the model's forward, which accelerate has wrapped.
    with (
        torch.autocast(twin.args.device.type, enabled=False),
        twin.compute_loss_context_manager(),
        _torch.called_as(model, _only_once(_torch.call_of(model))),
    ):
        result = twin.compute_loss(model, inputs, **options)
    for name, value in vars(twin).items():
        if name not in _OF_TRL and value is not before.get(name):
            raise ConfigError(
                f"compute_loss sets self.{name}, but it runs once for each microbatch, and to its end on one "
                "rank; set that in a callback, and report values with revpipe.log_metric"
            )
    return result


def _only_once(call: Callable[..., Any]) -> Callable[..., Any]:
    calls = [call]

    def once(*args: Any, **kwargs: Any) -> Any:
        if not calls:
            raise ConfigError(
                "compute_loss calls the model twice, and a pipeline runs it once; put both batches into one "
                "call. TRL's does so for label_smoothing_factor and compute_loss_func"
            )
        return calls.pop()(*args, **kwargs)

    return once


def _refuse_log(*args: Any, **kwargs: Any) -> None:
    raise ConfigError("compute_loss calls self.log, which only one rank would see; call revpipe.log_metric")


def note_trl_metrics(trainer: Any, metrics: dict[str, float], batches: list[Any]) -> dict[str, float]:
    """Note those of the batches as TRL would have, and return the other metrics."""
    if _WEIGHT in metrics:
        noted = trainer._metrics["train" if trainer.model.training else "eval"]
        for name in (name for name in metrics if name.startswith(_TRL)):
            mean = metrics[name] / metrics[_WEIGHT] if metrics[_WEIGHT] else 0.0
            noted[name.removeprefix(_TRL)] += [mean] * len(batches)
        trainer._total_train_tokens += round(metrics[_TOKENS] * sum(map(rows_of, batches)))
        noted["num_tokens"] = [trainer._total_train_tokens]
    return {name: own for name, own in metrics.items() if not name.startswith((_TRL, _WEIGHT, _TOKENS))}
