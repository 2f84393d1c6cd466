"""The held-out scores of a training run.

Each batch counts by its targets, so padding does not change a score. `accuracy` is taken of the model's
output or its `.logits`, and skips targets of -100. `--eval-samples` is spread over all held-out samples of an
image folder or a spec, since those may be sorted by class.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from revpipe.errors import ConfigError
from revpipe.experiments import setup
from revpipe.experiments.data.batches import ReplicaBatch
from revpipe.experiments.task import Task
from revpipe.pipeline import Pipeline
from revpipe.runtime.batch import split

_IGNORED = -100  # the target that torch's cross-entropy skips


class _Weights:
    """It weighs each batch's loss against that of the first batch that counts for anything."""

    def __init__(self, pipe: Pipeline) -> None:
        self._pipe, self._first = pipe, list[ReplicaBatch]()

    def of(self, share: ReplicaBatch, loss: float) -> float:
        if not self._first:
            self._first = [] if math.isnan(loss) else [share]
            return float(bool(self._first))
        first, own = self._pipe.loss_shares([*self._first, share], training=False)
        return own / first if first else 1.0


def held_out_scores(task: Task, pipe: Pipeline, shares: Iterable[ReplicaBatch]) -> dict[str, float]:
    """Return the scores on every rank, as means over all samples and replicas."""
    classifies, weights = task.spec.score == "accuracy", _Weights(pipe)
    with_loss = not classifies or bool(pipe.metrics)  # `predict` would miss those that loss_fn logs
    sums: dict[str, float] = defaultdict(float)
    counts: dict[str, float] = defaultdict(float)
    for inputs, targets in shares:
        with setup.autocast(task.settings, pipe.device):
            result: Any = pipe.predict(inputs) if classifies else None
            if with_loss:
                loss = pipe.evaluate(inputs, targets).item()
            count = 0.0 if classifies else weights.of((inputs, targets), loss)
        if count and pipe.mesh.rank == 0:  # every rank has the mean over all replicas
            sums["loss"] += loss * count
            counts["loss"] += count
        with pipe.mesh.control.together():
            if not (pipe.is_last and targets):
                continue
            count, own = _classified(result, targets) if classifies else (0, {})
            if count:
                for name, value in own.items():
                    sums[name] += value
                    counts[name] += count
            samples = sum(split(None, targets, {}, len(targets)).sizes or ())
            for name, value in setup.metrics(pipe).items():  # which are means over samples
                sums[name] += value * samples
                counts[name] += samples
    everyone = pipe.mesh.control.gather({name: (sums[name], counts[name]) for name in sums})
    scores = {"test_loss": math.nan}
    for name in dict.fromkeys(name for own in everyone for name in own):
        total, count = map(math.fsum, zip(*(own[name] for own in everyone if name in own), strict=True))
        scores[f"test_{name}"] = total / count
    if task.spec.score == "perplexity":
        scores["test_perplexity"] = math.exp(min(scores["test_loss"], 700))
    return scores


def _classified(outputs: list[Any], targets: list[Any]) -> tuple[float, dict[str, float]]:
    """Return the number of labels, their summed cross-entropy, and how many were predicted."""
    rows = [_by_label(output, target) for output, target in zip(outputs, targets, strict=True)]
    logits, labels = torch.cat(rows).float().cpu(), torch.cat([t.flatten() for t in targets]).long().cpu()
    return int((labels != _IGNORED).sum()), {
        "loss": F.cross_entropy(logits, labels, reduction="sum").item(),
        "accuracy": int((logits.argmax(1) == labels).sum()),
    }


def _by_label(output: Any, target: Any) -> Tensor:
    """Return a row of logits for each label. The classes are the last dimension, or else the second."""
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    has_labels = isinstance(target, Tensor) and not target.is_floating_point()
    if has_labels and isinstance(logits, Tensor) and logits.dim() > 1:
        for own in (logits, logits.movedim(1, -1)):
            if own.shape[:-1] == target.shape:
                return own.flatten(0, -2)

    def shown(value: Any) -> str:
        return f"{value.dtype} {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__

    raise ConfigError(
        f"score='accuracy' needs logits and class numbers, but the model gave {shown(logits)} for targets of "
        f"{shown(target)}; use score='loss'"
    )
