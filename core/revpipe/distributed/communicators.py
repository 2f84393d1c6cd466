"""NCCL's process groups, which all the pipelines of a process share.

A communicator takes up to about 1 GiB of the GPU, outside torch's cache. It cannot be freed along with its
Pipeline, because destroying one is collective and garbage collection is not.
"""

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from revpipe.distributed.control import ControlPlane
from revpipe.distributed.watchdog import Failure


@dataclass
class Communicators:
    """The groups are keyed by their ranks, and are None on the other ranks.

    A failure may leave messages in them, so it closes every pipeline that uses them.
    """

    groups: dict[tuple[int, ...], Any] = field(default_factory=dict)
    failure: Failure = field(default_factory=Failure)


# By the default group, so that none outlives `destroy_process_group`, and then by members and timeout.
_kept: WeakKeyDictionary[Any, dict[tuple[Any, ...], Communicators]] = WeakKeyDictionary()


def communicators(control: ControlPlane) -> Communicators:
    """Return those that these ranks have made so far, or new ones after a failure. Every rank must ask."""
    kept, key = _kept.setdefault(dist.group.WORLD, {}), (*control.members, control.timeout)
    if not all(control.gather(key in kept and not kept[key].failure.text)):
        kept[key] = Communicators()
    return kept[key]
