"""Tries whether a branch treats its chunks independently, before it is run on one at a time.

The trial runs the branch on its first two chunks, together and apart, and throws away what that does to the
module. It is made once for each of the branch's modes, training and eval. To need no more memory than a
real run, it begins with the halves of one chunk, and goes on only if those interact.
"""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from revpipe import tree
from revpipe.errors import ConfigError
from revpipe.fingerprints import distance, is_dense, projection
from revpipe.layers import extras
from revpipe.layers.context import StepContext
from revpipe.layers.layer import Layer
from revpipe.layers.random_state import RandomState
from revpipe.layers.state import State
from revpipe.streams.formats import StreamFormat

Sizes = tuple[int, int]  # of two parts of the stream, along the chunks' dimension


class Branch(NamedTuple):
    """A layer, with the stream that it is about to read."""

    layer: Layer
    stream: StreamFormat
    state: Tensor
    dtype: torch.dtype  # in which the layer gets it
    dim: int  # along which it is cut


def check_independent(branch: Branch, sizes: Sequence[int], ctx: StepContext) -> None:
    """Refuse a branch whose chunks, which have those sizes, interact."""
    layer, modes = branch.layer, branch.layer.contents(ctx).modes
    if modes in layer.observations.independent or len(sizes) < 2:
        return
    is_lazy = any(map(nn.parameter.is_lazy, layer.module.parameters()))
    if torch.jit.is_tracing() or is_lazy or not is_dense(branch.state):
        return
    first, second = sizes[:2]
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), warnings.catch_warnings(action="ignore"):
        verdict = first > 1 and _verdict(branch, ctx, (first // 2, first // 2), unfit=False)
        if verdict is False:
            verdict = _verdict(branch, ctx, (first, second), unfit=True)
    if verdict is False:
        raise ConfigError(
            f"{layer.name} gives another result in {len(sizes)} chunks of dimension {branch.dim} than "
            "whole, as BatchNorm does along the batch, attention along the tokens, and a layer whose state "
            "moves with each call; give it chunks=1"
        )
    if verdict:
        layer.observations.independent.add(modes)


def _verdict(branch: Branch, ctx: StepContext, sizes: Sizes, unfit: bool) -> bool | None:
    """Return the trial's verdict, or `unfit` if the branch takes no such shape or is about to fail anyway."""
    if ctx.autocast.enabled:  # its rounding would hide a small difference
        widened = branch._replace(dtype=torch.promote_types(branch.dtype, torch.float32))
        with suppress(RuntimeError, ValueError), torch.autocast(ctx.device.type, enabled=False):
            return _ChunkTrial(widened, ctx, sizes).verdict()
    with suppress(RuntimeError, ValueError):
        return _ChunkTrial(branch, ctx, sizes).verdict()
    return unfit


class _ChunkTrial:
    def __init__(self, branch: Branch, ctx: StepContext, sizes: Sizes) -> None:
        self._layer, self._format, self._stream, self._dtype, self._dim = branch
        self._ctx = ctx
        self._state = State(branch.layer.contents(ctx), branch.layer.observations, examine=True)
        first, second = sizes
        self._parts = slice(0, first), slice(first, first + second)
        self._both = slice(0, first + second)
        self._drew = False

    def verdict(self) -> bool | None:
        """Say whether the chunks are independent. Return None if the outputs show nothing, being all 0."""
        together = self._run([self._both])
        if not together[0].any() or together[0].equal(together[1]):
            return None
        if not self._drew:
            return self._close(together, self._run(self._parts))
        # Random numbers depend on the shape. So keep that, and see whether a chunk feels a change in the
        # other.
        unmoved = [self._run([self._both], spoilt=part)[1 - index] for index, part in enumerate(self._parts)]
        if not self._close(together, unmoved[::-1]):
            return False
        self._drew = False
        together = self._run([self._both], training=False)
        return self._drew or self._close(together, self._run(self._parts, training=False))

    def _close(self, expected: list[Tensor], found: list[Tensor]) -> bool:
        """Other shapes take other kernels, which round otherwise."""
        coarse = torch.is_autocast_enabled(self._ctx.device.type) or self._dtype.itemsize < 4
        tolerance = 5e-2 if coarse else 1e-4 if self._stream.is_cpu else 5e-3
        return all(distance(a, b) <= tolerance for a, b in zip(expected, found, strict=True))

    def _run(
        self, parts: Sequence[slice], spoilt: slice | None = None, training: bool = True
    ) -> list[Tensor]:
        """Run the branch on the parts in turn, and project each chunk of the outputs."""
        with self._state.restored(), extras.part(0):
            generators = [*self._ctx.generators, *self._state.generators]
            random = RandomState(generators)
            # The flags are set directly, since `eval()` may do more, such as merging a LoRA into its weight.
            modules = self._layer.module.modules()
            quiet = [m for m in modules if m.training and (not training or isinstance(m, nn.RReLU))]
            try:
                for module in quiet:  # how many numbers RReLU draws depends on its input
                    module.training = False
                found = [chunk for part in parts for chunk in self._output(part, spoilt)]
                self._drew |= bool(random.moved(generators))
            finally:
                random.restore()
                for module in quiet:
                    module.training = True
        return found

    def _output(self, part: slice, spoilt: slice | None) -> list[Tensor]:
        layer, dim = self._layer, self._dim
        x = self._format.decode(self._stream.narrow(dim, part.start, part.stop - part.start), self._dtype)
        if spoilt:
            x.narrow(dim, spoilt.start, spoilt.stop - spoilt.start).mul_(-0.5).add_(x.std())
        side = self._ctx.side_inputs(layer.side_names)
        side = tree.rows(side, part, len(self._stream)) if dim == 0 else side
        output = layer.call(layer.module, x, tree.map_tensors(side, Tensor.clone))
        if not isinstance(output, Tensor) or output.shape != x.shape:
            raise ValueError
        return [projection(chunk) for chunk in output.split(self._parts[0].stop, dim)]
