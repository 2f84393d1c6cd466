"""How each layer of a stage gets its input back, which follows from its policy and from its neighbours'.

    inverted      it gets its output back with the gradient, and inverts it
    recomputed    it is run forward again. A stretch of such layers keeps one input between them

Under `restart` a branch is both: it is recomputed for the stage's output, and then inverted.
"""

from collections.abc import Sequence
from typing import NamedTuple

from revpipe.layers.coupling import FirstCoupling
from revpipe.layers.layer import Layer
from revpipe.layers.policies import Policy, policy_named
from revpipe.layers.policies.restart import Restart
from revpipe.layers.policies.reverse import Reverse
from revpipe.layers.policies.reverse_stage import Recompute, ReverseStage
from revpipe.layers.policies.store import Store


class Role(NamedTuple):
    policy: type[Policy]
    inverted: bool
    recomputed: bool

    @property
    def needs_output(self) -> bool:
        """From the layer after it."""
        return self.inverted and not self.recomputed


def roles(layers: Sequence[Layer], policies: Sequence[str], immediate: bool = False) -> list[Role]:
    """`immediate`: each forward is followed at once by its backward. Whatever the stage would rerun first is
    then stored, which saves the rerun and costs no memory.
    """
    chosen = list(map(policy_named, policies))
    tail = len(layers)  # where the restarting branches at the stage's end begin
    while tail and layers[tail - 1].invertible and chosen[tail - 1] is Restart:
        tail -= 1
    found: list[Role] = []
    for index, (layer, policy) in enumerate(zip(layers, chosen, strict=True)):
        if not (layer.invertible and policy.rebuilds_input):
            found.append(Role(policy, False, policy.rebuilds_input))
            continue
        if policy is Restart:
            restarts = index >= tail and isinstance(layers[tail], FirstCoupling)
            found.append(Role(Restart if restarts else Reverse, True, restarts))
        elif policy is ReverseStage and (
            isinstance(layer, FirstCoupling) or (found and found[-1].recomputed)
        ):
            found.append(Role(Recompute, False, True))
        else:
            found.append(Role(policy, True, False))
    if immediate:
        start, together = len(found) - 1, [own.recomputed or own.policy is ReverseStage for own in found]
        while start and together[start - 1] and together[start]:
            start -= 1
        found[start:] = [Role(Store, False, False)] * (len(found) - start)
    return found
