"""torch's ZeroRedundancyOptimizer. Each rank saves the plain optimizer that holds its part of the state.

Its own `state_dict` would first gather all the state on one rank. By parameter name, the parts load on any
cut and any number of replicas, into a sharded optimizer or a plain one.
"""

import sys
from typing import Any


def _is_sharded(item: Any) -> bool:
    loaded = sys.modules.get("torch.distributed.optim")
    return loaded is not None and isinstance(item, loaded.ZeroRedundancyOptimizer)


def _copy_options(source: Any, target: Any) -> None:
    for theirs, own in zip(source.param_groups, target.param_groups, strict=True):
        own.update({key: value for key, value in theirs.items() if key not in ("params", "param_names")})


def own_part(item: Any) -> Any:
    """Return a sharded optimizer's inner one, with the options that a scheduler has set on the outer."""
    if not _is_sharded(item):
        return item
    _copy_options(item, item.optim)
    return item.optim


def follow_own_part(item: Any) -> None:
    """Copy the options of a sharded optimizer's inner one, which has just been loaded, to the outer."""
    if _is_sharded(item):
        _copy_options(item.optim, item)
