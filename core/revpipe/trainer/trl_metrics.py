"""Carries what TRL's `compute_loss` notes for a microbatch, on the last rank, to every rank's trainer.

The pipeline gives the mean of each metric over the samples. So a microbatch reports its weighted value for
each of its samples, and its weight likewise. The ratio of the two means is then the weighted mean.
"""

from typing import Any

from revpipe.layers.extras import log_metric
from revpipe.runtime.batch import rows_of
from revpipe.runtime.loss.counts import IGNORED

ATTRIBUTES = ("_metrics", "_total_train_tokens")
_VALUE, _WEIGHT, _TOKENS = "trl value/", "trl weight/", "trl tokens"
_BY_LABEL = ("entropy", "mean_token_accuracy")  # any other counts as a mean over samples


def is_trl(trainer: Any) -> bool:
    return all(hasattr(trainer, name) for name in ATTRIBUTES)


def _noted(trainer: Any) -> Any:
    return trainer._metrics["train" if trainer.model.training else "eval"]


def report(twin: Any, microbatch: dict[str, Any], is_split: bool) -> None:
    """`twin` is the copy of the trainer that has run on it. Whole batches count alike, as they do in TRL."""
    rows = rows_of(microbatch)
    labels = int((microbatch["labels"][..., 1:] != IGNORED).sum()) if is_split else 1
    for name, values in _noted(twin).items():
        weight = labels if name in _BY_LABEL or not is_split else rows
        log_metric(_VALUE + name, sum(values) / len(values) * weight / rows)
        log_metric(_WEIGHT + name, weight / rows)
    log_metric(_TOKENS, twin._total_train_tokens / rows)


def note(trainer: Any, metrics: dict[str, float], batches: list[Any]) -> dict[str, float]:
    """Note those of the batches as TRL would have, and return the pipeline's other metrics."""
    if _TOKENS in metrics:
        for name in (key.removeprefix(_VALUE) for key in metrics if key.startswith(_VALUE)):
            weight = metrics[_WEIGHT + name]
            _noted(trainer)[name] += [metrics[_VALUE + name] / weight if weight else 0.0] * len(batches)
        trainer._total_train_tokens += round(metrics[_TOKENS] * sum(map(rows_of, batches)))
        _noted(trainer)["num_tokens"] = [trainer._total_train_tokens]
    return {name: own for name, own in metrics.items() if not name.startswith((_VALUE, _WEIGHT, _TOKENS))}
