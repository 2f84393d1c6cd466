"""A dry run of the batch, which shows what the model returns, and what the loss counts in each microbatch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from revpipe import tree
from revpipe.errors import is_out_of_memory
from revpipe.runtime.loss import outputs
from revpipe.runtime.loss.criteria import Inspection
from revpipe.runtime.loss.lineage import Lineage
from revpipe.runtime.loss.objective import LossFn, one_number
from revpipe.runtime.loss.outputs import Dims, Output
from revpipe.runtime.loss.rules import LOSS, CountTable, count_table
from revpipe.runtime.loss.tracer import LossTracer
from revpipe.runtime.loss.trial import quietly


@dataclass
class Survey:
    """What a dry run showed. The last stage of each replica makes one, and all ranks get their sum."""

    table: CountTable = field(default_factory=list)
    structures: set[tuple[Any, ...]] = field(default_factory=set)  # of the outputs
    plain_values: set[tuple[Any, ...]] = field(default_factory=set)  # among them
    scalars: set[int] = field(default_factory=set)  # the outputs that are one float
    not_rows: set[int] = field(default_factory=set)  # those that do not look like rows
    pooled: set[int] = field(default_factory=set)  # those in which the model has made one number of many
    read: set[int] = field(default_factory=set)  # those that the loss uses
    failed: bool = False  # the loss raised an error on a microbatch, or was not called
    stashed: bool = False  # it uses a tensor that a layer has left somewhere
    padding_values: set[float] = field(default_factory=set)  # numbers that may stand for padding
    class_weights: list[Tensor] = field(default_factory=list)

    @property
    def outputs(self) -> set[int]:
        return set(range(max(map(len, self.structures), default=0)))

    @property
    def guessed_dims(self) -> Dims:
        return dict.fromkeys(self.outputs - self.not_rows, 0)

    @staticmethod
    def of_all(surveys: Sequence["Survey"]) -> "Survey":
        total = Survey(class_weights=max((own.class_weights for own in surveys), key=len))
        for own in surveys:
            total.table += own.table
            for name, value in vars(own).items():
                if isinstance(value, set):
                    getattr(total, name).update(value)
            total.failed |= own.failed
            total.stashed |= own.stashed
        return total


class Surveyor:
    """Its `criteria` make a Survey of the microbatches with those targets. `loss_fn` may be None."""

    template: Output  # the first microbatch's output

    def __init__(
        self, loss_fn: LossFn | None, targets: Sequence[Any], sizes: Sequence[int], device: torch.device
    ) -> None:
        self._loss_fn, self._targets, self._sizes, self._device = loss_fn, targets, sizes, device
        self._survey = Survey(failed=loss_fn is None)
        self.criteria = [Inspection(partial(self._see, m)) for m in range(len(sizes))]

    def finish(self) -> Survey:
        criteria, self.criteria = self.criteria, []  # they refer back to this object
        self._survey.table = count_table([own.lineages for own in criteria], self._sizes[: len(criteria)])
        return self._survey

    def _see(
        self, microbatch: int, output: Output, lineages: dict[int, Lineage], within_model: LossTracer
    ) -> None:
        survey, tensors = self._survey, output.tensors
        survey.structures.add(outputs.structure(tensors).signature)
        survey.plain_values.add(output.plain_values)
        survey.scalars |= {n for n, t in enumerate(tensors) if not t.dim() and t.is_floating_point()}
        survey.not_rows |= {*range(len(tensors))} - output.guessed_dims(self._sizes[microbatch]).keys()
        survey.pooled |= {number for number, lineage in lineages.items() if lineage.pools}
        self._note(within_model)
        if not survey.failed and (lineage := self._call_loss(output, self._targets[microbatch])):
            lineages[LOSS] = lineage
            survey.read |= lineage.outputs
            survey.stashed |= lineage.stashed
        if microbatch == 0:
            kept = [
                t.detach() if n in survey.read else t.new_zeros(()).expand(t.shape)
                for n, t in enumerate(tensors)
            ]
            self.template = output._replace(tensors=kept)

    def _call_loss(self, output: Output, target: Any) -> Lineage | None:
        assert self._loss_fn
        target = tree.map_tensors(target, lambda tensor: tensor.detach().to(self._device, copy=True))
        tracer, value = LossTracer(output.tensors, thorough=True), output.value()
        try:
            with quietly(), tracer.tracing():
                loss = self._loss_fn(value, target)
            one_number(loss)
        except Exception as error:  # it may well need the whole batch
            if is_out_of_memory(error):
                raise
            self._survey.failed = True
            return None
        self._note(tracer)
        lineage = tracer.lineage_of(loss)
        return lineage._replace(
            counts=tuple(count._replace(term=None) for count in lineage.counts), intermediates=frozenset()
        )

    def _note(self, tracer: LossTracer) -> None:
        self._survey.padding_values |= tracer.padding_values
        self._survey.class_weights = max(self._survey.class_weights, tracer.class_weights, key=len)
