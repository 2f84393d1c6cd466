"""Rough costs of the policies, for callers that have no model to measure. It does not load torch."""

from revpipe.schedule.actions import Schedule
from revpipe.schedule.generators import record_of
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
    taper: float | None = None,
) -> list[StageCost]:
    """Return the stages of equal ranks, from one rank's stored-activation times and its number of blocks.

    A rank's later stages each have `taper` times the work of its first, by default as usual in that schedule.

    A block stores `block_bytes`. `store` and `checkpoint` describe an ordinary model, with one stream;
    `reverse` sends two forward and four tensors back. Both of the latter pay one more forward.
    """
    taper = taper or record_of(schedule.name).taper or 1
    thin = 1 / (1 + (schedule.stages / schedule.ranks - 1) * taper)
    rebuild = 0.0 if activations == "store" else forward
    whole = {"F": forward, "I": rebuild + backward_input, "W": backward_weight}
    whole["B"] = whole["I"] + whole["W"]
    out, back = (
        (2 * stream_bytes, 4 * stream_bytes) if activations == "reverse" else (stream_bytes, stream_bytes)
    )

    def cost(stage: int) -> StageCost:
        share = thin if stage < schedule.ranks else thin * taper
        seconds = {kind: time * share for kind, time in whole.items()}
        own = blocks * share
        stored = round(own * block_bytes)
        turning = out if stage == schedule.stages - 1 else 0
        held = {"store": stored, "checkpoint": round(own * stream_bytes), "reverse": turning}[activations]
        running = held + (0 if activations == "store" else block_bytes)
        peak = {"F": running + out, "B": running + back, "I": stored + back, "W": stored}
        return StageCost(seconds, peak, held, stored, out, back)

    return [cost(stage) for stage in range(schedule.stages)]
