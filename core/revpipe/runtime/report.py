"""What the ranks tell each other when their programs are over, and what follows from it for all of them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from revpipe import tree
from revpipe.distributed.copies import Checksums
from revpipe.distributed.gradients import Layout
from revpipe.distributed.replicas import Offer
from revpipe.distributed.tied import Part
from revpipe.fingerprints import is_dense, sample
from revpipe.layers.extras import Sum, totals
from revpipe.runtime.batch import Batch
from revpipe.runtime.loss.rules import Sights
from revpipe.runtime.replay.needs import Lessons
from revpipe.runtime.worker import Worker
from revpipe.streams import checks

_MOST_SAMPLED = 4  # of an argument's tensors


class Report(NamedTuple):
    findings: checks.Findings
    loss: float  # its replica's part of it, on a rank with the last stage
    sights: Sights  # likewise
    tied_parts: dict[Part, Layout]
    offer: Offer
    checksums: Checksums
    arguments: dict[str, tuple[float, ...]]  # a digest of each that other ranks were given too
    uses_targets: bool
    side_grads: set[tuple[str, int]]
    outside: dict[tuple[int, ...], str]  # by shape: a layer that gave a gradient to no parameter of the model
    escaped: str | None  # a layer that left a part of its graph behind
    accumulates: bool  # earlier steps' gradients are mixed with this one's
    extras: list[tuple[str, Sum]]
    needs: Lessons
    change: str | None  # what has been done to the model since the Pipeline was made


def samples_of(batch: Batch, names: frozenset[str]) -> dict[str, list[Tensor]]:
    """A few values of each of those arguments."""
    found = {}
    for name, pieces in batch.arguments().items():
        if name in names:
            tensors = [tensor for tensor in tree.flatten(pieces)[0] if is_dense(tensor)]
            found[name] = list(map(sample, tensors[:: -(-len(tensors) // _MOST_SAMPLED) or 1]))
    return found


def digest(samples: Sequence[Sequence[float]]) -> tuple[float, ...]:
    """Return the values' mean, and a few weighted sums of what is left of them."""
    values = np.nan_to_num([value for own in samples for value in own] or [0.0], posinf=0, neginf=0)
    weights = np.sin(np.outer([1, 2**0.5, 3**0.5, 5**0.5], np.arange(1, len(values) + 1) ** 2))
    return float(values.mean()), *(weights @ (values - values.mean())).tolist()


def _differ(first: Sequence[float], second: Sequence[float]) -> bool:
    """Each rank may have computed its copy, and rounded in its own way."""
    spread = math.hypot(*first[1:])
    return math.dist(first, second) > 1e-2 * spread + 1e-5 * abs(first[0])


def problem(worker: Worker, reports: Sequence[Report]) -> str | None:
    """Return why the call has to be refused, if it has. It is the same on all ranks."""
    return next(filter(None, _problems(worker, reports)), None)


def _problems(worker: Worker, reports: Sequence[Report]) -> Iterator[str | None]:
    yield from (report.change for report in reports)
    yield worker.copies.problem([report.checksums for report in reports])
    yield totals([own for report in reports for own in report.extras])[2]
    for ranks in worker.mesh.whole_replicas():
        yield _other_batch({rank: reports[rank] for rank in ranks}, worker)
    users: dict[tuple[int, ...], list[str]] = {}
    for report in reports:
        for shape, layer in report.outside.items():
            users.setdefault(shape, []).append(layer)
        if report.escaped:
            yield (
                f"layer {report.escaped} keeps a tensor with its graph, which the loss on another rank "
                "cannot reach; give an extra loss to revpipe.add_loss, and detach anything else"
            )
    for shape, layers in users.items():
        if len(layers) > worker.mesh.tp_size:
            yield (
                f"layer {layers[0]} or loss_fn gives a gradient to a tensor of shape {shape} that is no "
                "parameter of the model, and each rank's copy would get only that rank's part; make it a "
                "parameter of a layer"
            )


def _other_batch(reports: Mapping[int, Report], worker: Worker) -> str | None:
    """Look for arguments that differ between the ranks of a replica, where that matters."""
    first: dict[str, int] = {}
    differing: dict[str, tuple[int, int]] = {}
    for rank, report in reports.items():
        for name, own in report.arguments.items():
            if _differ(reports[first.setdefault(name, rank)].arguments[name], own):
                differing.setdefault(name, (first[name], rank))
    # What the first stage alone takes may differ, as under random augmentation, if no target depends on it.
    uses_targets = any(report.uses_targets for report in reports.values())
    has_same_targets = "targets" in first and "targets" not in differing
    if worker.mesh.tp_size == 1 and (has_same_targets or not uses_targets):
        differing = {n: own for n, own in differing.items() if not worker.has_host and n.startswith("side")}
    for name, (one, other) in differing.items():
        return (
            f"ranks {one} and {other} were given different batches: their {name} differ, so inputs would "
            "meet another batch's targets; seed the data alike on all ranks of a replica, or pass None for "
            "what a rank does not use"
        )
    return None


def read(
    records: Sequence[checks.Record], rebuilt: bool, groups: Sequence[Mapping[Any, Sequence[Tensor]]]
) -> tuple[checks.Findings, list[dict[Any, list[list[float]]]]]:
    """The records and the groups' tensors, with one device synchronisation."""
    tensors = [tensor for group in groups for own in group.values() for tensor in own]
    findings, values = checks.read(records, rebuilt=rebuilt, others=tensors)
    rest = iter(values)
    return findings, [{name: [next(rest) for _ in own] for name, own in group.items()} for group in groups]
