"""A stage: consecutive layers on one rank."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby

from revpipe.pipeline.flow import Flow
from revpipe.pipeline.graph import Scope
from revpipe.pipeline.layers import Layer
from revpipe.pipeline.ops import Backward, BranchOp, Context, LayerOp, ReplayOp, chain


class Stage:
    """`reversed_[i]` tells whether layer i of the whole model is a reversed branch.

    `immediate`: each forward is followed at once by its backward. Whatever the stage would rerun
    first is then stored, which saves the rerun and costs no memory.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        modes: Sequence[str],
        reversed_: Mapping[int, bool],
        scope_of: Callable[[int], Scope],
        immediate: bool,
    ) -> None:
        self.sends_streams = reversed_.get(layers[0].index - 1, False)
        self.wants_streams = reversed_[layers[-1].index]
        self._ops: list[BranchOp | LayerOp | ReplayOp] = []

        def op(layer: Layer, mode: str) -> BranchOp | LayerOp:
            hands_back, scope = reversed_.get(layer.index - 1, False), scope_of(layer.index)
            if layer.branch:
                return BranchOp(layer, mode, hands_back, scope)
            return LayerOp(layer, mode, hands_back, scope, last=layer.index == len(modes) - 1)

        for replayed, run in groupby(
            layers, lambda layer: not layer.branch and modes[layer.index] == "reverse"
        ):
            members = list(run)
            final = immediate and members[-1] is layers[-1]
            if not replayed:
                self._ops += (op(layer, modes[layer.index]) for layer in members[:-1])
                self._ops.append(op(members[-1], "store" if final else modes[members[-1].index]))
                continue
            stored = [made for layer in members if isinstance(made := op(layer, "store"), LayerOp)]
            self._ops += stored if final else [ReplayOp(stored)]

    def forward(self, flow: Flow, ctx: Context) -> Backward:
        return chain([op.forward(flow, ctx) for op in self._ops])
