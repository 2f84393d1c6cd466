"""The reversible modules that users build models from."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from revpipe import _torch
from revpipe.choices import ACTIVATIONS, choose, count
from revpipe.errors import ConfigError, StreamError
from revpipe.layers import extras
from revpipe.layers.context import Autocast, StepContext
from revpipe.layers.coupling import Coupling, FirstCoupling, check_stream_input
from revpipe.layers.observations import Observations
from revpipe.layers.side import call, check_named, side_names, taken
from revpipe.layers.snapshot import Snapshots
from revpipe.policies.standalone import StandalonePass
from revpipe.streams.formats import ExactStream, StreamFormat
from revpipe.streams.grid import MOST_TRIES, NO_GRID, USUAL_BITS


class ReversibleBlock(nn.Module):
    """`y1 = x1 + f(x2)`, `y2 = x2 + g(y1)`, whose input can be computed from its output.

    It keeps its two branches as `f` and `g`. Called on its own, it works in plain floats.

    Example:
        >>> block = ReversibleBlock(nn.Linear(8, 8), nn.Linear(8, 8))
        >>> x1, x2 = block.inverse(*block(torch.randn(2, 8), torch.randn(2, 8)))

    Args:
        f: A module that keeps its input's shape and has no skip connection of its own.
        g: Another such module.
        chunks: In a ReversibleSequence, run each branch on this many slices in turn, which shrinks the
            memory of a rerun. One number, or one each for `f` and `g`. It suits only branches that treat
            the slices independently, which the first run tests. Along the batch, that is any branch without
            BatchNorm. Along the tokens, it is a position-wise branch such as an MLP.
        chunk_dim: The dimension that is sliced. Side inputs are sliced too, but only if it is 0.

    Raises:
        ConfigError: If `f` or `g` is not a module, or `chunks` is not a positive whole number.
    """

    stream_arguments = frozenset({"x2"})  # not a side input

    def __init__(
        self, f: nn.Module, g: nn.Module, *, chunks: int | tuple[int, int] = 1, chunk_dim: int = 0
    ) -> None:
        super().__init__()
        for name, module in (("f", f), ("g", g)):
            if not isinstance(module, nn.Module):
                raise ConfigError(f"{name} must be an nn.Module, not a {type(module).__name__}")
        self.f, self.g = f, g
        of_f, of_g = chunks if isinstance(chunks, tuple | list) else (chunks, chunks)
        self.chunks = (count("chunks", of_f), count("chunks", of_g))
        self.chunk_dim = chunk_dim

    def forward(self, x1: Tensor, x2: Tensor, **side: Any) -> tuple[Tensor, Tensor]:
        """Run the block in plain floats and plain autograd. A ReversibleSequence runs the branches itself."""
        y1 = x1 + call(self.f, x2, taken(self.f, side))
        return y1, x2 + call(self.g, y1, taken(self.g, side))

    def inverse(self, y1: Tensor, y2: Tensor, **side: Any) -> tuple[Tensor, Tensor]:
        """Return the inputs that gave these outputs, up to the rounding of floats."""
        x2 = y2 - call(self.g, y1, taken(self.g, side))
        return y1 - call(self.f, x2, taken(self.f, side)), x2


class ReversibleSequence(nn.Module):
    """Copies its input into two streams, runs the blocks, and joins the streams.

    It is an ordinary module whose memory does not grow with its depth, and a Pipeline can cut it between any
    two branches. Keyword arguments of a call go to the branches whose `forward` names them. After a backward
    pass, `drift` is the largest relative error of a rebuilt float stream.

    Example:
        >>> blocks = [ReversibleBlock(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(4)]
        >>> ReversibleSequence(blocks)(torch.randn(2, 8)).shape
        torch.Size([2, 16])

    Args:
        blocks: One or more ReversibleBlocks.
        stream: The streams' format: `exact` (int32 fixed point), `fp64`, `fp32`, `bf16` or `fp16`.
        activations: What backward works from, as for a Pipeline. On the exact stream all policies give the
            same bits. Outside a Pipeline, `restart` and `reverse-stage` are the same as `reverse`, and
            `create_graph=True` needs `store`.
        dim: The dimension along which the two streams are joined.
        fraction_bits: The exact stream's *grid*. With k bits it has steps of 2^−k and holds ±2^(31−k). A
            number stays fixed. With `auto`, k begins at 16, and stays there while each branch's largest value
            lies between 1/64 and 8,192. Beyond that it moves between calls, and a call that overflowed or
            rounded by more than 0.1% is repeated on a better grid. The grid is the same on any cut, and
            checkpoints keep it.

    Raises:
        ConfigError: For a bad argument. When called, for a branch that changes its input's shape or mixes its
            chunks, and under `torch.func` transforms or forward-mode AD. `functional_call` works.
        StreamError: When called, if a branch gives NaN or values that the exact stream cannot hold. In
            backward, if a branch gives other bits when it is rerun, or its weights changed since forward.

            Even `auto` cannot hold the values in two cases. If one branch's are over a million times
            another's, use `stream="fp64"`. If they overflow at once in a Pipeline's step that adds to earlier
            gradients, the grid has been moved, so make the steps since `zero_grad` again. The `revpipe`
            command does that by itself.

    Note:
        Outside a Pipeline, a rerun has the choice of kernels that its forward pass had, such as that of
        `sdpa_kernel`. Under `cudnn.benchmark`, the branches' forward convolutions use cuDNN's deterministic
        choice, since a timed one can differ between the two runs. If you have also asked torch for
        deterministic kernels, a convolution of the same shape outside the sequence can still pass on its
        timed choice, and the rerun is then refused.
    """

    grid_bits = USUAL_BITS  # where `auto` stands, for calls of the sequence itself

    def __init__(
        self,
        blocks: Iterable[ReversibleBlock],
        *,
        stream: str = "exact",
        activations: str = "reverse",
        dim: int = -1,
        fraction_bits: int | str = "auto",
    ) -> None:
        super().__init__()
        listed = list(blocks)
        if not listed:
            raise ConfigError("a ReversibleSequence needs at least one block")
        for index, block in enumerate(listed):
            if not isinstance(block, ReversibleBlock):
                raise ConfigError(f"block {index} is a {type(block).__name__}, not a ReversibleBlock")
        self.blocks = nn.ModuleList(listed)
        self.stream = StreamFormat.named(stream, fraction_bits).name
        self.fraction_bits = fraction_bits
        self.activations = choose("activations", activations, ACTIVATIONS)
        self.dim = dim
        self.drift = 0.0
        self._observations: tuple[Observations, ...] = ()
        self._snapshots = (Snapshots(self.blocks),)  # in a tuple, since it is no part of the module's state

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {name: value for name, value in state.items() if name not in ("_observations", "_snapshots")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._observations, self._snapshots = (), (Snapshots(self.blocks),)

    def __len__(self) -> int:
        return len(self.blocks)

    def __iter__(self) -> Iterator[ReversibleBlock]:
        return iter(self.blocks)  # type: ignore[arg-type]

    def __getitem__(self, index: int) -> ReversibleBlock:
        return self.blocks[index]  # type: ignore[return-value]

    def couplings(self, prefix: str = "", first_index: int = 0, bits: int = USUAL_BITS) -> list[Coupling]:
        """Return a layer for each branch. `bits` is where a grid that follows its values begins."""
        stream = StreamFormat.named(self.stream, self.fraction_bits, bits)
        layers: list[Coupling] = []
        for number, block in enumerate(self):
            for letter, module, chunks in zip("fg", (block.f, block.g), block.chunks, strict=True):
                if layers:
                    layers[-1].decodes_ahead = layers[-1].chunks == chunks == 1
                kind, name = Coupling if layers else FirstCoupling, f"{prefix}blocks.{number}.{letter}"
                layers.append(kind(first_index + len(layers), name, module, stream, chunks, block.chunk_dim))
        return layers

    @torch.compiler.disable  # branches may be compiled, but the code that reruns them cannot
    def forward(self, x: Tensor, **side: Any) -> Tensor:
        if side:
            check_named(side, side_names(self))
        device = check_stream_input(x, "a ReversibleSequence").device
        if _torch.within_transform():
            raise ConfigError(
                "a ReversibleSequence does not run under torch.func or forward-mode AD; use torch.autograd, "
                "or call its blocks yourself, which are plain modules"
            )
        # A lazy module builds itself in its first run, which a rerun could not repeat.
        lazy = any(isinstance(m, LazyModuleMixin) and m.has_uninitialized_params() for m in self.modules())
        policy = self.activations if torch.is_grad_enabled() and not lazy else "store"
        snapshot, retract = self._snapshots[0].take(device), extras.retraction()
        for _ in range(MOST_TRIES):
            ctx = StepContext(device, Autocast.for_layers(device), side, None, local_side=frozenset(side))
            run = StandalonePass(policy, ctx, lambda drift: setattr(self, "drift", drift))
            with ctx.autocast.applied():
                layers = self._own_layers()
                run.begin(layers[0], x)
                for layer in layers:
                    run.advance(layer, ctx)
                stream, is_good = run.check()
                if isinstance(stream, ExactStream) and stream != layers[0].stream:
                    self.grid_bits = stream.fraction_bits
                if is_good:
                    self._snapshots[0].learn(snapshot)
                    return run.end(self.dim)
            snapshot.restore()
            retract()
        raise StreamError(NO_GRID)

    def _own_layers(self) -> list[Coupling]:
        layers = self.couplings(bits=self.grid_bits)
        if len(self._observations) != len(layers):
            self._observations = tuple(layer.observations for layer in layers)
        for layer, observations in zip(layers, self._observations, strict=True):
            layer.observations = observations
        return layers

    def extra_repr(self) -> str:
        return f"stream={self.stream!r}, activations={self.activations!r}, dim={self.dim}"


def sequences_within(module: nn.Module) -> list[ReversibleSequence]:
    """Return the sequences inside a layer's own module, which a pipeline can neither cut nor run."""
    return [inner for inner in module.modules() if isinstance(inner, ReversibleSequence)]
