"""Rough costs of the policies, for callers that have no model to measure. It does not load torch."""

from revpipe.schedule.actions import Schedule
from revpipe.schedule.transfers import StageCost

ESTIMATED = ("store", "checkpoint", "reverse")  # the policies that `uniform_costs` knows


def forward_runs(policy: str) -> int:
    """Return how often a step runs a layer forward."""
    return 1 if policy == "store" else 2


def uniform_costs(
    schedule: Schedule,
    activations: str,
    forward: float,
    backward_input: float,
    backward_weight: float,
    blocks: float = 1,
    block_bytes: int = 0,
    stream_bytes: int = 0,
) -> list[StageCost]:
    """Return equal stages, from one rank's stored-activation times and its number of blocks.

    A block stores `block_bytes`. `store` and `checkpoint` describe an ordinary model, with one stream;
    `reverse` sends two forward and four tensors back. Both of the latter pay one more forward.
    """
    chunks = schedule.stages / schedule.ranks
    rebuild, own = (0.0 if activations == "store" else forward), blocks / chunks
    seconds = {"F": forward, "I": rebuild + backward_input, "W": backward_weight}
    seconds = {kind: time / chunks for kind, time in {**seconds, "B": seconds["I"] + seconds["W"]}.items()}
    out, back = (
        (2 * stream_bytes, 4 * stream_bytes) if activations == "reverse" else (stream_bytes, stream_bytes)
    )
    stored = round(own * block_bytes)

    def cost(stage: int) -> StageCost:
        turning = out if stage == schedule.stages - 1 else 0
        held = {"store": stored, "checkpoint": round(own * stream_bytes), "reverse": turning}[activations]
        running = held + (0 if activations == "store" else block_bytes)
        peak = {"F": running + out, "B": running + back, "I": stored + back, "W": stored}
        return StageCost(seconds, peak, held, stored, out, back)

    return [cost(stage) for stage in range(schedule.stages)]
