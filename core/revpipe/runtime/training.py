"""One call of `step` on one rank, once the ranks have agreed on its arguments.

1. The ranks find how the microbatches' losses add up.
2. Each follows its program: forward and backward passes of its stages, and transfers between them. Replicas
   average their gradients as the last microbatch leaves each layer.
3. They exchange the loss and what their checks found. That may show a wrong weighting, or that an exact
   stream's fixed-point scale (its grid) overflowed or was too coarse. They then undo it all and go back to 1.
4. They complete the other gradients: the tied, the sparse, and those of the caller's own tensors.
"""

from collections.abc import Callable
from dataclasses import replace

from revpipe.errors import StreamError
from revpipe.layers.audit import Audit
from revpipe.layers.snapshot import Snapshot
from revpipe.runtime.attempt import Attempt, Result
from revpipe.runtime.call import Call
from revpipe.runtime.gradients import GradientSums, hooks_held_back
from revpipe.runtime.loss.criteria import Weighting
from revpipe.streams.grid import MOST_TRIES, NO_GRID

_OUTGROWN = (
    "; its grid has been moved, but the gradients of the earlier steps since zero_grad are lost, so make "
    "those steps again"
)


class GradientsLost(StreamError):
    """A sudden overflow has spoilt accumulated gradients. Their steps will succeed if they are made again."""


def train_step(call: Call, loss_scale: float | None, check_weighting: Callable[[Weighting], None]) -> Result:
    """Add the batch's gradient to `.grad`. `check_weighting` may refuse a weighting before it is used."""
    worker = call.worker
    snapshot = worker.snapshots.take()
    sums = GradientSums(call)
    try:
        with hooks_held_back(call):
            attempt = _first_valid_attempt(call, sums, snapshot, loss_scale, check_weighting)
            if not attempt.fault:
                sums.complete(attempt)
    except BaseException:
        sums.clear()  # a partial gradient must never reach an optimizer
        snapshot.restore()
        raise
    if attempt.fault:
        sums.fill_with_nan()  # so that a LossScaler skips the step on every rank
        snapshot.restore()
    else:
        worker.snapshots.learn(snapshot)
        if call.sizes:
            worker.outside = sums.outside
    return attempt.result()


def _first_valid_attempt(
    call: Call,
    sums: GradientSums,
    snapshot: Snapshot,
    loss_scale: float | None,
    check_weighting: Callable[[Weighting], None],
) -> Attempt:
    """Make attempts until one is valid. Under a loss scale, one that was not finite is returned too."""
    worker = call.worker
    work = replace(call.work, gain=call.mesh.replicas * (loss_scale or 1.0))  # replicas are later averaged
    for _ in range(MOST_TRIES):
        weighting = call.weighting(guards_nan=sums.may_accumulate())  # a NaN could not be taken back
        check_weighting(weighting)
        bits = worker.grids.bits
        audit = Audit() if worker.outside is None else None  # until a step has shown where the graphs lead
        attempt = Attempt(call, replace(work, audit=audit), weighting)
        sums.run(attempt)
        if loss_scale is not None and attempt.fault and attempt.fault.kind == "non-finite":
            return attempt
        is_valid = attempt.judge()  # this also corrects the grids and the weighting
        if is_valid:
            return attempt

        snapshot.restore()
        if not sums.has_accumulated:
            sums.clear()
            continue
        if attempt.fault:
            raise GradientsLost(attempt.fault.message.partition(";")[0] + _OUTGROWN)
        # To set earlier gradients aside in every step would double their memory. So this step's are
        # computed once more, with the other sign.
        with worker.grids.moved_to(bits), worker.model.as_before():
            sums.run(Attempt(call, replace(work, gain=-work.gain), weighting))
        worker.tied.equalise_gradients()
        snapshot.restore()
        sums.is_partial = False
    raise StreamError(NO_GRID)
