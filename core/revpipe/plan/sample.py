"""The part of the user's sample batch that the planner measures, made the same on all ranks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from revpipe import tree
from revpipe.distributed.mesh import Mesh
from revpipe.errors import ConfigError
from revpipe.runtime.batch import MicrobatchSizes, split
from revpipe.tree import own_leaf

Given = tuple[Any, Any, Mapping[str, Any]]  # inputs, targets and side inputs


def checked_sample(sample: Any) -> Given:
    match sample:
        case (inputs, targets):
            return inputs, targets, {}
        case (inputs, targets, Mapping() as side):
            return inputs, targets, side
    raise ConfigError("sample must be (inputs, targets) or (inputs, targets, a dict of side inputs)")


@dataclass(frozen=True)
class Sample:
    """The largest microbatch of a batch."""

    inputs: Any
    targets: Any
    side: dict[str, Any]
    size: int
    batch_size: int
    ready_made: bool  # the batch was a list of microbatches

    @staticmethod
    def of(mesh: Mesh, given: Given, microbatches: int, needs_targets: bool) -> "Sample":
        """Piece the sample together from the ranks that were given its parts."""
        with mesh.control.together():
            batch = split(*given, microbatches)
        cuts = mesh.control.gather(
            None if batch.sizes is None else MicrobatchSizes(batch.sizes, batch.ready_made)
        )
        with mesh.control.together():
            if batch.uncut:
                batch = split(*given, microbatches, next(filter(None, mesh.in_replica(cuts)), None))
        parts = {
            "inputs": batch.inputs,
            "targets": batch.targets,
            **{f"={k}": v for k, v in batch.side.items()},
        }
        sizes = [sum(tensor.numel() for tensor in tree.tensors_in(inputs)) for inputs in batch.inputs or ()]
        offers = mesh.control.gather(([name for name, pieces in parts.items() if pieces], sizes))
        givers = {name: rank for rank in mesh.pipelines()[0] for name in offers[rank][0]}
        if any(cut and not cut.sizes for cut in mesh.in_replica(cuts, 0)):
            raise ConfigError("the planner needs a batch to measure, but this one is empty")
        if lacking := ({"inputs", "targets"} if needs_targets else {"inputs"}) - givers.keys():
            raise ConfigError(f"the planner needs a batch to measure, but no rank was given {min(lacking)}")
        if not (cut := next(filter(None, mesh.in_replica(cuts, 0)), None)):
            raise ConfigError("inputs must hold tensors with a batch dimension, or be a list of microbatches")
        index = int(np.argmax(offers[givers["inputs"]][1]))

        def on_host(pieces: Any) -> Any:
            piece = pieces[index % len(pieces)]
            return tree.map_tensors(
                piece, lambda t: t.detach().to("cpu", copy=True).requires_grad_(t.requires_grad)
            )

        shares = mesh.control.gather(
            {name: on_host(parts[name]) for name, giver in givers.items() if giver == mesh.rank}
        )
        whole = {name: piece for share in shares for name, piece in share.items()}
        inputs, targets = whole.pop("inputs"), whole.pop("targets", None)
        side = {name[1:]: piece for name, piece in whole.items()}
        return Sample(inputs, targets, side, max(cut.sizes[index], 1), sum(cut.sizes), cut.ready_made)

    def cut_to(self, size: int) -> "Sample":
        """Return a microbatch of its first samples."""
        if size == self.size:
            return self
        parts = [tree.rows(part, slice(size), self.size) for part in (self.inputs, self.targets, self.side)]
        inputs, targets, side = tree.map_tensors(parts, own_leaf)
        return replace(self, inputs=inputs, targets=targets, side=side, size=size)
