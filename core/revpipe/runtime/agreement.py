"""Before a step the ranks compare their arguments, so that a bad one raises on all, with nothing changed."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from revpipe import _torch, tree
from revpipe.errors import ConfigError, RankError, RevpipeError
from revpipe.layers.activation import Spec, spec_of
from revpipe.layers.context import Autocast
from revpipe.layers.side import check_named
from revpipe.runtime.batch import Batch, MicrobatchSizes, split
from revpipe.runtime.callers import refuse_shared_weights
from revpipe.runtime.loss.weigher import ExpectedCounts
from revpipe.runtime.worker import Worker


class Purpose(NamedTuple):
    """What a call of the Pipeline is for."""

    name: str
    training: bool  # the model is in training mode
    has_loss: bool
    has_backward: bool


STEP = Purpose("step", training=True, has_loss=True, has_backward=True)
LOSS_SHARES = Purpose("loss_shares", training=True, has_loss=True, has_backward=False)
EVALUATE = Purpose("evaluate", training=False, has_loss=True, has_backward=False)
PREDICT = Purpose("predict", training=False, has_loss=False, has_backward=False)


class Arguments(NamedTuple):
    """What a rank tells the others of its call."""

    purpose: str
    autocast: str
    sizes: tuple[int, ...] | None
    ready_made: bool
    side_given: frozenset[str]
    side_lacking: frozenset[str]  # named by this rank's layers, but not given to it
    side_grads: dict[str, Spec]  # of the side inputs that need a gradient
    counts: ExpectedCounts
    given: frozenset[str]  # the names of its arguments that are not None
    tracked: bool  # some argument needs a gradient
    uncut: bool  # it has to learn from another rank how to split them
    hooked: frozenset[str]  # the tied parameters that have a hook on their gradient
    frozen: int  # it differs between replicas that train different parameters
    seed: int


def agree(
    worker: Worker,
    purpose: Purpose,
    inputs: Any,
    targets: Any,
    side: Mapping[str, Any],
    known: MicrobatchSizes | None = None,
) -> tuple[Batch, list[Arguments]]:
    """Return this rank's microbatches, and every rank's Arguments."""
    mesh = worker.mesh
    try:
        check_named(side, worker.input_names | worker.later_names)
        worker.refuse_unfit_model()
        batch = split(inputs, targets, side, worker.schedule.microbatches, known)
        own = _checked(worker, purpose, batch)
    except Exception as error:
        mesh.control.gather(mesh.control.shareable(error))
        raise
    everyone = mesh.control.gather(own)
    for other in everyone:
        if isinstance(other, RevpipeError):
            raise other
        if not isinstance(other, Arguments):
            raise RankError(f"rank {mesh.rank} called {purpose.name}, but another rank did not")
    _compare(everyone, mesh.whole_replicas())
    if any(other.uncut for other in everyone):
        cut = next(
            MicrobatchSizes(other.sizes, other.ready_made)
            for other in mesh.in_replica(everyone)
            if other.sizes is not None
        )
        return agree(worker, purpose, inputs, targets, side, cut if batch.uncut else None)
    return batch, everyone


def _checked(worker: Worker, purpose: Purpose, batch: Batch) -> Arguments:
    rank, schedule = worker.mesh.rank, worker.schedule
    uses_targets = worker.is_last and purpose.has_loss
    given = frozenset(batch.arguments())
    if worker.is_first and batch.inputs is None:
        raise ConfigError(f"rank {rank} has the first stage, so its inputs cannot be None")
    if uses_targets and batch.targets is None:
        if worker.model.needs_targets or batch.sizes is None:
            raise ConfigError(f"rank {rank} has the last stage, so its targets cannot be None")
        batch.targets = [None] * len(batch.sizes)
    side_grads = {name: own for name, pieces in batch.side.items() if (own := tree.needing_grad(pieces))}
    tracked = tree.needing_grad(
        [batch.inputs if worker.is_first else [], batch.targets if uses_targets else [], side_grads]
    )
    if purpose.has_backward:
        if not worker.can_train_on(len(batch.sizes or ())):
            raise ConfigError(f"schedule {schedule.name} has only {schedule.microbatches} microbatches")
        refuse_shared_weights(worker, tracked)
    counts = ExpectedCounts()
    if purpose.has_loss and not batch.uncut:
        counts = worker.weigher(purpose.training).expect(batch, worker.is_first, worker.is_last)
    autocast = Autocast.current(worker.mesh.device.type)
    return Arguments(
        purpose=purpose.name,
        autocast=str(autocast.dtype) if autocast.enabled else "off",
        sizes=batch.sizes,
        ready_made=batch.ready_made,
        side_given=frozenset(batch.side),
        side_lacking=worker.side_names - batch.side.keys(),
        side_grads={name: spec_of(tensors) for name, tensors in side_grads.items()},
        counts=counts,
        given=given,
        tracked=bool(tracked),
        uncut=batch.uncut,
        hooked=frozenset(name for name, own in worker.tied.named_parameters() if _torch.gradient_hooks(own)),
        frozen=worker.replicas.frozen_pattern() if purpose.has_backward else 0,
        seed=torch.initial_seed(),
    )


def _compare(everyone: Sequence[Arguments], replicas: list[list[int]]) -> None:
    leader = everyone[0]
    for rank, own in enumerate(everyone):
        if own.purpose != leader.purpose:
            raise ConfigError(f"rank 0 called {leader.purpose}, but rank {rank} called {own.purpose}")
        if own.autocast != leader.autocast:
            raise ConfigError(f"autocast is {leader.autocast} on rank 0, but {own.autocast} on rank {rank}")
    for ranks in replicas:
        members = [(rank, everyone[rank]) for rank in ranks]
        if not (sized := [(rank, own) for rank, own in members if own.sizes is not None]):
            raise ConfigError("inputs must hold tensors with a batch dimension, or be a list of microbatches")
        (first, known), *others = sized
        assert known.sizes is not None
        for rank, own in others:
            loose = known.ready_made and own.ready_made
            if len(own.sizes or ()) != len(known.sizes) or not (loose or own.sizes == known.sizes):
                raise ConfigError(
                    f"ranks were given different batches: {sum(known.sizes)} samples in {len(known.sizes)} "
                    f"microbatches on rank {first}, {sum(own.sizes or ())} in {len(own.sizes or ())} "
                    f"on rank {rank}"
                )
        given = frozenset().union(*(own.side_given for _, own in members))
        for rank, own in members:
            if lacking := given & own.side_lacking:
                raise ConfigError(
                    f"rank {rank} has a layer that takes {min(lacking)!r}, but was not given it"
                )
