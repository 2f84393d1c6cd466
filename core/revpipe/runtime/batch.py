"""Splits a batch into microbatches, and joins their outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from revpipe import tree
from revpipe.choices import MAX_MICROBATCHES, count
from revpipe.errors import ConfigError
from revpipe.nests import Nest

RAGGED = (
    "the loss is no weighted sum over microbatches, so it needs them all in one batch, but their shapes or "
    "settings differ; pad them alike, or pass loss_weight if a weighted mean of their losses is meant"
)


@dataclass
class Batch:
    """What one rank was given, by microbatch. What it was given as None is absent."""

    sizes: tuple[int, ...] | None
    ready_made: bool
    inputs: list[Any] | None
    targets: list[Any] | None
    side: dict[str, list[Any]]
    uncut: bool = False  # it has lists or arrays, and no tensor that says how to cut them

    def arguments(self) -> dict[str, list[Any]]:
        named = {"inputs": self.inputs, "targets": self.targets, **side_named(self.side)}
        return {name: pieces for name, pieces in named.items() if pieces is not None}

    def regrouped(self, sizes: Sequence[int], groups: Sequence[Sequence["Piece"]]) -> "Batch":
        """Return a batch whose microbatches are made of those pieces of this one's, which have `sizes`."""

        def piece_of(pieces: list[Any], piece: Piece) -> Any:
            value, size = pieces[piece.microbatch % len(pieces)], sizes[piece.microbatch]
            return value if piece.size == size else tree.rows(value, slice(piece.start, piece.end), size)

        def regroup(pieces: list[Any]) -> list[Any]:
            return [
                concatenated([piece_of(pieces, piece) for piece in group], [piece.size for piece in group])
                for group in groups
            ]

        return Batch(
            tuple(sum(piece.size for piece in group) for group in groups),
            True,
            regroup(self.inputs) if self.inputs else None,
            regroup(self.targets) if self.targets else None,
            {name: regroup(pieces) for name, pieces in self.side.items() if pieces},
        )


class Piece(NamedTuple):
    """Some rows of a microbatch."""

    microbatch: int
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


class MicrobatchSizes(NamedTuple):
    """How another rank has split the batch."""

    sizes: tuple[int, ...]
    ready_made: bool


def side_named(side: Mapping[str, Any]) -> dict[str, Any]:
    return {f"side input {name}": value for name, value in side.items()}


def _as_dict(value: Any) -> Any:
    """A tokenizer gives a mapping that is no dict."""
    if isinstance(value, list):
        return list(map(_as_dict, value))
    return dict(value) if isinstance(value, Mapping) and not isinstance(value, dict) else value


def named_tensors(name: str, value: Any) -> dict[str, Tensor]:
    """Return the tensors in `value`, each under its path from `name`."""
    if isinstance(value, dict):
        return {k: t for key, item in value.items() for k, t in named_tensors(f"{name}.{key}", item).items()}
    if isinstance(value, Tensor):
        return {name: value}
    return {f"{name}.{number}": tensor for number, tensor in enumerate(tree.tensors_in(value))}


def _length(name: str, value: Any) -> int | None:
    if isinstance(value, np.ndarray):
        return len(value) if value.ndim else None
    lengths = {len(tensor) for tensor in tree.tensors_in(value) if tensor.dim()}
    if len(lengths) > 1:
        named = named_tensors(name, value).items()
        firsts = {len(tensor): key for key, tensor in reversed(named) if tensor.dim()}
        raise ConfigError(
            f"the tensors in {name} differ in batch size: "
            f"{', '.join(f'{key} has {length}' for length, key in sorted(firsts.items()))}; "
            "if one of them has no row for each sample, pass a list of microbatches"
        )
    return lengths.pop() if lengths else None


def rows_of(value: Any) -> int:
    """Return the number of samples in one microbatch."""
    return next((len(tensor) for tensor in tree.tensors_in(value) if tensor.dim()), 1)


def _has_sequences(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_sequences, value.values()))
    return isinstance(value, list | tuple | np.ndarray)


def even_sizes(total: int, microbatches: int) -> tuple[int, ...]:
    parts = min(microbatches, total)
    return tuple(total // parts + (m < total % parts) for m in range(parts))


def split(
    inputs: Any,
    targets: Any,
    side: Mapping[str, Any],
    microbatches: int,
    known: MicrobatchSizes | None = None,
) -> Batch:
    """List of tensors are taken as microbatches. The rest is cut into nearly equal parts, none empty."""
    named = {"inputs": _as_dict(inputs), "targets": _as_dict(targets), **side_named(side)}
    given = {name: value for name, value in named.items() if value is not None}
    lists = {
        n: v
        for n, v in given.items()
        if isinstance(v, list) and (n == "inputs" or not v or tree.tensors_in(v))
    }
    # A list without tensors, of strings say, may have an item for each sample or one for each microbatch.
    plain = {name: value for name, value in given.items() if isinstance(value, list) and name not in lists}
    totals = {n: total for n, v in given.items() if n not in lists and (total := _length(n, v)) is not None}
    for name in ("inputs", "targets"):
        if name in given and not (name in lists or name in totals or _has_sequences(given[name])):
            raise ConfigError(
                f"{name} must hold tensors with a batch dimension, not a {type(given[name]).__name__}"
            )

    sizes, ready_made = known or (None, False)
    if lists:
        if len(counts := {len(value) for value in lists.values()}) > 1:
            raise ConfigError(f"the lists differ in length: { {name: len(v) for name, v in lists.items()} }")
        count("the number of microbatches", counts.pop(), MAX_MICROBATCHES, least=0)
        first, ready_made = next(iter(lists)), True
        sizes = tuple(map(rows_of, lists[first]))
        totals = {first: sum(sizes), **totals}
    if len(set(totals.values())) > 1:
        hint = "; a side input has a row for each sample, so expand one that all share" if side else ""
        raise ConfigError(f"batch sizes differ: {', '.join(f'{k} {n}' for k, n in totals.items())}{hint}")
    if sizes is None and totals:
        sizes = even_sizes(next(iter(totals.values())), microbatches)

    def cut(name: str, value: Any) -> list[Any] | None:
        if value is None or name in lists:
            return value
        if sizes is None:  # nothing but constants, as far as this rank can tell
            return [value]
        if name in plain and ready_made and len(value) == len(sizes):
            return value
        if name in plain and len(value) != sum(sizes):
            raise ConfigError(
                f"{name} is a list of {len(value)} for a batch of {sum(sizes)}; a list has an item for each "
                "sample, so pass a setting as a tuple"
            )
        bounds = pairwise([0, *accumulate(sizes)])
        return [tree.rows(value, slice(*own), sum(sizes)) for own in bounds]

    pieces = {name: cut(name, value) for name, value in named.items()}
    cut_side = {name: own for name in side if (own := pieces[f"side input {name}"]) is not None}
    uncut = sizes is None and any(map(_has_sequences, given.values()))
    return Batch(sizes, ready_made, pieces["inputs"], pieces["targets"], cut_side, uncut)


def concatenated(pieces: Sequence[Any], sizes: Sequence[int]) -> Any:
    """Undo `split` for one argument. `pieces` are its parts, of those numbers of samples."""
    first = pieces[0]
    if len(pieces) == 1:
        return first
    if isinstance(first, Tensor | np.ndarray) and first.ndim:
        if len({tuple(piece.shape[1:]) for piece in pieces}) > 1:
            raise ConfigError(RAGGED)
        if isinstance(first, Tensor):
            return torch.cat(list(pieces))
        return (
            first
            if all(piece is first for piece in pieces) and len(first) != sizes[0]
            else np.concatenate(pieces)
        )
    if isinstance(first, dict):
        return tree.like(first, {key: concatenated([own[key] for own in pieces], sizes) for key in first})
    if isinstance(first, list | tuple):
        if all(map(tree.is_per_sample, pieces, sizes)):
            return type(first)(item for piece in pieces for item in piece)
        if len(set(map(len, pieces))) == 1:
            return tree.like(first, [concatenated(column, sizes) for column in zip(*pieces, strict=True)])
    elif all(piece is first or piece == first for piece in pieces):  # a setting
        return first
    raise ConfigError(RAGGED)


def joined(outputs: Sequence[Any], sizes: Sequence[int]) -> Any:
    """Return the outputs of microbatches of those sizes as one batch. Settings are taken from the first."""
    first = outputs[0]
    if isinstance(first, Tensor):
        return torch.cat(list(outputs)) if first.dim() else torch.stack(list(outputs))
    if isinstance(first, dict):
        return tree.like(first, {key: joined([own[key] for own in outputs], sizes) for key in first})
    if isinstance(first, list | tuple):
        if all(map(tree.is_per_sample, outputs, sizes)):
            return type(first)(item for own in outputs for item in own)
        if len(set(map(len, outputs))) > 1 and not tree.tensors_in(first):
            return first
        return tree.like(first, [joined(column, sizes) for column in zip(*outputs, strict=True)])
    nests = [Nest() for _ in outputs]  # it may be an object that holds tensors, such as a dataclass
    skeleton, *_ = map(Nest.flatten, nests, outputs)
    columns = list(zip(*(nest.tensors for nest in nests), strict=True))
    return Nest([joined(column, sizes) for column in columns]).build(skeleton) if columns else first
