"""The user's loss, and each microbatch's weight in it.

Before a step, each microbatch gets its *share* of the batch's loss, by `loss_weight` or by its size. If the
loss then turns out to be a mean over more or fewer targets than that supposed, the microbatch's gradient is
weighted by its *density*, the targets counted for each sample. What all microbatches together counted is
known only when the step ends, and one factor on the step's gradient then makes up for it.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.jit import ScriptFunction, ScriptModule

from revpipe import tree
from revpipe.errors import ConfigError, RevpipeWarning
from revpipe.layers import extras
from revpipe.loss import ChunkedCrossEntropy
from revpipe.runtime.batch import Batch
from revpipe.runtime.observer import Observer
from revpipe.runtime.torch_losses import Mean, class_count, options_of, reduction

LossFn = Callable[[Any, Any], Tensor]
MISWEIGHTED = (
    "loss_fn counted another number of targets than the batch's size let revpipe expect, and this one step, "
    "which was added to earlier gradients, has that much too large or small a weight; pass loss_weight"
)
UNKNOWN_WEIGHT = (
    "add_loss needs each microbatch's weight before the step, but loss_fn divides by a count that differs "
    "between them; pass loss_weight, such as lambda target: (target != -100).sum()"
)


@dataclass(frozen=True)
class Objective:
    loss_fn: LossFn
    loss_weight: Callable[[Any], Any] | None = None

    def warn_if_doubtful(self) -> None:
        options = (options_of(self.loss_fn) or (False, {}))[1]
        if self.loss_weight and reduction(options) == "sum":
            doubt = "loss_weight makes a weighted mean of loss_fn's sums; leave it out for the batch's sum"
        elif not self.loss_weight and isinstance(self.loss_fn, ScriptModule | ScriptFunction):
            doubt = "what a scripted loss_fn divides by cannot be seen; pass loss_weight, such as len"
        else:
            return
        warnings.warn(doubt, RevpipeWarning, stacklevel=3)

    @property
    def repeatable(self) -> bool:
        return type(self.loss_fn) is ChunkedCrossEntropy or options_of(self.loss_fn) is not None

    def weights(self, batch: Batch) -> tuple[list[float], bool]:
        """Each microbatch's, and whether the loss has to be watched since they may prove wrong."""
        assert batch.targets is not None and batch.sizes is not None
        weigh = self.loss_weight or self._class_count(batch.targets)
        try:
            weights = list(map(float, map(weigh, batch.targets) if weigh else batch.sizes))
        except (AttributeError, TypeError) as error:
            if batch.targets[0] is not None:
                raise
            raise ConfigError(
                "loss_weight weighs the targets, so pass the labels in place of None"
            ) from error
        if not all(0 <= weight < math.inf for weight in weights):
            raise ConfigError(f"loss_weight must be finite and not negative, but gave {weights}")
        return weights, not (weigh or hasattr(self.loss_fn, "with_head"))

    def _class_count(self, targets: list[Any]) -> Callable[[Tensor], Tensor] | None:
        """For torch's cross-entropy, unless reading the count would wait for a GPU."""
        classifying, options = options_of(self.loss_fn) or (False, {})
        tensors = [*targets, *([] if options.get("weight") is None else [options["weight"]])]
        on_host = all(isinstance(tensor, Tensor) and tensor.is_cpu for tensor in tensors)
        # With class weights, smoothing makes a microbatch count even if its targets weigh nothing.
        smoothed = options.get("weight") is not None and options.get("label_smoothing")
        if smoothed or not (classifying and on_host and reduction(options) == "mean"):
            return None
        return None if any(t.is_floating_point() for t in targets) else lambda t: class_count(t, options)


def _on_a_part(head: Callable[[Any], Any], whole: Tensor, chunk: Tensor) -> Any:
    with extras.part(chunk.numel() / max(whole.numel(), 1)):
        return head(chunk)


def own_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


@dataclass
class _Shared:
    """What a step's microbatches have in common. It does not refer back to them.

    A cycle would keep the targets until Python next collects garbage, and they may be pinned memory.
    """

    objective: Objective
    gain: float  # a factor on all gradients
    unit: float = 0.0  # the density that backward takes for 1
    scale: float = 1.0  # the factor on the first mean


class MicrobatchLoss:
    """The Criterion of one microbatch. `size` is given if the loss is to be watched."""

    def __init__(
        self, shared: _Shared, target: Any, share: float, size: int | None, device: torch.device
    ) -> None:
        self._shared, self.share, self.size, self._device = shared, share, size, device
        # Leaves of our own catch a target's gradient, since all microbatches' targets share one graph.
        given = tree.needing_grad(target)
        self._target = tree.map_tensors(target, own_leaf) if given else target
        self.caught = list(zip(given, tree.needing_grad(self._target), strict=True))
        self.repeatable = shared.objective.repeatable
        self.is_sum = self.is_part_sum = False
        self.mean: Mean | None = None  # of which the loss is a multiple
        self.counts: list[Tensor | int] = []  # the divisors of all means that went into it
        self._observer: Observer | None = None

    def watching(self) -> AbstractContextManager[Any]:
        if self.size is None or not self.share:
            return nullcontext()
        self._observer = self._observer or Observer(self.size)
        return self._observer

    def __call__(self, head: Callable[[Any], Any], value: Any) -> Tensor:
        if not self.share:  # its mean would be 0/0, and so might its gradient
            head(value)
            return torch.zeros((), device=self._device)
        loss_fn, target = self._shared.objective.loss_fn, tree.to_device(self._target, self._device)
        if not self.repeatable:  # it may write to its target, which is a view of the caller's batch
            target = tree.map_tensors(target, Tensor.clone)
        if with_head := getattr(loss_fn, "with_head", None):
            loss = with_head(partial(_on_a_part, head, value), value, target)
        elif self.size is None:
            loss = loss_fn(head(value), target)
        else:
            output = head(value)
            with torch.compiler.set_stance("force_eager"), self.watching() as observer:
                loss = loss_fn(output, target)
            self._note(observer, loss)
            self._observer = None
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            gave = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise ConfigError(f"loss_fn must return the microbatch's mean as one number, but gave {gave}")
        return loss.reshape(())

    def _note(self, observer: Observer, loss: Any) -> None:
        shared, term = self._shared, observer.term(loss)
        if term.mean and self.size and not shared.unit:
            shared.unit, shared.scale = term.mean.nominal / self.size, term.scale
        # A factor that differs between microbatches has most likely undone the mean's division.
        self.mean = term.mean if term.scale == shared.scale or not shared.unit else None
        self.is_sum, self.is_part_sum = term.is_sum, bool(term.lacks) and not term.is_sum
        self.counts = [self.mean.divisor] if self.mean else observer.divisors

    def gradient(self, loss: Tensor) -> Tensor:
        shared = self._shared
        if not (self.mean and self.size):
            return torch.full_like(loss, (1.0 if self.is_sum else self.share) * shared.gain)
        count = self.mean.divisor
        if isinstance(count, Tensor):
            count = (torch.where(count > 0, count, 1) if self.mean.floored else count).double()
        factor = count / self.size / (shared.unit or 1.0) * (self.share * shared.gain)
        return factor.to(loss) if isinstance(factor, Tensor) else torch.full_like(loss, factor)


class Tally(NamedTuple):
    """A replica's microbatches, added up."""

    by_share: float  # their losses, each times its share
    by_count: float  # and also times its density
    mass: float  # their shares, each times its density
    unit: float  # the density that backward took for 1
    scale: float  # the factor on the first mean
    densities: frozenset[float]  # of the multiples of means; two at most
    divisors: frozenset[tuple[float, ...]]  # likewise, for each sample, of all losses
    unknown: bool  # some loss was no multiple of one of torch's
    part_sum: bool


class Losses:
    """Those of one step on a rank with the last stage. `gain` is a factor on all gradients."""

    def __init__(
        self,
        objective: Objective,
        targets: Sequence[Any],
        shares: Sequence[float],
        sizes: Sequence[int] | None,
        gain: float,
        device: torch.device,
    ) -> None:
        self._shared = _Shared(objective, gain)
        self.each = [
            MicrobatchLoss(self._shared, targets[m], share, sizes[m] if sizes else None, device)
            for m, share in enumerate(shares)
        ]

    def caught(self) -> list[tuple[Tensor, Tensor]]:
        """The targets that need a gradient, each with the leaf that has it."""
        return [pair for own in self.each for pair in own.caught]

    def counts(self) -> list[Tensor]:
        """What `tally` needs to have read."""
        return [torch.as_tensor(count) for own in self.each for count in own.counts]

    def tally(self, values: Sequence[float], counts: Sequence[float]) -> Tally:
        """`values` are the microbatches' losses. They are added in their order, whatever the schedule's."""
        by_share = by_count = mass = 0.0
        unit, remaining, densities, unknown = self._shared.unit or 1.0, iter(counts), set(), False
        divisors = set()
        for own, value in zip(self.each, values, strict=True):
            density = unit
            if own.counts and own.size:
                divisors.add(counted := tuple(next(remaining) / own.size for _ in own.counts))
                if own.mean:
                    densities.add(density := counted[0])
            unknown |= bool(own.share and not own.mean)
            part = value * (1.0 if own.is_sum else own.share) if density else 0.0
            by_share, by_count, mass = by_share + part, by_count + part * density, mass + own.share * density
            if own.mean and own.mean.floored and own.size and not density:
                by_count += value * own.share / own.size
        part_sum = any(own.is_part_sum for own in self.each)
        sums = by_share, by_count, mass
        first_mean = self._shared.unit, self._shared.scale
        return Tally(*sums, *first_mean, _extremes(densities), _extremes(divisors), unknown, part_sum)


def _extremes(values: set[Any]) -> frozenset[Any]:
    return frozenset(sorted(values)[:: max(len(values) - 1, 1)])


class Total(NamedTuple):
    loss: float
    factor: float  # by which this replica's gradient is still to be multiplied
    uneven: bool  # some replica's factor is not 1
    doubt: str | None


def total(tallies: Sequence[Tally], replica: int) -> Total:
    """From each replica's tally."""
    densities = frozenset().union(*(tally.densities for tally in tallies))
    units, doubt = {tally.unit for tally in tallies} - {0.0}, None
    divisors = frozenset().union(*(tally.divisors for tally in tallies))
    unknown = any(tally.unknown for tally in tallies) or len({t.scale for t in tallies if t.unit}) > 1
    if any(tally.part_sum for tally in tallies):
        doubt = (
            "loss_fn scales a sum or mixes it with other terms, and the microbatches' losses are averaged; "
            "divide the sum by the microbatch's size, or pass loss_weight=len if the average is meant"
        )
    elif len(divisors) > 1 and unknown:
        doubt = (
            "loss_fn divides by a number that differs between microbatches, so the loss may not be the whole "
            "batch's; pass loss_weight, such as lambda target: (target != -100).sum(), or len"
        )
    if (not units and 0.0 not in densities) or (len(units) == 1 and densities == units):
        return Total(math.fsum(tally.by_share for tally in tallies), 1.0, False, doubt)
    if not (mass := math.fsum(tally.mass for tally in tallies)):
        return Total(math.nan, 1.0, False, doubt)
    loss = math.fsum(tally.by_count for tally in tallies) / mass
    return Total(loss, (tallies[replica].unit or 1.0) / mass, True, doubt)
