"""The whole model's state dict on one rank."""

from collections import OrderedDict
from collections.abc import Collection
from typing import Any

from revpipe import _torch, shards
from revpipe.checkpoint.rollback import copy_on_host
from revpipe.cutting.state_dicts import ModelState
from revpipe.distributed.mesh import Mesh


def gathered_state(
    mesh: Mesh, model_state: ModelState, only: Collection[str] | None = None
) -> OrderedDict[str, Any] | None:
    """Return the first replica's state dict on rank 0. It travels an entry at a time, which saves room."""
    with mesh.control.together("full_state_dict"):
        own: Any = model_state.state_dict() if mesh.replica == 0 else {}
    listings = mesh.gather((list(own), _torch.versions_in(own)))
    homes = {key: rank for rank, (keys, _) in reversed(list(enumerate(listings))) for key in keys}
    listed = dict.fromkeys(key for keys, _ in listings for key in keys if only is None or key in only)
    whole: Any = OrderedDict()
    with mesh.watchdog.reporting_errors():
        for key in sorted(listed, key=model_state.position):
            value = shards.whole(own.get(key))
            if homes[key] == mesh.rank == 0:
                whole[key] = copy_on_host(value)
            elif homes[key] == mesh.rank:
                mesh.control.send(copy_on_host(value), 0)
            elif mesh.rank == 0:
                whole[key] = mesh.control.receive(homes[key])
    setattr(whole, _torch.VERSIONS, OrderedDict(pair for _, own in listings for pair in own.items()))
    if mesh.rank == 0 and only is None and (logic := model_state.container_logic):
        whole = logic.applied_to(whole)
        whole.update({key: copy_on_host(value) for key, value in whole.items() if key not in homes})
    return whole if mesh.rank == 0 else None
