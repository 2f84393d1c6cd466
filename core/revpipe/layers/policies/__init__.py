"""A policy says what a layer keeps between forward and backward, and how it gets its graph back.

The policy `some-name` is the class `SomeName` in this folder's `some_name.py`. It is registered by its name
in `choices.ACTIVATIONS`, where the command line can check it without loading torch.
"""

from abc import ABC, abstractmethod
from importlib import import_module
from typing import ClassVar

from revpipe.choices import ACTIVATIONS, choose
from revpipe.layers.activation import Activation
from revpipe.layers.graph import Graph
from revpipe.layers.rerun import Run


class Policy(ABC):
    """An instance serves one Run, and lives from its forward pass to its backward pass."""

    keeps_input: ClassVar[bool] = False  # the layer keeps its input for `restore`
    rebuilds_input: ClassVar[bool] = False  # the input is made anew for it: by inverting, or from upstream
    recomputes: ClassVar[bool] = False  # a branch too may be run forward again; see `runtime/roles.py`
    inverts: ClassVar[bool] = True  # otherwise a branch's input is rebuilt only by that

    def __init__(self, run: Run) -> None:
        self.run = run

    @abstractmethod
    def forward(self, x: Activation) -> Activation:
        """Make the first run, and return its output."""

    @abstractmethod
    def restore(self, x: Activation | None, to_the_end: bool) -> tuple[Graph, Activation | None]:
        """The graph, ready for backward. With `to_the_end`, also the output of a whole rerun on `x`."""

    def release(self) -> None:  # noqa: B027
        """Free what `restore` made. Backward does so itself, except under `retain_graph`."""


def policy_named(name: str) -> type[Policy]:
    words = choose("activations", name, ACTIVATIONS).split("-")
    return getattr(import_module(f"{__name__}.{'_'.join(words)}"), "".join(map(str.title, words)))
