"""The protocol of a layer, the unit between any two of which a model can be cut.

A layer's index is the same on every rank and for every cut, and keys its random numbers.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from revpipe.layers import lookups, side
from revpipe.layers.activation import Activation, Gradient
from revpipe.layers.contents import Contents
from revpipe.layers.context import StepContext
from revpipe.layers.graph import Deferred, Graph
from revpipe.layers.observations import Observations
from revpipe.layers.parts import Part
from revpipe.layers.policy import Policy
from revpipe.layers.rerun import LayerRun
from revpipe.layers.tiles import Tiling


class Saved(ABC):
    """What one microbatch's forward pass through a layer left for its backward pass."""

    def prefetch(self) -> None:  # noqa: B027
        """Tell the policy that this layer's backward pass comes after the one that is about to run."""

    def prepare_backward(self, streams: list[Tensor]) -> list[Tensor]:
        """Do the part of backward that needs no gradient. `streams` are the output of an inverted layer.

        Return the streams of its input if this has rebuilt them.
        """
        return []

    @abstractmethod
    def backward(self, gradient: Gradient, deferred: Deferred | None) -> Gradient:
        """Return the input's gradient. The weights' are added now, or by the jobs put in `deferred`."""

    def recompute(self, x: Activation, keep_graph: bool) -> Activation:
        """Run a layer that kept nothing on its input again. With `keep_graph`, backward may follow."""
        raise NotImplementedError

    def invert(self, streams: list[Tensor]) -> list[Tensor]:
        """Rebuild the input streams, and keep no graph. Return none if backward will not come this far."""
        raise NotImplementedError


@dataclass(eq=False)
class Layer:
    """A kind of layer is a subclass. One that runs a module of its own has `forward` and `compute`."""

    invertible: ClassVar[bool] = False  # it can rebuild its input from its output
    begins_streams: ClassVar[bool] = False  # it is the first branch of a sequence
    recomputable: ClassVar[bool] = True  # its input can be made again by running the layers before it
    nests: ClassVar[bool] = (
        False  # its policy sees its whole input and output, so it can be in a nested group
    )

    index: int
    name: str  # its path in the uncut model
    module: nn.Module
    is_last: bool = field(default=False, kw_only=True)  # the model's last layer also computes the loss
    call: side.Caller = field(default=side.call, kw_only=True)
    attached: tuple[Part, ...] = field(default=(), kw_only=True)  # what its rank holds besides `module`
    tiled: tuple[str, ...] = field(default=(), kw_only=True)  # the paths in `module` of those to run in tiles
    observations: Observations = field(default_factory=Observations, kw_only=True)
    _contents: Contents | None = field(default=None, init=False, repr=False)
    _listed_in: object = field(default=None, init=False, repr=False)

    def forward(
        self, x: Activation, policy: Callable[[LayerRun], Policy], ctx: StepContext
    ) -> tuple[Activation, Saved]:
        """Take over `x`, have the policy run the module, and return the output."""
        raise NotImplementedError

    def compute(self, x: Activation, graph: Graph, ctx: StepContext, side: dict[str, Any]) -> Activation:
        """Run the module once, within `graph`. Only a LayerRun calls this."""
        raise NotImplementedError

    @property
    def runs_module(self) -> bool:
        """It is false for the code that a model's own forward has around its blocks."""
        return self.nests or self.invertible

    def settings(self) -> tuple[Any, ...]:
        """Return what bears on the layer's cost and result besides its module."""
        return type(self).__name__, self.tiled

    def tiling(self) -> AbstractContextManager[Any]:
        """Return the context for a run of its module."""
        if not self.tiled:
            return nullcontext()
        return Tiling(self.module, self.tiled, self.observations.tileable).applied()

    @property
    def parts(self) -> tuple[Part, ...]:
        return Part(self.name, self.module), *self.attached

    def whole(self) -> nn.Module:
        """Return all its parts in one module."""
        return nn.ModuleList([part.module for part in self.parts])

    def contents(self, ctx: StepContext) -> Contents:
        """Return what the module holds now. If its runs assign nothing, that lasts for a whole step."""
        contents = self._contents
        if contents is not None and self._listed_in is ctx.step and not self.observations.assigns:
            return contents
        if contents is None or not contents.unchanged() or contents.refrozen():
            contents = self._contents = Contents(self.whole() if self.attached else self.module)
        self._listed_in = ctx.step
        return contents

    @cached_property
    def side_names(self) -> frozenset[str]:
        return side.side_names(self.module)

    @cached_property
    def has_large_table(self) -> bool:
        return lookups.has_large_table(self.whole().modules())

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
def _compiled_call() -> side.Caller:
    return torch.compile(side.call, dynamic=False)
