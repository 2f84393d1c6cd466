"""What a model's forward has done so far with one microbatch.

Each tensor that forward gets hold of has a number, which is the same on every stage.
"""

from copy import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

Made = tuple[tuple[int, ...], torch.dtype, bool, bool]  # shape, type, `is_cpu` and `requires_grad`
# An operation: a checksum of its name and arguments, its Outcome, and the tensors that it made, after the
# number of the first. A block's call has two, and the one that announces it has no Outcome.
Event = tuple[int, Any, int, tuple[Made, ...]]


class Value(NamedTuple):
    tensor: Tensor  # detached and contiguous
    needs_grad: bool


class StageEnd(NamedTuple):
    """Where a stage ended."""

    key: int  # stands for all that had happened until then
    position: int  # the number of events
    held: tuple[int, ...]  # the tensors that forward could still reach


@dataclass
class Log:
    events: list[Event] = field(default_factory=list)
    sent: list[int] = field(default_factory=list)  # the tensors that travel with the log
    stage_ends: list[StageEnd] = field(default_factory=list)
    last_read: dict[int, int] = field(default_factory=dict)  # by tensor, the position of that event
    last_question: int = -1  # the position of the last event that gave Python a tensor's values
    aliases: dict[int, int] = field(default_factory=dict)  # tensors that share memory have the same entry
    borrowed: set[int] = field(default_factory=set)  # they lie in the memory of a weight or the like
    assigned: dict[str, set[tuple[str, str]]] = field(default_factory=dict)  # as in the ParentModel
    # Among reversible blocks:
    unmade: set[int] = field(default_factory=set)  # what they have returned, which has no values
    hidden: int | None = None  # the first that the latest has returned
    returned: Any = None  # the last one's outcome and specs, until the streams are joined

    def copy(self) -> "Log":
        return Log(**{name: copy(value) for name, value in vars(self).items()})
