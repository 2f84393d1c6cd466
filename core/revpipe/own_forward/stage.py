"""A stage whose layers run from within the model's own forward."""

from collections.abc import Callable, Sequence

from torch import Tensor

from revpipe.cutting.stage import Stage, StageOptions
from revpipe.layers.activation import Activation, Gradient
from revpipe.layers.context import AfterLayer, StepContext
from revpipe.layers.graph import Deferred
from revpipe.layers.layer import Layer
from revpipe.own_forward.forward import StageForward
from revpipe.own_forward.parent import ParentModel
from revpipe.own_forward.unused import UnusedTensors
from revpipe.own_forward.wiring import WiredTape
from revpipe.policies.segments import Tape


class OwnForwardStage(Stage):
    """Its messages have the two streams, at a cut among reversible layers, and then forward's tensors."""

    def __init__(
        self,
        layers: Sequence[Layer],
        policies: Sequence[str],
        options: StageOptions,
        parent: ParentModel,
        unused: UnusedTensors,
    ) -> None:
        super().__init__(layers, policies, options)
        self._parent, self._unused = parent, unused

    def _may_share_graph(self, layer: Layer) -> bool:
        return False

    def forward(self, x: Activation, ctx: StepContext) -> tuple[Activation, Tape]:
        with self._running(ctx):
            forward = StageForward(self, self._parent, self._unused, ctx)
            return forward.run(x), forward.tape

    def backward(
        self,
        tape: Tape,
        gradient: Gradient,
        deferred: Deferred | None,
        send_ahead: Callable[[list[Tensor]], None] | None = None,
        after_layer: AfterLayer = int,
    ) -> Gradient:
        assert isinstance(tape, WiredTape)
        streams = len(gradient.tensors) - len(tape.outputs)
        tape.gradients.add(tape.outputs, gradient.tensors[streams:])
        del gradient.tensors[streams:]
        handed = [gradient]  # a variable would hold the streams' gradients until the last layer is done
        del gradient
        gradient = super().backward(tape, handed.pop(), deferred, send_ahead, after_layer)
        gradient.tensors = [*(gradient.tensors or [None] * tape.streams), *tape.gradients.take(tape.inputs)]
        return gradient
