"""One call of `evaluate` or `predict` on one rank."""

from typing import Any

from revpipe.errors import StreamError
from revpipe.runtime.attempt import Attempt, Result
from revpipe.runtime.batch import joined
from revpipe.runtime.call import Call
from revpipe.streams.grid import MOST_TRIES, NO_GRID


def infer(call: Call) -> tuple[Result, Any]:
    """Run the forward passes. Return the result, and the model's outputs if the call has no loss."""
    grids = call.worker.grids
    with grids.moved_to(grids.bits):  # training must not depend on when it is evaluated
        for _ in range(MOST_TRIES):
            attempt = Attempt(call, call.work, call.weighting() if call.purpose.has_loss else None)
            attempt.run()
            if attempt.judge():
                return attempt.result(), _outputs(call, attempt)
    raise StreamError(NO_GRID)


def _outputs(call: Call, attempt: Attempt) -> Any:
    if not (outputs := [output for _, output in sorted(attempt.predictions.outputs.items())]):
        return None
    return outputs if any(own.ready_made for own in call.in_replica) else joined(outputs, call.sizes)
