"""Splits a batch into microbatches, and joins their outputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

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


def joined(outputs: list[Any]) -> Any:
    """The microbatches' outputs as one batch."""
    columns = zip(*(tree.flatten(output)[0] for output in outputs), strict=True)
    tensors = [torch.cat(parts) if parts[0].dim() else torch.stack(parts) for parts in columns]
    return tree.unflatten(tensors, tree.flatten(outputs[0])[1])
