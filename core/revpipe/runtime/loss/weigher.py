"""Finds each step's weighting of its microbatches before the step, and checks it afterwards.

It takes the first of these that it can:

    1. what the loss declares
    2. what its rules say of the counts that were foretold from the batch
    3. what they say of the counts that a dry run shows
    4. new rules, from an examination

Every rank has one, and all of them know the same.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from torch import Tensor

from revpipe.errors import ConfigError
from revpipe.runtime.batch import Batch, Piece, named_tensors
from revpipe.runtime.loss import counts
from revpipe.runtime.loss.counts import Counter, agreed, are_proportional, shares_of
from revpipe.runtime.loss.criteria import Weighting
from revpipe.runtime.loss.examination import Analysis, Examination, ForwardPasses
from revpipe.runtime.loss.head import MIXES_POSITIONS, HeadTrial
from revpipe.runtime.loss.objective import Objective
from revpipe.runtime.loss.rules import LOSS, SAMPLES, SUM, CountTable
from revpipe.runtime.loss.torch_losses import TorchLoss

_MOST_MISSES = 8  # a loss that keeps changing its ways would have many steps repeated
_MOST_COUNTERS = 3  # that foretell one subject's weights

Weights = dict[int, list[float]]  # by subject, for the microbatches of all replicas


class ExpectedCounts(NamedTuple):
    """What one rank can tell of its replica's microbatches before a step."""

    declared: list[float] = []  # noqa: RUF012
    counted: counts.Predicted = {}  # noqa: RUF012


class Weigher:
    def __init__(self, objective: Objective) -> None:
        self._objective, self._head_is_tried = objective, not objective.runs_head
        self._analysis: Analysis | None = None
        self._counters: dict[int, list[Counter]] = {}  # by subject: those that have always been right
        self._wanted: list[Counter] = []
        self._class_weights: list[Tensor] = []
        self._weights: Weights = {}  # of the running step
        self._misses, self._must_measure = 0, False

    def expect(self, batch: Batch, is_first: bool, is_last: bool) -> ExpectedCounts:
        if self._objective.is_declared:
            return ExpectedCounts(self._objective.declared_weights(batch.targets or []) if is_last else [])
        return ExpectedCounts(counted=self._predict(self._wanted, batch, is_first, is_last))

    def _predict(self, wanted: Sequence[Counter], batch: Batch, first: bool, last: bool) -> counts.Predicted:
        tensors = _tensors(batch, first, last) if wanted else []
        return counts.predict(wanted, tensors, self._class_weights) if tensors else {}

    def weighting(
        self,
        model: ForwardPasses,
        sizes: Sequence[Sequence[int]],
        expected: Sequence[Sequence[ExpectedCounts]],
        guards_nan: bool,
    ) -> Weighting:
        """Return this replica's. `sizes` are each replica's microbatches', and `expected` its ranks'."""
        self._weights, everyones = {}, [size for own in sizes for size in own]
        own = slice(*list(pairwise([0, *accumulate(map(len, sizes))]))[model.mesh.replica])
        if self._objective.is_declared:
            self._try_head(model, everyones)
            return self._declared([w for ranks in expected for rank in ranks for w in rank.declared], own)
        if len(everyones) < 2 or not any(everyones):
            return Weighting(self._objective.loss_fn, [1.0] * len(model.sizes), is_empty=not any(everyones))
        predicted = _merged([[rank.counted for rank in ranks] for ranks in expected], sizes)
        if self._predict_weights(predicted, everyones):
            return replace(self._weighting(predicted, sizes, model.mesh.replica, own), guards_nan=guards_nan)
        return self._weighting(self._measure_weights(model, sizes), sizes, model.mesh.replica, own)

    def confirms(self, table: CountTable) -> bool:
        """Say whether the step's weighting was right. `table` covers all replicas' microbatches."""
        analysis = self._analysis
        if analysis is None or not self._weights:
            return True
        is_right = all(self._fits(subject, table) for subject in self._weights)
        if not is_right:
            self._misses += _MOST_MISSES if self._must_measure else 1
        elif not analysis.lasts:
            self._analysis = None
        self._must_measure = not is_right
        return is_right

    def _fits(self, subject: int, table: CountTable) -> bool:
        assert self._analysis
        if subject not in self._analysis.rules:  # the outputs waited, and the loss saw all or none of them
            return all(subject in own for own in table)
        # A microbatch that counted for nothing was known from a dry run, and its loss was not called.
        pairs = zip(self._weights[subject], table, self._weights[LOSS], strict=True)
        used = [(weight, own.get(subject)) for weight, own, share in pairs if share]
        if not all(seen for _, seen in used):
            return False
        found = self._analysis.rules[subject].weights([seen for _, seen in used if seen])
        return found is not None and are_proportional(found, [weight for weight, _ in used])

    # A loss that declares its weighting

    def _declared(self, weights: list[float], own: slice) -> Weighting:
        objective, total = self._objective, math.fsum(weights)
        loss_fn, shares = objective.loss_fn, shares_of(weights)
        if not objective.loss_weight and (known := TorchLoss.of(loss_fn)):
            if known.is_sum:
                return Weighting(loss_fn, [1.0] * len(shares[own]), repeatable=True, is_declared=True)
            if total and (summed := known.summed()):
                loss_fn, shares = summed, [1 / total] * len(shares)
        return Weighting(loss_fn, shares[own], objective.repeatable, is_empty=not total, is_declared=True)

    def _try_head(self, model: ForwardPasses, everyones: Sequence[int]) -> None:
        if self._head_is_tried or not any(everyones):
            return
        trial, pieces = HeadTrial(), [[Piece(0, 0, size)] for size in model.sizes[:1] if size]
        batch = model.batch.regrouped(model.sizes, pieces)
        model.dry_run(batch, batch.sizes or (), [trial] if model.is_last else [])
        if any(model.mesh.gather(trial.mixes)):
            raise ConfigError(MIXES_POSITIONS)
        self._head_is_tried = True

    # Any other loss

    def _predict_weights(self, predicted: counts.Predicted, sizes: list[int]) -> bool:
        """Find the weights without running anything, if that can be done."""
        analysis = self._analysis
        if not analysis or self._must_measure or (analysis.items and analysis.items.counter not in predicted):
            return False
        for subject, rule in analysis.rules.items():
            guesses = [predicted.get(counter, []) for counter in _likeliest(self._counters[subject])]
            if rule.is_sum or SAMPLES in rule.columns:
                guesses.append([1.0] * len(sizes) if rule.is_sum else list(map(float, sizes)))
            # Only a dry run could show that a weight is rightly 0, since the loss is then not called.
            if not all(guesses) or not (weights := agreed(guesses)) or not all(weights):
                return False
            self._weights[subject] = weights
        return True

    def _measure_weights(self, model: ForwardPasses, sizes: Sequence[Sequence[int]]) -> counts.Predicted:
        """Find the weights from a dry run. Return what the counters foretell of this batch."""
        analysis, is_erratic = self._analysis, self._misses >= _MOST_MISSES
        weighs = not (self._objective.over_batch or is_erratic or (analysis and analysis.way != "weighs"))
        examination = Examination(model, self._objective, weighs)
        survey = examination.survey
        if is_erratic and analysis and analysis.way == "waits":
            analysis = Analysis("merges")
        elif is_erratic or not analysis or not _covers(analysis, examination) or analysis.items:
            analysis, self._misses = examination.analysis(), 0 if is_erratic else self._misses
        self._analysis, self._class_weights = analysis, survey.class_weights
        self._weights = {s: rule.weights(examination.seen(s)) or [] for s, rule in analysis.rules.items()}

        tensors = _tensors(model.batch, model.is_first, model.is_last)
        candidates = (
            counts.counters(tensors[0], survey.padding_values, len(survey.class_weights)) if tensors else ()
        )
        wanted = [*candidates, *([analysis.items.counter] if analysis.items else [])]
        everyone = model.mesh.gather(self._predict(wanted, model.batch, model.is_first, model.is_last))
        by_replica = [model.mesh.in_replica(everyone, replica)[::-1] for replica in range(len(sizes))]
        predicted = _merged(by_replica, sizes)
        self._learn_counters(analysis, predicted)
        return predicted

    def _learn_counters(self, analysis: Analysis, predicted: counts.Predicted) -> None:
        earlier, self._counters = self._counters, {}
        for subject, rule in analysis.rules.items():
            right = [c for c, own in predicted.items() if are_proportional(own, self._weights[subject])]
            lasting = [counter for counter in right if counter in earlier.get(subject, ())]
            self._counters[subject] = [] if rule.columns in ((SAMPLES,), (SUM,)) else lasting or right
        likeliest = [counter for own in self._counters.values() for counter in _likeliest(own)]
        self._wanted = list(
            dict.fromkeys([*likeliest, *([analysis.items.counter] if analysis.items else [])])
        )

    def _weighting(
        self, predicted: counts.Predicted, sizes: Sequence[Sequence[int]], replica: int, own: slice
    ) -> Weighting:
        analysis, loss_fn, weights = self._analysis, self._objective.loss_fn, self._weights
        assert analysis
        share = 1 / sum(map(any, sizes))  # the replicas' own losses are averaged
        if analysis.way == "merges":
            return Weighting(loss_fn, [share] if any(sizes[replica]) else [], merges=True)
        waits, everyones = analysis.way == "waits", [float(size) for each in sizes for size in each]
        weights.setdefault(LOSS, everyones)

        def factors(subject: int) -> list[float]:
            found = weights.get(subject, everyones)
            if subject in analysis.rules and analysis.rules[subject].is_sum:
                return found[own]
            return shares_of(found[own]) if waits else shares_of(found)[own]

        shares = [share * part for part in factors(LOSS)] if waits else factors(LOSS)
        pooled = {subject: factors(subject) for subject in analysis.rules.keys() - {LOSS}}
        weighting = Weighting(loss_fn, shares, False, waits, False, frozenset(weights), pooled, analysis.dims)
        is_empty = not all(map(any, weights.values()))
        if analysis.items:
            labels = predicted[analysis.items.counter]
            pooled[analysis.items.output] = factors(analysis.items.output)
            counted = math.fsum(labels[own] if waits else labels)
            weighting = replace(weighting, items=(counted, pooled[analysis.items.output]))
            is_empty |= not any(labels)
        return replace(weighting, structure=analysis.structure, is_empty=is_empty and not waits)


def _covers(analysis: Analysis, examination: Examination) -> bool:
    survey = examination.survey
    if analysis.way == "waits" and (
        survey.structures != {analysis.structure} or len(survey.plain_values) > 1
    ):
        return False
    return all(rule.weights(examination.seen(s)) is not None for s, rule in analysis.rules.items())


def _tensors(batch: Batch, is_first: bool, is_last: bool) -> list[dict[str, Tensor]]:
    """Return each microbatch's, of the arguments that this rank speaks for."""
    used = {
        n: own for n, own in batch.arguments().items() if (is_last if n == "targets" else is_first) and own
    }
    return [
        {k: t for name, own in used.items() for k, t in named_tensors(name, own[m % len(own)]).items()}
        for m in range(len(batch.sizes or ()) if used else 0)
    ]


def _merged(
    counted: Sequence[Sequence[counts.Predicted]], sizes: Sequence[Sequence[int]]
) -> counts.Predicted:
    """Return what the counters say of all replicas' microbatches. `counted` is by replica and rank."""
    predicted = {}
    for counter in dict.fromkeys(counter for ranks in counted for rank in ranks for counter in rank):
        parts = [next(filter(None, (rank.get(counter) for rank in ranks)), []) for ranks in counted]
        if list(map(len, parts)) == list(map(len, sizes)):
            predicted[counter] = [count for part in parts for count in part]
    return predicted


def _likeliest(counters: Sequence[Counter]) -> list[Counter]:
    """Return the first for each of a few tensors. They soon differ if one of them is wrong."""
    by_tensor = {counter.tensor: counter for counter in reversed(counters)}
    return [counter for counter in counters if by_tensor[counter.tensor] is counter][:_MOST_COUNTERS]
