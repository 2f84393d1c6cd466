"""The kinds of layer in a model with a forward of its own. `forward.py` runs them from that forward."""

from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from revpipe import _torch, tree
from revpipe._torch import version
from revpipe.errors import ConfigError
from revpipe.layers.activation import Activation, Spec, spec_of
from revpipe.layers.context import StepContext
from revpipe.layers.coupling import Coupling, FirstCoupling
from revpipe.layers.graph import Graph
from revpipe.layers.layer import Layer
from revpipe.layers.masks import PackedMask
from revpipe.layers.ordinary import Ordinary
from revpipe.layers.parts import Part
from revpipe.nests import Nest, invoke
from revpipe.streams.formats import StreamFormat


@dataclass(eq=False)
class Outer(Layer):
    """What forward does before, between or after its lists of blocks. It is never rerun."""

    recomputable = False

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.attached

    def settings(self) -> tuple[Any, ...]:
        return *super().settings(), self.index

    def compiled(self) -> Self:
        return self


@cache
def _compiled_apply() -> Any:
    return torch.compile(_torch.hooks_and_forward, dynamic=False)


def _refuse_writes(name: str, tensors: list[Tensor], versions: list[int]) -> None:
    if list(map(version, tensors)) != versions:
        raise ConfigError(
            f"{name} changes a further argument in place, which a rerun or another rank would not see as it "
            "does; let it change a clone"
        )


class Arguments(NamedTuple):
    """The skeleton of a block's input."""

    call: Any
    masks: list[PackedMask | None]  # for each tensor, the mask whose code it is


@dataclass(eq=False)
class Block(Ordinary):
    """One call of a block. Its input is all the call's arguments, and its output all that the call made.

    The output's skeleton is the call's Outcome, and whether the block wrote to its first tensor, which is
    then the last of the output.
    """

    recomputable = False  # that would rerun forward's own code

    apply: Any = field(default=None, kw_only=True)

    def overwritable(self, x: Activation) -> list[Tensor]:
        return x.tensors[:1]

    def writable(self, x: Activation, copy: bool) -> Activation:
        tensors = [t.clone() if copy and not index else t.detach() for index, t in enumerate(x.tensors)]
        return Activation(tensors, x.needs_grad, x.skeleton)

    def compute(self, x: Activation, graph: Graph, ctx: StepContext, side: dict[str, Any]) -> Activation:
        pairs = zip(x.tensors, x.skeleton.masks, strict=True)
        given = list(
            map(graph.input, (ctx.unpacked(mask) if mask else own for own, mask in pairs), x.needs_grad)
        )
        nest, versions, module = Nest(given), list(map(version, given)), self.module
        function = partial(self.apply, module) if self.apply else _torch.call_of(module)
        outcome = invoke(function, x.skeleton.call, nest)
        _refuse_writes(self.name, given[1:], versions[1:])
        wrote = bool(given) and version(given[0]) != versions[0]
        made = nest.tensors[len(given) :]
        if wrote:
            made.append(given[0])
        graph.finish(made)
        return Activation.detached(made, (outcome, wrote))

    def compiled(self) -> Self:
        return replace(self, apply=_compiled_apply())


@dataclass(slots=True)
class FurtherArguments:
    """A reversed block's call, less its first tensor, which is the stream."""

    skeleton: Any
    tensors: list[Any]  # a mask may be packed
    is_inference: bool = False  # so the block's hidden state may be collected
    outcome: Any = None  # once the block has run
    specs: Spec = field(default_factory=list)  # of the tensors that it made; the first is the hidden state
    made: list[Tensor] | None = None  # a list to keep the others in, if the block will not be rerun


@dataclass(eq=False)
class Residual(Coupling):
    """A residual block, less its skip, as a branch. The context's side input is its FurtherArguments."""

    apply: Any = field(default=_torch.hooks_and_forward, kw_only=True)

    def side_inputs(self, ctx: StepContext, chunk: int) -> dict[str, Any]:
        further = ctx.side["arguments"]
        return {"arguments": further, "tensors": tree.map_items(further.tensors, PackedMask, ctx.unpacked)}

    def branch(self, value: Tensor, side: dict[str, Any]) -> Any:
        further = side["arguments"]
        given = [value, *side["tensors"]]
        nest, versions = Nest(given), list(map(version, given))
        further.outcome = invoke(partial(self.apply, self.module), further.skeleton, nest)
        _refuse_writes(self.name, given[1:], versions[1:])
        made = nest.tensors[len(given) :]
        may_add = further.made is not None or (further.is_inference and len(made) == 1)
        if (changes := further.outcome[1]) and not may_add:
            raise ConfigError(
                f"{self.name} is reversible, so it cannot add to the "
                f"{type(nest.containers[changes[0][0]]).__name__} that it is given; pass use_cache=False, "
                "ask for no attentions or router logits, and for hidden states only in inference; give an "
                "extra loss to add_loss"
            )
        if version(value) != versions[0] or not made:
            raise ConfigError(
                f"{self.name} is reversible, so it must return a new tensor and leave its input as it is; "
                "write x = x + ... for x += ..."
            )
        further.specs = spec_of(made)
        if further.made is not None:
            further.made += made[1:]
        return made[0] - value if made[0].shape == value.shape else made[0]

    def compiled(self) -> Self:
        return replace(self, apply=_compiled_apply())


@dataclass(eq=False)
class FirstResidual(Residual, FirstCoupling):
    """The first branch of a list of blocks."""


def mean_of(streams: Activation, stream: StreamFormat) -> Tensor:
    """Return the hidden state that is collected after a reversed block. It is in no graph."""
    assert streams.working_dtype is not None
    return torch.add(*(stream.decode(state, streams.working_dtype) for state in streams.tensors)) / 2


class Mean(nn.Module):
    """It merges the two streams, which lie side by side, to the width of one."""

    def forward(self, streams: Tensor) -> Tensor:
        return torch.add(*streams.chunk(2, -1)) / 2
