"""What a checkpoint needs of the objects that it holds."""

from typing import Any, Protocol

from revpipe.cutting.weights import Weights
from revpipe.distributed.mesh import Mesh


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...


class Trained(Protocol):
    """A Pipeline."""

    mesh: Mesh
    weights: Weights
    steps: int

    def state_dict(self) -> dict[str, Any]: ...
