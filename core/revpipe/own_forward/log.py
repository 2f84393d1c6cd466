"""What a model's forward has done so far with one microbatch.

Each tensor that forward gets hold of has a number, which is the same on every stage.
"""

from copy import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revpipe.layers.masks import Form, PackedMask

Made = tuple[tuple[int, ...], torch.dtype, bool, bool]  # shape, type, `is_cpu` and `requires_grad`
Maker = tuple[str, int]  # an operation's name, and how many tensors those of that name had made before
# An operation: a checksum of its name and arguments, its Outcome, and the tensors that it made, after the
# number of the first. A block's call has two, and the one that announces it has no Outcome.
Event = tuple[int, Any, int, tuple[Made, ...]]


class Value(NamedTuple):
    tensor: Tensor  # detached and contiguous
    needs_grad: bool
    mask: PackedMask | None = None  # if it is one, `tensor` is only its code
    may_be_mask: bool = True  # no one has yet tried to pack it

    @property
    def made(self) -> Made:
        whole = self.mask.form if self.mask else self.tensor
        return tuple(whole.shape), whole.dtype, self.tensor.is_cpu, self.needs_grad


class StageEnd(NamedTuple):
    """Where a stage ended."""

    key: int  # stands for the cut, and the model's settings
    position: int  # the number of events
    held: tuple[tuple[int, Maker], ...]  # the tensors that forward could still reach


@dataclass
class Log:
    events: list[Event] = field(default_factory=list)
    sent: list[int] = field(default_factory=list)  # the tensors that travel with the log
    forms: dict[int, Form] = field(default_factory=dict)  # of those of them that are packed masks
    stage_ends: list[StageEnd] = field(default_factory=list)
    last_read: dict[int, int] = field(default_factory=dict)  # by tensor, the position of that event
    left: dict[int, Made] = field(default_factory=dict)  # the tensors that a stage has not sent on
    missed: bool = False  # forward has used one of those
    of_block: list[int] = field(default_factory=list)  # what the latest block has made, if it is unchanged
    aliases: dict[int, int] = field(default_factory=dict)  # tensors that share memory have the same entry
    borrowed: set[int] = field(default_factory=set)  # they lie in the memory of a weight or the like
    assigned: dict[str, set[tuple[str, str]]] = field(default_factory=dict)  # as in the ParentModel
    # Among reversible blocks:
    unmade: set[int] = field(default_factory=set)  # what they have returned, which has no values
    hidden: int | None = None  # the first that the latest has returned
    returned: Any = None  # the last one's outcome and specs, until the streams are joined

    def values(self, tensors: list[Tensor], needs_grad: list[bool]) -> dict[int, Value]:
        """Return those that came with it, by their numbers."""
        return {
            number: Value(
                tensor, needed, PackedMask(self.forms[number], tensor) if number in self.forms else None
            )
            for number, tensor, needed in zip(self.sent, tensors, needs_grad, strict=True)
        }

    def copy(self) -> "Log":
        return Log(**{name: copy(value) for name, value in vars(self).items()})
