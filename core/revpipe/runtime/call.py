"""One call of `step`, `evaluate` or `predict` on one rank, once all ranks have agreed on its arguments."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch

from revpipe import tree
from revpipe.cutting.weights import Weights
from revpipe.errors import ConfigError
from revpipe.layers.closures import closures_in
from revpipe.layers.context import Autocast, Criterion
from revpipe.layers.side import NUM_ITEMS
from revpipe.layers.snapshot import state_kept
from revpipe.runtime.agreement import Purpose, agree
from revpipe.runtime.batch import Batch
from revpipe.runtime.loss.counts import shares_of
from revpipe.runtime.loss.criteria import Predictions, Weighting
from revpipe.runtime.microbatches import Work
from revpipe.runtime.worker import Worker
from revpipe.shards import local
from revpipe.streams.checks import to_floats


class Call:
    """Making one splits the batch and compares the ranks' arguments, so all ranks must do it together.

    `number` counts the earlier steps.
    """

    def __init__(
        self,
        worker: Worker,
        purpose: Purpose,
        number: int,
        inputs: Any,
        targets: Any,
        side: Mapping[str, Any],
    ) -> None:
        self.worker, self.purpose = worker, purpose
        self.mesh = mesh = worker.mesh
        self.is_first, self.is_last = worker.is_first, worker.is_last
        self.takes_num_items = NUM_ITEMS in worker.input_names
        self.weigher = worker.weigher(purpose.training)
        self._has_written = False  # whether a dry run has changed a trained parameter
        with torch.enable_grad():  # slices of a batch that needs a gradient must lead back to it
            self.batch, self.everyone = agree(worker, purpose, inputs, targets, side)
        self._by_replica = [mesh.in_replica(self.everyone, replica) for replica in range(mesh.replicas)]
        self._all_sizes = [
            next(rank.sizes for rank in ranks if rank.sizes is not None) for ranks in self._by_replica
        ]
        self.in_replica = self._by_replica[mesh.replica]
        self.sizes: Sequence[int] = self._all_sizes[mesh.replica]
        # Tensor-parallel shards have copies of their activations, and so need the same dropout.
        key = (self.everyone[mesh.rank_of(mesh.pp_rank, tp_rank=0)].seed, number, mesh.replica)
        samples = sum(map(sum, self._all_sizes))
        autocast = Autocast.for_layers(mesh.device)
        self.work = Work(self.batch, self.sizes, samples, key, autocast, purpose.has_backward)

    @property
    def is_listed(self) -> bool:
        """It is true if the caller has cut the batch into microbatches."""
        return any(other.ready_made for other in self.everyone)

    @property
    def replicas_are_in_step(self) -> bool:
        """It is true if there are several, and all run the same programs on the same parameters."""
        kinds = {
            (len(sizes), any(sizes), *(rank.frozen for rank in ranks))
            for sizes, ranks in zip(self._all_sizes, self._by_replica, strict=True)
        }
        return self.mesh.replicas > 1 and len(kinds) == 1

    @property
    def is_coarse(self) -> bool:
        parameters = self.worker.weights.parameters
        return self.work.autocast.enabled or any(parameter.itemsize < 4 for parameter in parameters)

    def weighting(self, guards_nan: bool = False) -> Weighting:
        """Find how the microbatches add up. `guards_nan` reads each loss at once, which stalls a GPU."""
        counts = [[rank.counts for rank in ranks] for ranks in self._by_replica]
        return self.weigher.weighting(self, self._all_sizes, counts, guards_nan)

    def shares_by_batch(self, lengths: Sequence[int]) -> list[float]:
        """Return each batch's share of the loss. Batch i is the next `lengths[i]` of the microbatches."""
        weighting, totals = self.weighting(), [0.0] * len(lengths)
        is_sum = all(share == 1 for share in weighting.shares) and len(weighting.shares) > 1
        shares = self.sizes if weighting.merges or weighting.waits else weighting.shares
        if self.is_last and self.mesh.tp_rank == 0:
            totals = [math.fsum(shares[start:end]) for start, end in pairwise([0, *accumulate(lengths)])]
        sums, everyone = zip(*self.mesh.gather((is_sum, totals)), strict=True)
        return shares_of(
            [1.0] * len(lengths) if any(sums) else list(map(math.fsum, zip(*everyone, strict=True)))
        )

    def dry_run(
        self, batch: Batch, sizes: Sequence[int], criteria: Sequence[Criterion], eval_mode: bool = False
    ) -> None:
        """Run the forward passes, and leave no trace of them."""
        worker = self.worker
        # A layer may write to a side input, which is the caller's memory.
        side = tree.map_tensors(batch.side, lambda tensor: tensor.detach().clone())
        copied = Batch(batch.sizes, batch.ready_made, batch.inputs, None, side)
        dry = self.purpose.training and not eval_mode
        work = replace(self.work, batch=copied, sizes=sizes, has_backward=False, dry=dry, is_trial=True)
        sent, before = worker.transport.bytes_sent, _sums(worker.weights)
        with (
            worker.snapshots.undone(),
            state_kept(*closures_in(worker.modules)),
            worker.in_eval_mode() if eval_mode else nullcontext(),
            torch.compiler.set_stance("force_eager"),
        ):
            worker.run(work, Predictions(criteria))
        worker.transport.bytes_sent = sent
        written = [
            name for name, total in _sums(worker.weights).items() if abs(total - before.get(name, total)) > 0
        ]
        # A layer may clip its weights, which changes them only once.
        if written := [name for own in self.mesh.gather(written) for name in own]:
            if self._has_written:
                raise ConfigError(
                    f"the forward pass changes {written[0]} each time, so a trial of the loss would change "
                    "it too; do that after the optimizer's step, or pass loss_weight"
                )
            self._has_written = True
            self.dry_run(batch, sizes, [], eval_mode)


def _sums(weights: Weights) -> dict[str, float]:
    """Return the sum of each trained parameter, since a write through `.data` shows only in the values."""
    trained = {name: own for name, own in weights.named(parameters=True) if own.requires_grad}
    return dict(zip(trained, to_floats([local(own.detach()).sum() for own in trained.values()]), strict=True))
