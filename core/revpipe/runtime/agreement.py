"""Before a step the ranks compare their arguments, so that a bad one raises on all, with nothing changed."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from revpipe import tree
from revpipe.errors import ConfigError, RankError, RevpipeError
from revpipe.layers.activation import Spec, spec_of
from revpipe.layers.context import Autocast
from revpipe.layers.side import check_named
from revpipe.runtime.batch import Batch, Cut, split
from revpipe.runtime.callers import refuse_shared_weights
from revpipe.runtime.loss.weigher import Forecast
from revpipe.runtime.worker import Worker


class Arguments(NamedTuple):
    """What a rank tells the others of its call."""

    call: str  # step, evaluate or predict
    autocast: str
    sizes: tuple[int, ...] | None
    ready_made: bool
    side_given: frozenset[str]
    side_lacking: frozenset[str]  # named by this rank's layers, but not given to it
    side_grads: dict[str, Spec]  # of the side inputs that need a gradient
    forecast: Forecast
    given: frozenset[str]  # the names of its arguments that are not None
    tracked: bool  # some argument needs a gradient
    uncut: bool  # it has to learn from another rank how to split them
    seed: int


def agree(
    worker: Worker, call: str, inputs: Any, targets: Any, side: Mapping[str, Any], known: Cut | None = None
) -> tuple[Batch, list[Arguments]]:
    """This rank's microbatches, and every rank's Arguments."""
    mesh = worker.mesh
    try:
        check_named(side, worker.all_side_names)
        if change := worker.weights.change():
            raise ConfigError(change)
        worker.refuse_unloaded()
        batch = split(inputs, targets, side, worker.schedule.microbatches, known)
        own = _checked(worker, call, batch)
    except Exception as error:
        mesh.control.gather(mesh.control.shareable(error))
        raise
    everyone = mesh.control.gather(own)
    for other in everyone:
        if isinstance(other, RevpipeError):
            raise other
        if not isinstance(other, Arguments):
            raise RankError(f"rank {mesh.rank} called {call}, but another rank did not")
    _compare(everyone, mesh.whole_replicas())
    if any(other.uncut for other in everyone):
        cut = next(
            Cut(peer.sizes, peer.ready_made) for peer in mesh.in_replica(everyone) if peer.sizes is not None
        )
        return agree(worker, call, inputs, targets, side, cut if batch.uncut else None)
    return batch, everyone


def _checked(worker: Worker, call: str, batch: Batch) -> Arguments:
    rank, schedule = worker.mesh.rank, worker.schedule
    scores = worker.is_last and call != "predict"
    given = frozenset(batch.arguments())
    if worker.is_first and batch.inputs is None:
        raise ConfigError(f"rank {rank} has the first stage, so its inputs cannot be None")
    if scores and batch.targets is None and batch.sizes is not None and worker.has_host:
        batch.targets = [None] * len(batch.sizes)  # the model's own forward may compute the loss
    if scores and batch.targets is None:
        raise ConfigError(f"rank {rank} has the last stage, so its targets cannot be None")
    if call == "step" and not worker.can_train_on(len(batch.sizes or ())):
        raise ConfigError(f"schedule {schedule.name} has only {schedule.microbatches} microbatches")
    tracked = {name: tree.needing_grad(pieces) for name, pieces in batch.side.items()}
    used = tree.needing_grad(
        [batch.inputs if worker.is_first else [], batch.targets if scores else [], tracked]
    )
    refuse_shared_weights(worker, used if call == "step" else [])
    forecast = Forecast()
    if call != "predict" and not batch.uncut:
        forecast = worker.weighers[call].forecast(batch, worker.is_first, worker.is_last)
    autocast = Autocast.current(worker.mesh.device.type)
    return Arguments(
        call,
        str(autocast.dtype) if autocast.enabled else "off",
        batch.sizes,
        batch.ready_made,
        frozenset(batch.side),
        worker.side_names - batch.side.keys(),
        {name: spec_of(tensors) for name, tensors in tracked.items() if tensors and call == "step"},
        forecast,
        given,
        bool(used),
        batch.uncut,
        torch.initial_seed(),
    )


def _compare(everyone: Sequence[Arguments], replicas: list[list[int]]) -> None:
    leader = everyone[0]
    for rank, own in enumerate(everyone):
        if own.call != leader.call:
            raise ConfigError(f"rank 0 called {leader.call}, but rank {rank} called {own.call}")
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
