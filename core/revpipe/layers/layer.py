"""The protocol of a layer, the unit between any two of which a model can be cut.

A layer's index is the same on every rank and for every cut, and keys its random numbers.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor, nn

from revpipe.layers import side
from revpipe.layers.activation import Activation, Gradient
from revpipe.layers.contents import Contents
from revpipe.layers.context import StepContext
from revpipe.layers.graph import Deferred, Graph
from revpipe.layers.habits import Habits
from revpipe.layers.host import Host
from revpipe.layers.parts import Part

if TYPE_CHECKING:
    from revpipe.layers.policies import Policy


class Saved(ABC):
    """What one microbatch's forward pass through a layer left for its backward pass."""

    @abstractmethod
    def rerun(self, streams: list[Tensor]) -> list[Tensor]:
        """Do the part of backward that needs no gradient. `streams` are the output of an inverted layer.

        Returns the streams of its input if this has rebuilt them, and else none.
        """

    @abstractmethod
    def backward(self, gradient: Gradient, deferred: Deferred | None) -> Gradient:
        """The input's gradient. The weights' gradients are added now, or by the jobs put in `deferred`."""

    def recompute(self, x: Activation) -> Activation:
        """For a layer that kept nothing: run it on its input, in place of `rerun` unless it restarts."""
        raise NotImplementedError

    def invert(self, streams: list[Tensor]) -> list[Tensor]:
        """As `rerun`, but keep no graph. It returns no streams if backward will not come this far."""
        raise NotImplementedError


@dataclass(eq=False)
class Layer(ABC):
    """A kind of layer is a subclass."""

    invertible: ClassVar[bool] = False  # whether it can rebuild its input from its output

    index: int
    name: str  # its path in the uncut model
    module: nn.Module
    call: side.Call = field(default=side.call, kw_only=True)
    habits: Habits = field(default_factory=Habits, kw_only=True)
    host: Host | None = field(default=None, kw_only=True)  # the model, if its own forward runs this layer
    others: tuple[Part, ...] = field(default=(), kw_only=True)  # what that forward uses along with it
    _contents: Contents | None = field(default=None, init=False, repr=False)
    _listed_in: object = field(default=None, init=False, repr=False)

    @abstractmethod
    def forward(self, x: Activation, policy: type["Policy"], ctx: StepContext) -> tuple[Activation, Saved]:
        """Take over `x`, have the policy run the module, and return the output."""

    @abstractmethod
    def compute(self, x: Activation, graph: Graph, ctx: StepContext, side: dict[str, Any]) -> Activation:
        """Run the module once, within `graph`. Only `rerun.Run` calls this."""

    def settings(self) -> tuple[Any, ...]:
        """What bears on the layer's cost and result besides its module."""
        return (type(self).__name__,)

    @property
    def parts(self) -> tuple[Part, ...]:
        return Part(self.name, self.module), *self.others

    def whole(self) -> nn.Module:
        """All its parts in one module."""
        return nn.ModuleList([part.module for part in self.parts])

    def contents(self, ctx: StepContext) -> Contents:
        """The module's, as they are now. If its runs assign nothing, they hold for a whole step."""
        contents = self._contents
        if contents is not None and self._listed_in is ctx.step and not self.habits.assigns:
            return contents
        if contents is None or not contents.unchanged() or contents.refrozen():
            contents = self._contents = Contents(self.whole() if self.others else self.module)
        self._listed_in = ctx.step
        return contents

    @cached_property
    def side_names(self) -> frozenset[str]:
        return side.side_names(self.module)

    @property
    def keywords(self) -> frozenset[str]:
        """Those of a step's side inputs that it takes. A model's forward begins in its first layer."""
        if self.host is None:
            return self.side_names
        return frozenset() if self.index else self.host.keywords

    def side_inputs(self, ctx: StepContext, chunk: int) -> dict[str, Any]:
        return ctx.side_inputs(self.side_names) if ctx.side else {}

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        for path, module in self.parts:
            yield from module.named_parameters(path)

    def named_tensors(self) -> Iterator[tuple[str, Tensor]]:
        yield from self.named_parameters()
        for path, module in self.parts:
            yield from module.named_buffers(path)

    def compiled(self) -> Self:
        if type(self.module).forward.__module__.startswith("torch.nn."):
            # Module.compile would leave it eager: tracing never starts in torch's own code.
            return replace(self, call=_compiled_call())
        self.module.compile(dynamic=False)
        return self


@cache
def _compiled_call() -> side.Call:
    return torch.compile(side.call, dynamic=False)
