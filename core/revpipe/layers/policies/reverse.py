"""Keep nothing, not even the graph, which too would grow with depth. A rerun makes a new one."""

from revpipe.layers.activation import Activation
from revpipe.layers.graph import Graph
from revpipe.layers.policies.checkpoint import Checkpoint


class Reverse(Checkpoint):
    """A sequence on its own is part of its caller's graph, so there it keeps that as a checkpoint does."""

    keeps_input, rebuilds_input = False, True

    def forward(self, x: Activation) -> Activation:
        return super().forward(x) if self.run.ctx.standalone else self.run.first(x)[1]

    def restore(self, x: Activation | None, to_the_end: bool) -> tuple[Graph, Activation | None]:
        assert x is not None
        return super().restore(x, to_the_end) if self.run.ctx.standalone else self.run.again(x)
