"""Runs the Trainer's batches through a pipeline. Every rank has them, and each replica takes a part."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from revpipe import tree
from revpipe.distributed.norm import divide_gradients
from revpipe.errors import ConfigError
from revpipe.layers.side import NUM_ITEMS
from revpipe.own_forward.parent import called_through
from revpipe.pipeline import Pipeline
from revpipe.runtime.batch import joined
from revpipe.runtime.loss.counts import IGNORED
from revpipe.trainer.arguments import microbatching
from revpipe.trainer.losses import ComputeLoss, note_trl_metrics, outputs_for_metrics, rows_of, the_loss

Batch = dict[str, Any]


class Batches:
    """It builds the trainer's Pipeline. `options` are the user's arguments for that."""

    def __init__(self, trainer: Any, options: dict[str, Any]) -> None:
        self._trainer, args = trainer, trainer.args
        self._is_split, microbatches = microbatching(args, options, getattr(trainer, "padding_free", False))
        self.metrics: dict[str, list[float]] = defaultdict(list)  # of the training steps since the last log
        with self._through(ComputeLoss(trainer, 1, has_items=False, is_split=self._is_split)):
            self.pipe = Pipeline(
                trainer.model,
                loss_fn=the_loss,
                loss_weight=None if self._is_split else lambda _: 1,
                device=args.device,
                **{"timeout": args.ddp_timeout, **options, "num_microbatches": microbatches},
            )

    @contextmanager
    def _through(self, caller: Callable[..., Any]) -> Iterator[None]:
        with called_through(caller), self._trainer.accelerator.autocast():
            yield

    def _rows(self, batch: Batch) -> Batch | list[Batch]:
        """Return this replica's. A batch with a tensor that has no row for each sample stays in one piece."""
        lengths = {len(tensor) for tensor in tree.tensors_in(batch) if tensor.dim()}
        replica, replicas = self.pipe.replica, self.pipe.mesh.replicas
        if len(lengths) != 1:
            return [batch][replica:]
        rows = lengths.pop()
        start, end = (-(-rows * number // replicas) for number in (replica, replica + 1))
        return tree.rows(batch, slice(start, end), rows) if start < end else []  # type: ignore[no-any-return]

    def _loss(self, call: Callable[..., Tensor], batches: list[Batch], items: Any, factor: int) -> float:
        """Return the mean of the batches' losses, each times `factor`. If they are split, there is one."""
        batches = [batch if items is None else {**batch, NUM_ITEMS: items} for batch in batches]
        own = (
            self._rows(*batches) if self._is_split else batches[self.pipe.replica :: self.pipe.mesh.replicas]
        )
        with self._through(ComputeLoss(self._trainer, factor, items is not None, self._is_split)):
            loss = call(own, None).item()
        if self.pipe.is_loss_unsplit and self.pipe.mesh.replicas > 1:
            self.pipe.zero_grad()
            raise ConfigError(
                "this loss needs all of a batch's samples, so replicas cannot share a batch; give each whole "
                "ones, with gradient_accumulation_steps and pipeline={'num_microbatches': 1}"
            )
        others = note_trl_metrics(self._trainer, self.pipe.metrics, batches)
        if self._trainer.model.training:
            for name, value in others.items():
                self.metrics[name].append(value)
        if math.isnan(loss) and items and all((own["labels"][..., 1:] == IGNORED).all() for own in batches):
            return 0.0  # the others of its step have all the labels
        return loss

    def train(self, batches: list[Batch], items: Any, are_parts: bool) -> float:
        """Compute the gradients of an optimizer's step, and return its loss.

        With `are_parts` that is the sum of the batches' losses, and otherwise their mean.
        """
        calls = [[batch] for batch in batches] if self._is_split else [batches]
        losses = [self._loss(self.pipe.step, own, items, len(batches) if are_parts else 1) for own in calls]
        if len(calls) > 1:
            divide_gradients(self.pipe.parameters(), len(calls))
        return sum(losses) / len(calls)

    def evaluate(self, batch: Batch, items: Any) -> float:
        return self._loss(self.pipe.evaluate, [batch], items, 1)

    def predict(self, batch: Batch, has_loss: bool, ignored: list[str], preprocess: Any) -> Any:
        """Return the batch's predictions on every rank. `preprocess` shrinks them before they travel."""
        pipe, own, found = self.pipe, self._rows(batch), None
        with self._through(partial(outputs_for_metrics, self._trainer, has_loss, ignored)):
            outputs = pipe.predict(own)
        with pipe.mesh.control.together(), torch.no_grad():
            if outputs is not None:
                (own, outputs) = (own[0], outputs[0]) if isinstance(own, list) else (own, outputs)
                outputs = outputs[0] if isinstance(outputs, tuple) and len(outputs) == 1 else outputs
                found = tree.map_tensors(preprocess(outputs, own), Tensor.cpu), rows_of(own)
        parts, sizes = zip(*filter(None, pipe.mesh.gather(found)), strict=True)
        return tree.to_device(parts[0] if len(parts) == 1 else joined(parts, sizes), pipe.device)
