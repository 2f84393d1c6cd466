"""What the ranks tell each other when their programs are over, and what follows from it for all of them."""

import zlib
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from revpipe import tree
from revpipe.distributed.copies import Checksums
from revpipe.distributed.gradients import Layout
from revpipe.distributed.replicas import Offer
from revpipe.distributed.tied import Part
from revpipe.fingerprints import is_dense, sample
from revpipe.layers.extras import Sum
from revpipe.runtime.batch import Batch
from revpipe.runtime.objective import Tally
from revpipe.runtime.replay.needs import Lessons
from revpipe.streams import checks

_MOST_SAMPLED = 4  # of an argument's tensors


class Report(NamedTuple):
    findings: checks.Findings
    tally: Tally | None  # on a rank with the last stage
    tied_parts: dict[Part, Layout]
    offer: Offer
    checksums: Checksums
    arguments: dict[str, int]  # a digest of each that other ranks were given too
    side_grads: set[tuple[str, int]]
    outside: dict[tuple[int, ...], str]  # by shape: a layer that gave a gradient to no parameter of the model
    escaped: str | None  # a layer that left a part of its graph behind
    accumulates: bool  # earlier steps' gradients are mixed with this one's
    extras: list[tuple[str, Sum]]
    needs: Lessons


def samples_of(batch: Batch, names: frozenset[str]) -> dict[str, list[Tensor]]:
    """A few values of each of those arguments."""
    found = {}
    for name, pieces in batch.arguments().items():
        if name in names:
            tensors = [tensor for tensor in tree.flatten(pieces)[0] if is_dense(tensor)]
            found[name] = list(map(sample, tensors[:: -(-len(tensors) // _MOST_SAMPLED) or 1]))
    return found


def digest(samples: Sequence[Sequence[float]]) -> int:
    return zlib.crc32(array("d", [value for values in samples for value in values]))


def doubts(reports: Sequence[Report], replicas: list[list[int]]) -> Iterator[str]:
    """What may be wrong, but may also be meant."""
    for ranks in replicas:
        first: dict[str, tuple[int, int]] = {}
        for rank in ranks:
            for name, own in reports[rank].arguments.items():
                if first.setdefault(name, (rank, own))[1] != own:
                    yield (
                        f"ranks {first[name][0]} and {rank} were given different batches: their {name} "
                        "differ, so inputs may meet another batch's targets; seed the data alike on all "
                        "ranks of a replica, or pass None for what a rank does not use"
                    )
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
        if len(layers) > 1:
            yield (
                f"layer {layers[0]} or loss_fn gives a gradient to a tensor of shape {shape} that is no "
                "parameter of the model, and each rank's copy gets only that rank's part; make it a "
                "parameter of a layer"
            )


def read(
    records: Sequence[checks.Record], rebuilt: bool, groups: Sequence[Mapping[Any, Sequence[Tensor]]]
) -> tuple[checks.Findings, list[dict[Any, list[list[float]]]]]:
    """The records and the groups' tensors, with one device synchronisation."""
    tensors = [tensor for group in groups for own in group.values() for tensor in own]
    findings, values = checks.read(records, rebuilt=rebuilt, others=tensors)
    rest = iter(values)
    return findings, [{name: [next(rest) for _ in own] for name, own in group.items()} for group in groups]
