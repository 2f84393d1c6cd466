"""Learns from dry runs and trials how a loss that declares nothing adds up. All ranks take part."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Protocol, TypeVar

import torch
from torch import Tensor

from revpipe.distributed.mesh import Mesh
from revpipe.layers.context import Criterion
from revpipe.layers.random_state import random_state_kept
from revpipe.layers.snapshot import state_kept
from revpipe.runtime.batch import Batch
from revpipe.runtime.loss import items
from revpipe.runtime.loss.items import Items
from revpipe.runtime.loss.objective import Objective
from revpipe.runtime.loss.outputs import Dims
from revpipe.runtime.loss.pooling import Form, OutputComparison, Pooling, two_pieces
from revpipe.runtime.loss.rules import LOSS, CountRow, Rule
from revpipe.runtime.loss.survey import Survey, Surveyor
from revpipe.runtime.loss.trial import Rows, Trial, Verdict, combined

T = TypeVar("T")
_MOST_TELLING = 5


class ForwardPasses(Protocol):
    """This rank's part in one call of `step` or `evaluate`."""

    mesh: Mesh
    batch: Batch
    sizes: Sequence[int]  # of this replica's microbatches
    is_first: bool
    is_last: bool
    takes_num_items: bool

    @property
    def is_coarse(self) -> bool:
        """It is true if it computes in sixteen bits."""

    def dry_run(
        self, batch: Batch, sizes: Sequence[int], criteria: Sequence[Criterion], eval_mode: bool = False
    ) -> None:
        """Run the forward passes, and leave no trace of them."""


@dataclass(frozen=True)
class Analysis:
    """The microbatches' losses are weighted, or their outputs wait for one call, or the batch is merged."""

    way: Literal["weighs", "waits", "merges"]
    rules: dict[int, Rule] = field(default_factory=dict)  # by subject
    dims: Dims = field(default_factory=dict)
    structure: tuple[Any, ...] = ()
    items: Items | None = None
    lasts: bool = True  # if not, this batch showed too little, and the next is examined too


class Examination:
    """Making it runs the survey. With `weighs`, the loss is tried too, and not only the model's outputs."""

    def __init__(self, model: ForwardPasses, objective: Objective, weighs: bool) -> None:
        self._model, self._mesh, self._loss_fn, self._is_sure = model, model.mesh, objective.loss_fn, True
        self._over_batch = objective.over_batch
        self._surveyor = Surveyor(
            self._loss_fn if weighs else None,
            model.batch.targets or [],
            model.sizes if model.is_last else (),
            self._mesh.device,
        )
        model.dry_run(model.batch, model.sizes, self._surveyor.criteria)
        surveys = self._from_last_stages(self._surveyor.finish)
        self.survey, self._own_table = Survey.of_all(surveys), surveys[self._mesh.replica].table

    def seen(self, subject: int) -> list[CountRow]:
        """Return that subject's in all replicas' microbatches."""
        return [own.get(subject, CountRow((), ())) for own in self.survey.table]

    def analysis(self) -> Analysis:
        survey = self.survey
        if survey.stashed or len(survey.structures) > 1 or len(survey.plain_values) > 1:
            return Analysis("merges")
        declared = self._items()
        known = {declared.output} if declared else set()
        is_plain = not any(survey.plain_values) and survey.read <= survey.guessed_dims.keys() | known
        if is_plain and (rule := self._rule_of_loss(survey.guessed_dims)):
            return self._weighing({LOSS: rule}, declared)

        pooling = self._pooling()
        if pooling is None:
            return Analysis("merges")
        verdicts = {n: own for n, own in pooling.verdicts.items() if n not in known}
        rules = {n: rule for n, own in verdicts.items() if (rule := self._rule(n, own))}
        if self._over_batch:  # the user wants no weighting, not even of what the model has pooled
            rules = {n: rule for n, rule in rules.items() if n not in survey.pooled}
        explained = pooling.dims.keys() | known | rules.keys()
        is_news = not is_plain or pooling.dims != survey.guessed_dims
        if is_news and survey.read <= explained and (rule := self._rule_of_loss(pooling.dims)):
            read = {number: own for number, own in rules.items() if number in survey.read}
            return self._weighing({LOSS: rule, **read}, declared)
        if survey.outputs <= explained:
            return Analysis("waits", rules, pooling.dims, min(survey.structures), declared, self._is_sure)
        return Analysis("merges", lasts=self._is_sure)

    def _weighing(self, rules: dict[int, Rule], declared: Items | None) -> Analysis:
        is_read = declared is not None and declared.output in self.survey.read
        return Analysis("weighs", rules, items=declared if is_read else None)

    def _rule(self, subject: int, verdict: Verdict | None) -> Rule | None:
        if verdict is None:
            self._is_sure = False
        return Rule.of(*verdict, self.seen(subject)) if verdict and verdict.columns else None

    def _from_last_stages(self, work: Callable[[], T]) -> list[T]:
        """Return what that work gives in each replica."""
        return self._gathered(work, self._model.is_last)

    def _gathered(self, work: Callable[[], T], takes_part: bool) -> list[T]:
        with self._mesh.control.together():
            result = [work()] if takes_part else []
        everyone = self._mesh.gather(result)
        mesh = self._mesh
        ranks = (mesh.rank_of(p, replica, 0) for replica in range(mesh.replicas) for p in range(mesh.pp_size))
        return [own for rank in ranks for own in everyone[rank]]

    # The loss

    def _rule_of_loss(self, dims: Dims) -> Rule | None:
        if self.survey.failed:
            return None
        verdicts = self._from_last_stages(lambda: self._try_loss(dims))
        return self._rule(LOSS, combined([own for own in verdicts if own]))

    def _try_loss(self, dims: Dims) -> Verdict | None:
        model, device = self._model, self._mesh.device
        if not model.sizes:
            return None
        rows = list(map(Rows, model.batch.targets or [], model.sizes))
        forms = [Form.of(*own) for own in rows]
        alike = [m for m, form in enumerate(forms) if form == forms[0] and rows[m].size]
        template, read = self._surveyor.template, frozenset(self.survey.read)
        trial = Trial(self._loss_fn, template, model.sizes[0], dims, read, device)
        with state_kept(self._loss_fn), random_state_kept(device):
            return trial.verdict([rows[m] for m in self._telling([LOSS], alike)], [rows[m] for m in alike])

    def _telling(self, subjects: Iterable[int], among: Sequence[int]) -> list[int]:
        """Return the microbatches that differ most: in a count for each sample, or in how they compute."""
        found = {among[0]: None, among[-1]: None}
        for subject in subjects:
            by_signature: dict[tuple[Any, ...], dict[int, CountRow]] = {}
            for m in among:
                seen = self._own_table[m].get(subject, CountRow((), ()))
                by_signature.setdefault(seen.signature, {})[m] = seen
            for group in by_signature.values():
                found = {next(iter(group)): None, **found}
                for column in zip(*(seen.counts for seen in group.values()), strict=True):
                    density = {
                        m: count / self._model.sizes[m] for m, count in zip(group, column, strict=True)
                    }
                    ends = [max(density, key=density.__getitem__), min(density, key=density.__getitem__)]
                    if density[ends[0]] != density[ends[1]] and len(set(column)) > 1:
                        found = {**dict.fromkeys(ends), **found}
        return list(found)[:_MOST_TELLING]

    # The model's outputs

    @cached_property
    def _tolerance(self) -> float:
        if any(self._mesh.gather(self._model.is_coarse)):
            return 2e-2
        return 1e-4 if self._mesh.device.type == "cpu" else 2e-3

    def _compare(self, batch: Batch, sizes: Sequence[int]) -> OutputComparison:
        comparison = OutputComparison(sizes if self._model.is_last else (), self._tolerance)
        self._model.dry_run(batch, sizes, comparison.criteria, eval_mode=True)
        return comparison

    def _items(self) -> Items | None:
        """Prove that the model's own loss divides by `num_items_in_batch`, if it does."""
        model, scalars = self._model, self.survey.scalars
        if not (model.takes_num_items and scalars):
            return None
        offers = self._gathered(lambda: items.label_counters(model.batch), model.is_first)
        if not any(offers):
            return None
        sizes = [model.sizes[0]] * 3 if offers[self._mesh.replica] else []
        batch = items.trial_batch(model.batch, model.sizes) if model.is_first and sizes else model.batch
        values: list[list[Tensor]] = self._compare(batch, sizes).values
        results = self._from_last_stages(lambda: items.proved(values, scalars) if sizes else None)
        found = {own for own, offer in zip(results, offers, strict=True) if offer}
        if len(found) > 1 or not (result := found.pop()):
            return None
        return Items(result[0], max(offers)[result[1]])

    def _pooling(self) -> Pooling | None:
        """Return it for all replicas, or None if the outputs are of no shape that could be joined."""
        model, survey = self._model, self.survey
        among = [m for m, size in enumerate(model.sizes) if size]
        used = [model.batch.inputs if model.is_first else None, *model.batch.side.values()]
        own_forms = [
            Form.of([pieces[m % len(pieces)] for pieces in used if pieces], size)
            for m, size in enumerate(model.sizes)
        ]
        forms = list(zip(*self._mesh.in_replica(self._mesh.gather(own_forms)), strict=True))
        pieces = two_pieces(forms, model.sizes, self._telling(survey.not_rows, among)) if among else []
        groups = [pieces[:1], pieces[1:], pieces] if pieces else []
        inputs = model.batch.inputs if model.is_first else None
        with self._mesh.control.together(), torch.no_grad():
            batch = Batch(None, True, inputs, None, model.batch.side).regrouped(model.sizes, groups)
        comparison = self._compare(batch, batch.sizes or ())
        poolings = [own for own in self._from_last_stages(lambda: groups and comparison.pooling()) if own]
        first = poolings[0]
        if any(own.dims != first.dims or own.plain_values != survey.plain_values for own in poolings):
            return None
        numbers = set.intersection(*(set(own.verdicts) for own in poolings))
        verdicts = {n: combined([v for own in poolings if (v := own.verdicts[n])]) for n in numbers}
        return first._replace(verdicts=verdicts)
