"""Hugging Face's `num_items_in_batch`, by which a model's own loss says how its microbatches add up.

Given that number, the model divides its summed loss by it. Each microbatch gets the batch's number times its
own share of the step. Weighted by those shares, the losses then add up to the batch's, and a further term,
such as a router's balance, stays the mean of the microbatches' own.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revpipe.layers.side import NUM_ITEMS
from revpipe.runtime.batch import Batch, Piece
from revpipe.runtime.loss.counts import IGNORED, Counter


class Items(NamedTuple):
    """The model's output of that number is a sum over the labels, divided by `num_items_in_batch`."""

    output: int
    counter: Counter  # of those labels


def _keywords(batch: Batch, microbatch: int) -> dict[str, Any]:
    """Return those that forward gets."""
    inputs = batch.inputs[microbatch] if batch.inputs and isinstance(batch.inputs[0], dict) else {}
    return {**inputs, **{name: pieces[microbatch % len(pieces)] for name, pieces in batch.side.items()}}


def label_counters(batch: Batch) -> list[Counter]:
    """Return the two ways in which such a loss counts its labels, or none if there are no labels."""
    labels = _keywords(batch, 0).get("labels") if batch.inputs else None
    if not isinstance(labels, Tensor) or labels.is_floating_point() or labels.dim() < 2:
        return []
    name = "side input labels" if "labels" in batch.side else "inputs.labels"
    return [Counter("unequal", name, positions, IGNORED) for positions in ("later", "all")]


def shared_out(batch: Batch, counted: float, shares: Sequence[float]) -> Batch:
    """Give each microbatch its share of the number that the user has passed, or else of `counted`."""
    given = (_keywords(batch, m).get(NUM_ITEMS) for m in range(len(shares)))
    totals = [counted if own is None else float(own) for own in given]
    return _with_numbers(batch, [total * share or 1.0 for total, share in zip(totals, shares, strict=True)])


def _with_numbers(batch: Batch, numbers: Sequence[float | None]) -> Batch:
    """Each is a tensor, so that a change in its value is none in what forward does."""
    inputs = [
        {key: item for key, item in own.items() if key != NUM_ITEMS} if isinstance(own, dict) else own
        for own in batch.inputs or ()
    ]
    given = [None if number is None else torch.tensor(number, dtype=torch.float32) for number in numbers]
    return replace(batch, inputs=inputs, side={**batch.side, NUM_ITEMS: given})


def trial_batch(batch: Batch, sizes: Sequence[int]) -> Batch:
    """Return the first microbatch three times: with no number, and with that of each of the label counters.

    None of its labels is ignored, so that those two differ.
    """
    batch, counters = batch.regrouped(sizes, [[Piece(0, 0, sizes[0])]] * 3), label_counters(batch)
    labels = _keywords(batch, 0)["labels"].clamp(min=0)
    if "labels" in batch.side:
        batch.side["labels"] = [labels] * 3
    else:
        batch.inputs = [{**own, "labels": labels} for own in batch.inputs or ()]
    return _with_numbers(batch, [None, *(float(counter.apply(labels, ())) for counter in counters)])


def proved(values: Sequence[Sequence[Tensor]], scalars: set[int]) -> tuple[int, int] | None:
    """From the outputs for the `trial_batch`, return the loss's number and that of its label counter."""
    for number in sorted(scalars):
        plain, *given = (own[number] for own in values)
        same = [bool(torch.isclose(plain, value, rtol=2e-6, atol=0)) for value in given]
        if sum(same) == 1:
            return number, same.index(True)
    return None
