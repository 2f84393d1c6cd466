"""Splits a batch into microbatches, and checks that the ranks were given the same one."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from revpipe import tree
from revpipe.choices import MAX_MICROBATCHES, count
from revpipe.errors import ConfigError


@dataclass(frozen=True)
class Batch:
    """What one rank was given, by microbatch. What it was given as None is absent."""

    sizes: tuple[int, ...] | None
    ready_made: bool
    inputs: list[Any] | None
    targets: list[Any] | None
    side: dict[str, list[Any]]


@dataclass(frozen=True)
class Intent:
    """What a rank tells the others before a step."""

    call: str
    autocast: str
    sizes: tuple[int, ...] | None
    ready_made: bool
    side_given: frozenset[str]
    side_lacking: frozenset[str]  # named by this rank's layers, but not given to it
    side_grads: dict[str, Any]  # the specs of the side inputs that need a gradient
    weights: list[float] | None  # on the rank with the last stage


def _length(name: str, value: Any) -> int | None:
    lengths = {len(tensor) for tensor in tree.flatten(value)[0] if tensor.dim()}
    if len(lengths) > 1:
        raise ConfigError(f"the tensors in {name} differ in batch size: {sorted(lengths)}")
    return lengths.pop() if lengths else None


def split(inputs: Any, targets: Any, side: Mapping[str, Any], microbatches: int) -> Batch:
    """Lists are taken as they are. The rest is cut along dimension 0 into nearly equal parts, none empty."""
    named = {"inputs": inputs, "targets": targets, **{f"side input {k}": v for k, v in side.items()}}
    given = {name: value for name, value in named.items() if value is not None}
    if arrays := [name for name, value in given.items() if isinstance(value, np.ndarray) and value.ndim]:
        raise ConfigError(f"{arrays[0]} is a NumPy array, which is not split; pass a tensor")
    lists = {name: value for name, value in given.items() if isinstance(value, list)}
    totals = {n: total for n, v in given.items() if n not in lists and (total := _length(n, v)) is not None}
    for name in ("inputs", "targets"):
        if name in given and name not in lists and name not in totals:
            raise ConfigError(
                f"{name} must hold tensors with a batch dimension, not a {type(given[name]).__name__}"
            )

    sizes = None
    if lists:
        if len(counts := {len(value) for value in lists.values()}) > 1:
            raise ConfigError(f"the lists differ in length: { {name: len(v) for name, v in lists.items()} }")
        count("the number of microbatches", counts.pop(), MAX_MICROBATCHES, least=0)
        first = next(iter(lists))
        sizes = tuple(next((len(t) for t in tree.flatten(item)[0] if t.dim()), 1) for item in lists[first])
        totals = {first: sum(sizes), **totals}
    if len(set(totals.values())) > 1:
        hint = "; a side input has a row for each sample, so expand one that all share" * bool(side)
        raise ConfigError(f"batch sizes differ: {', '.join(f'{k} {n}' for k, n in totals.items())}{hint}")
    if sizes is None and totals:
        total = next(iter(totals.values()))
        parts = min(microbatches, total)
        sizes = tuple(total // parts + (m < total % parts) for m in range(parts))

    def cut(value: Any) -> list[Any] | None:
        if value is None or isinstance(value, list):
            return value
        tensors, skeleton = tree.flatten(value)
        if sizes is None:  # nothing but constants
            return [value]
        columns = [t.split(list(sizes)) if t.dim() and sizes else [t] * len(sizes) for t in tensors]
        return [tree.unflatten([column[m] for column in columns], skeleton) for m in range(len(sizes))]

    cut_side = {name: pieces for name, value in side.items() if (pieces := cut(value)) is not None}
    return Batch(sizes, bool(lists), cut(inputs), cut(targets), cut_side)


def loss_weights(batch: Batch, loss_weight: Callable[[Any], Any] | None) -> list[float]:
    assert batch.targets is not None and batch.sizes is not None
    weights = list(map(float, map(loss_weight, batch.targets) if loss_weight else batch.sizes))
    if not all(0 <= weight < math.inf for weight in weights):
        raise ConfigError(f"loss_weight must be finite and not negative, but gave {weights}")
    return weights


def reconcile(intents: Sequence[Intent], ranks: int) -> list[int]:
    """Each replica's number of microbatches. Raises, on all ranks alike, if they contradict each other."""
    for rank, intent in enumerate(intents):
        if intent.call != intents[0].call:
            raise ConfigError(f"rank 0 called {intents[0].call}, but rank {rank} called {intent.call}")
        if intent.autocast != intents[0].autocast:
            raise ConfigError(
                f"autocast is {intents[0].autocast} on rank 0, but {intent.autocast} on rank {rank}"
            )
    counts = []
    for start in range(0, len(intents), ranks):
        members = list(enumerate(intents[start : start + ranks], start))
        (first, known), *others = [(rank, intent) for rank, intent in members if intent.sizes is not None]
        assert known.sizes is not None
        for rank, intent in others:
            loose = known.ready_made and intent.ready_made
            if len(intent.sizes or ()) != len(known.sizes) or not (loose or intent.sizes == known.sizes):
                raise ConfigError(
                    f"ranks were given different batches: {sum(known.sizes)} samples in {len(known.sizes)} "
                    f"microbatches on rank {first}, {sum(intent.sizes or ())} in {len(intent.sizes or ())} "
                    f"on rank {rank}"
                )
        given = frozenset().union(*(intent.side_given for _, intent in members))
        for rank, intent in members:
            if lacking := given & intent.side_lacking:
                raise ConfigError(
                    f"rank {rank} has a layer that takes {min(lacking)!r}, but was not given it"
                )
        counts.append(len(known.sizes))
    return counts
