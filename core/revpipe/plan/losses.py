"""What the planner runs in place of the loss, and what a loss that waits for all outputs costs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from revpipe import tree
from revpipe.errors import is_out_of_memory
from revpipe.measure.memory import Meter
from revpipe.plan.sample import Sample
from revpipe.runtime.batch import concatenated
from revpipe.runtime.loss import outputs
from revpipe.runtime.loss.criteria import MicrobatchLoss, Weighting
from revpipe.runtime.loss.objective import LossFn, Objective, one_number
from revpipe.runtime.loss.outputs import Output
from revpipe.runtime.loss.trial import quietly
from revpipe.tree import own_leaf


def _sum_of(output: Any) -> Tensor:
    tensors = [tensor for tensor in Output.of(output).tensors if tensor.is_floating_point()]
    return torch.stack([tensor.sum().float() for tensor in tensors]).sum()


def _forgiving(loss_fn: LossFn, output: Any, target: Any) -> Tensor:
    """A loss that needs the whole batch may well fail on a microbatch."""
    try:
        return one_number(loss_fn(output, target))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return _sum_of(output)


class MeasuredLoss:
    """`waiting` is the weighting of a loss that is known to wait."""

    def __init__(self, objective: Objective, whole_batch: Weighting | None, device: torch.device) -> None:
        self._objective, self._whole_batch, self._device = objective, whole_batch, device
        self._outputs: dict[int, Output] = {}  # on the meta device, by the microbatch's size

    def criterion(self, sample: Sample) -> MicrobatchLoss:
        loss_fn = self._objective.loss_fn
        if self._whole_batch:
            loss_fn = partial(self._note, sample.size)
        elif not self._objective.is_declared:
            loss_fn = partial(_forgiving, loss_fn)
        repeatable = self._objective.repeatable or bool(self._whole_batch)
        weighting = Weighting(loss_fn, [1.0], repeatable, is_declared=self._objective.is_declared)
        return MicrobatchLoss(weighting, 0, sample.targets, 1.0, self._device)

    def _note(self, size: int, output: Any, target: Any) -> Tensor:
        if size not in self._outputs:
            own = Output.of(output)
            blanks = [torch.empty_like(t, device="meta").requires_grad_(t.requires_grad) for t in own.tensors]
            self._outputs[size] = own._replace(tensors=blanks)
        return _sum_of(output)

    def waiting_bytes(self, sample: Sample, budget: float) -> int:
        """Return the peak of the whole batch's outputs and their loss, if they wait."""
        if not (whole_batch := self._whole_batch):
            return 0
        size = max(self._outputs)
        blank, number = self._outputs[size], -(-sample.batch_size // size)
        if (least := 2 * number * sum(tensor.nbytes for tensor in blank.tensors)) > budget:
            return least  # the device may have no room to try
        targets = concatenated([sample.cut_to(size).targets] * number, [size] * number)
        pooled = dict.fromkeys(whole_batch.pooled, [1 / number] * number)
        with Meter(self._device) as meter, torch.enable_grad(), quietly():
            apart = [blank._replace(tensors=list(map(self._filled, blank.tensors))) for _ in range(number)]
            output = outputs.joined(apart, whole_batch.dims, pooled).value()
            targets = tree.map_tensors(tree.to_device(targets, self._device), own_leaf)
            loss = _forgiving(whole_batch.loss_fn, output, targets)
            del output
            leaves = [tensor for own in apart for tensor in own.tensors if tensor.requires_grad]
            if leaves and loss.requires_grad:
                torch.autograd.grad(loss, leaves, allow_unused=True)
            meter.mark()
        return max(meter.readings[0].peak, least)

    def _filled(self, blank: Tensor) -> Tensor:
        values = torch.zeros_like(blank, device=self._device)
        return values.uniform_().requires_grad_(blank.requires_grad) if blank.is_floating_point() else values
