"""What a layer's earlier runs have shown, so that later runs take only the precautions that it needs."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from revpipe.layers.contents import Contents, Place

Modes = tuple[bool, ...]  # the `training` flag of each module in the layer


class CheckedTensor(NamedTuple):
    """It says which of a run's saved tensors depends on all the others, in graphs of that size."""

    graph: tuple[int, int]  # its numbers of saved tensors and of nodes
    slot: int | None  # None if no one tensor does


@dataclass(slots=True)
class Observations:
    examined: set[Modes] = field(default_factory=set)  # the modes in which a run was watched closely
    written: set[Place] = field(default_factory=set)  # the tensors that runs write in place
    originals: dict[Place, Tensor] = field(default_factory=dict)  # what those held until their first write
    generators: set[Any] = field(default_factory=set)  # Python's or NumPy's global one, if runs draw from it
    assigns: bool = False  # some run has changed what the module holds, or another layer's may
    checked: CheckedTensor | None = None
    independent: set[Modes] = field(default_factory=set)  # the modes in which its chunks do not interact
    tileable: dict[Any, bool] = field(default_factory=dict)  # the verdicts on the modules that it is to tile

    def show_no_state(self, contents: Contents) -> bool:
        """Say whether a rerun on those contents needs nothing put back, as a closely watched run showed."""
        has_state = self.assigns or self.written or self.generators or not contents.is_stateless
        return not has_state and contents.modes in self.examined

    def note_changes(self, contents: Contents, versions: list[int]) -> None:
        """Learn what a run has assigned or written. `versions` are the trained tensors' from before it."""
        self.assigns = self.assigns or contents.has_helpers or not contents.unchanged()
        if contents.versions() != versions:
            self.written.update(held.place for held in contents.written_since(versions))
