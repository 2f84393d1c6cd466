"""One call of `step`, `evaluate` or `predict` on one rank, once all ranks have agreed on its arguments."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from revpipe import tree
from revpipe.errors import ConfigError
from revpipe.layers.closures import closures_kept
from revpipe.layers.context import Autocast
from revpipe.layers.host import NUM_ITEMS
from revpipe.runtime.agreement import agree
from revpipe.runtime.batch import Batch
from revpipe.runtime.executor import Executor, Work
from revpipe.runtime.loss.counts import shares_of
from revpipe.runtime.loss.criteria import Predictions, Weighting
from revpipe.runtime.worker import Worker
from revpipe.shards import local
from revpipe.streams.checks import to_floats


class Call:
    """`name` is the Pipeline's method, or `weigh` for a step's weighting alone.

    `number` counts the earlier steps.
    """

    def __init__(
        self, worker: Worker, name: str, number: int, inputs: Any, targets: Any, side: Mapping[str, Any]
    ) -> None:
        self.worker, self.name, self.training = worker, name, name in ("step", "weigh")
        self.mesh = mesh = worker.mesh
        self._has_written = False  # whether a dry run has changed a trained parameter
        self.is_first, self.is_last = worker.is_first, worker.is_last
        self.takes_num_items = worker.has_host and NUM_ITEMS in worker.all_side_names
        with torch.enable_grad():  # slices of a batch that needs a gradient must lead back to it
            self.batch, self.everyone = agree(worker, name, inputs, targets, side)
        self._by_replica = [mesh.in_replica(self.everyone, replica) for replica in range(mesh.replicas)]
        self._all_sizes = [next(p.sizes for p in peers if p.sizes is not None) for peers in self._by_replica]
        self.peers = self._by_replica[mesh.replica]
        self.sizes: Sequence[int] = self._all_sizes[mesh.replica]
        # Tensor-parallel shards have copies of their activations, and so need the same dropout.
        key = (self.everyone[mesh.rank_of(mesh.pp_rank, tp_rank=0)].seed, number, mesh.replica)
        samples = sum(map(sum, self._all_sizes))
        self.work = Work(
            self.batch, self.sizes, samples, key, Autocast.for_layers(mesh.device), self.training
        )

    @property
    def is_listed(self) -> bool:
        """Whether the caller has cut the batch into microbatches."""
        return any(other.ready_made for other in self.everyone)

    @property
    def is_coarse(self) -> bool:
        parameters = self.worker.weights.parameters
        return self.work.autocast.enabled or any(parameter.itemsize < 4 for parameter in parameters)

    def weighting(self) -> Weighting:
        forecasts = [[peer.forecast for peer in peers] for peers in self._by_replica]
        return self.worker.weighers[self.name].weighting(self, self._all_sizes, forecasts)

    def shares_by_batch(self, lengths: Sequence[int]) -> list[float]:
        """Return the shares of the batches whose microbatches this call has, so many of each in turn."""
        weighting, totals = self.weighting(), [0.0] * len(lengths)
        is_sum = all(share == 1 for share in weighting.shares) and len(weighting.shares) > 1
        shares = self.sizes if weighting.merges or weighting.waits else weighting.shares
        if self.is_last and self.mesh.tp_rank == 0:
            totals = [math.fsum(shares[start:end]) for start, end in pairwise([0, *accumulate(lengths)])]
        sums, everyone = zip(*self.mesh.gather((is_sum, totals)), strict=True)
        return shares_of(
            [1.0] * len(lengths) if any(sums) else list(map(math.fsum, zip(*everyone, strict=True)))
        )

    def dry_run(self, batch: Batch, sizes: Sequence[int], criteria: Sequence[Any], eval_mode: bool) -> None:
        """Run the forward passes, and leave no trace of them."""
        worker, whole = self.worker, self.work
        # A layer may write to a side input, which is the caller's memory.
        side = tree.map_tensors(batch.side, lambda tensor: tensor.detach().clone())
        copied = Batch(batch.sizes, batch.ready_made, batch.inputs, None, side)
        work = Work(
            copied, sizes, whole.samples, whole.key, whole.autocast, dry=self.training and not eval_mode
        )
        sent, before = worker.transport.bytes_sent, _sums(worker.weights.parameters)
        with (
            worker.snapshots.undone(),
            closures_kept(worker.held),
            worker.in_eval_mode() if eval_mode else nullcontext(),
            torch.compiler.set_stance("force_eager"),
        ):
            Executor(worker, work, Predictions(criteria)).run()
        worker.transport.bytes_sent = sent
        pairs = zip(
            worker.weights.named(parameters=True), before, _sums(worker.weights.parameters), strict=False
        )
        written = [name for (name, _), old, new in pairs if abs(new - old) > 0]
        # A layer may clip its weights, which changes them only once.
        if written := [name for own in self.mesh.gather(written) for name in own]:
            if self._has_written:
                raise ConfigError(
                    f"the forward pass changes {written[0]} each time, so a trial of the loss would change "
                    "it too; do that after the optimizer's step, or pass loss_weight"
                )
            self._has_written = True
            self.dry_run(batch, sizes, [], eval_mode)


def _sums(parameters: Sequence[Tensor]) -> list[float]:
    """A write through `.data` shows only in the values."""
    return to_floats([local(own.detach()).sum() if own.requires_grad else 0.0 for own in parameters])
