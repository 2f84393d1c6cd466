"""Runs the Trainer's batches through a pipeline. Every rank has them, and each replica takes a part.

An optimizer's step has n batches, and a pipeline gives the mean of their losses. If the Trainer adds those up
instead, as it does when each is divided by all the step's labels, each is first multiplied by n.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from revpipe import tree
from revpipe.distributed.norm import divide_gradients
from revpipe.errors import ConfigError
from revpipe.layers.side import NUM_ITEMS
from revpipe.own_forward.parent import called_through
from revpipe.pipeline import Pipeline
from revpipe.runtime.batch import joined, rows_of
from revpipe.runtime.loss.counts import IGNORED
from revpipe.trainer import trl_metrics
from revpipe.trainer.arguments import microbatching
from revpipe.trainer.losses import ComputeLoss, Predictions, has_stock_loss, the_loss

Batch = dict[str, Any]


class Batches:
    """It builds the trainer's Pipeline. `options` are the user's arguments for that."""

    def __init__(self, trainer: Any, options: dict[str, Any]) -> None:
        self._trainer, args = trainer, trainer.args
        self._is_split, microbatches = microbatching(args, options, getattr(trainer, "padding_free", False))
        self._waiting: list[Batch] = []  # for the last batch of their step
        self.metrics: dict[str, list[float]] = defaultdict(list)  # of the training steps since the last log
        sampled = list(options.get("sample") or ())[:1]
        items = None if has_stock_loss(trainer) else trainer._get_num_items_in_batch(sampled, args.device)
        with self._through(ComputeLoss(trainer, items, 1, self._is_split)):
            self.pipe = Pipeline(
                trainer.model,
                loss_fn=the_loss,
                loss_weight=None if self._is_split else lambda _: 1,
                device=args.device,
                **{"timeout": args.ddp_timeout, **options, "num_microbatches": microbatches},
            )

    def checked(self, inputs: Any) -> Batch:
        """Return the batch on the device, unless the ranks have read different ones."""
        tensors = tree.tensors_in(dict(inputs))
        own = [zlib.crc32(tree.as_bytes(tensor.cpu().contiguous()).numpy().data) for tensor in tensors]
        for rank, theirs in enumerate(everyone := self.pipe.mesh.gather(own)):
            if theirs != everyone[0]:
                raise ConfigError(
                    f"rank 0 and rank {rank} have read different batches; give every rank the same data, "
                    "with a seed for each shuffle or split, as in train_test_split(seed=0)"
                )
        return dict(self._trainer._prepare_inputs(inputs))

    def train(self, batch: Batch, items: Any, is_summed: bool) -> float:
        """Take the next batch of an optimizer's step, and return what it adds to that step's loss."""
        trainer = self._trainer
        count, is_last = trainer.current_gradient_accumulation_steps, trainer.accelerator.sync_gradients
        factor = count if is_summed else 1
        if self._is_split:
            loss = self._loss(self.pipe.step, [batch], items, factor)
            if is_last and count > 1:
                divide_gradients(self.pipe.parameters(), count)
            return loss / count
        self._waiting.append(batch)
        if not is_last:
            return 0.0
        batches, self._waiting = self._waiting[-count:], []
        return self._loss(self.pipe.step, batches, items, factor)

    def evaluate(self, batch: Batch, items: Any) -> float:
        return self._loss(self.pipe.evaluate, [batch], items, 1)

    def predict(self, batch: Batch, predictions: Predictions, preprocess: Callable[[Any, Batch], Any]) -> Any:
        """Return the batch's predictions on every rank. `preprocess` shrinks them before they travel."""
        pipe, own, found = self.pipe, self._own_part([batch]), None
        with self._through(predictions):
            outputs = pipe.predict(own)
        with pipe.mesh.control.together(), torch.no_grad():
            if outputs is not None:
                rows = own[0] if isinstance(own, list) else own
                shrunk = preprocess(outputs[0] if isinstance(own, list) else outputs, rows)
                found = tree.map_tensors(shrunk, Tensor.cpu), rows_of(rows)
        parts, sizes = zip(*filter(None, pipe.mesh.gather(found)), strict=True)
        return tree.to_device(parts[0] if len(parts) == 1 else joined(parts, sizes), pipe.device)

    @contextmanager
    def _through(self, caller: Callable[..., Any]) -> Iterator[None]:
        with called_through(caller), self._trainer.accelerator.autocast():
            yield

    def _own_part(self, batches: list[Batch]) -> Batch | list[Batch]:
        """Return this replica's rows of the one batch that is split, or else its whole batches."""
        replica, replicas = self.pipe.replica, self.pipe.mesh.replicas
        if not (self._is_split and _can_be_split(batches[0])):
            return batches[replica::replicas]
        rows = rows_of(batches[0])
        start, end = (math.ceil(rows * number / replicas) for number in (replica, replica + 1))
        return tree.rows(batches[0], slice(start, end), rows) if start < end else []  # type: ignore[no-any-return]

    def _loss(self, call: Callable[..., Tensor], batches: list[Batch], items: Any, factor: int) -> float:
        """Return the mean of the batches' losses, each times `factor`."""
        if items is not None and has_stock_loss(self._trainer):
            batches = [{**batch, NUM_ITEMS: items} for batch in batches]
        with self._through(ComputeLoss(self._trainer, items, factor, self._is_split)):
            loss = call(self._own_part(batches), None).item()
        if self.pipe.is_loss_unsplit and self.pipe.mesh.replicas > 1:
            self.pipe.zero_grad()
            raise ConfigError(
                "this loss may need all of a batch's samples, so replicas cannot share a batch; give each "
                "whole ones, with gradient_accumulation_steps and pipeline={'num_microbatches': 1}"
            )
        others = trl_metrics.note(self._trainer, self.pipe.metrics, batches)
        if self._trainer.model.training:
            for name, value in others.items():
                self.metrics[name].append(value)
        return loss


def _can_be_split(batch: Batch) -> bool:
    """Each tensor needs a row for each sample. Without labels to weigh by, only the loss knows its value."""
    lengths = {len(tensor) for tensor in tree.tensors_in(batch) if tensor.dim()}
    labels = batch.get("labels")
    if isinstance(labels, Tensor) and labels.dim() > 1 and (labels[..., 1:] == IGNORED).all():
        return False
    return len(lengths) == 1
