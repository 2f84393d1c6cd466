"""The whole model's state dict on one rank."""

from collections import OrderedDict
from copy import deepcopy
from typing import Any

from torch import Tensor

from revpipe.cutting.state_dicts import ModelState
from revpipe.distributed.mesh import Mesh


def gathered_state(mesh: Mesh, model_state: ModelState) -> OrderedDict[str, Any] | None:
    """The first replica's. It travels an entry at a time, so no other rank needs room for a copy."""
    with mesh.control.together():
        own: Any = model_state.state_dict() if mesh.replica == 0 else {}
    listings = mesh.gather((list(own), getattr(own, "_metadata", {})))
    homes = {key: rank for rank, (keys, _) in reversed(list(enumerate(listings))) for key in keys}
    whole: Any = OrderedDict()
    with mesh.watchdog.reporting_errors():
        for key in sorted(
            dict.fromkeys(key for keys, _ in listings for key in keys), key=model_state.position
        ):
            if homes[key] == mesh.rank == 0:
                whole[key] = _copy_on_host(own[key])
            elif homes[key] == mesh.rank:
                mesh.control.send(_copy_on_host(own[key]), 0)
            elif mesh.rank == 0:
                whole[key] = mesh.control.receive(homes[key])
    whole._metadata = OrderedDict(pair for _, versions in listings for pair in versions.items())
    return whole if mesh.rank == 0 else None


def _copy_on_host(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else deepcopy(value)
