"""The policies by the names that users give them, which `choices.ACTIVATIONS` lists without loading torch."""

from collections.abc import Sequence

from revpipe.choices import ACTIVATIONS, choose
from revpipe.layers.layer import Layer
from revpipe.layers.policy import Policy
from revpipe.policies.checkpoint import Checkpoint
from revpipe.policies.offload import Offload
from revpipe.policies.selective import Selective
from revpipe.policies.store import Store

# Under these a layer keeps what it needs. The planner measures each, and chooses among them layer by layer.
KEEPING: dict[str, type[Policy]] = {
    "store": Store,
    "selective": Selective,
    "checkpoint": Checkpoint,
    "nested": Checkpoint,  # that is what one layer alone does. `layout.py` makes groups of several
    "offload": Offload,
}
# Every layer has to work under these. The planner leaves out any other for a layer that fails under it.
BASIC = ("store", "checkpoint", "reverse")


def reverses(policy: str) -> bool:
    """Say whether it is meant for reversible branches. Other layers are then recomputed."""
    return choose("activations", policy, ACTIVATIONS) not in KEEPING


def reruns(policy: str) -> bool:
    return reverses(policy) or KEEPING[policy].reruns


def measured_as(policy: str) -> str:
    """Return the policy under which one layer alone costs the same. Its segment says what comes on top."""
    return "reverse" if reverses(policy) else "checkpoint" if policy == "nested" else policy


def uniform(layers: Sequence[Layer], policy: str) -> tuple[str, ...]:
    """Give all layers that policy. A model with nothing to reverse is checkpointed instead."""
    if reverses(policy) and not any(layer.invertible for layer in layers):
        policy = "checkpoint"
    return (policy,) * len(layers)
