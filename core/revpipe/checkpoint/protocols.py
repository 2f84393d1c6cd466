"""What a checkpoint needs of the objects that it holds."""

from collections.abc import Mapping
from typing import Any, Protocol

from revpipe.checkpoint import zero
from revpipe.cutting.state_dicts import ModelState
from revpipe.cutting.weights import Weights
from revpipe.distributed.mesh import Mesh
from revpipe.errors import ConfigError
from revpipe.plan.plan import Plan


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...


class Trained(Protocol):
    """This is what a checkpoint uses of a Pipeline."""

    mesh: Mesh
    weights: Weights
    model_state: ModelState
    steps: int
    fraction_bits: dict[str, int]

    @property
    def plan(self) -> Plan: ...
    def repeat_microbatches(self, earlier: Plan, replicas: int) -> None: ...


def given_objects(optimizer: Any, stateful: Mapping[str, Any]) -> dict[str, Any]:
    """Return the objects by keyword, the optimizer first. A rank passes None for one that it lacks."""
    given = {name: item for name, item in {"optimizer": optimizer, **stateful}.items() if item is not None}
    for name, item in given.items():
        if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
            raise ConfigError(
                f"{name} is a {type(item).__name__}, which has no state_dict and load_state_dict; "
                "pass plain data as extra"
            )
    return {name: zero.own_part(item) for name, item in given.items()}
