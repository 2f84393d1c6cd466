"""The reversible modules that users build models from."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from revpipe.choices import ACTIVATIONS, choose, count
from revpipe.errors import ConfigError
from revpipe.reversible.branch import Branch, check_stream_input
from revpipe.reversible.side import call, check_named, side_names, taken
from revpipe.reversible.stream import Stream
from revpipe.reversible.tape import Tape


class ReversibleBlock(nn.Module):
    """`y1 = x1 + f(x2)`, `y2 = x2 + g(y1)`, for any two modules that keep their input's shape.

    `chunks` runs `f` and `g` on that many slices of `chunk_dim` in turn (one number, or one for each),
    which shrinks the memory of a rebuild. It suits only branches that treat those slices independently.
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
        """The block in plain floats and plain autograd. A ReversibleSequence runs the branches itself."""
        y1 = x1 + call(self.f, x2, taken(self.f, side))
        return y1, x2 + call(self.g, y1, taken(self.g, side))

    def inverse(self, y1: Tensor, y2: Tensor, **side: Any) -> tuple[Tensor, Tensor]:
        x2 = y2 - call(self.g, y1, taken(self.g, side))
        return y1 - call(self.f, x2, taken(self.f, side)), x2


class ReversibleSequence(nn.Module):
    """Copies its input into two streams, runs the blocks, and joins the streams along `dim`.

    `stream` is the streams' format: `exact` (int32 with `fraction_bits` bits behind the point), `fp64`,
    `fp32`, `bf16` or `fp16`. `activations` says what backward works from: `store`, `checkpoint` or
    `reverse`. After a backward, `drift` is the largest relative error of a rebuilt float stream.
    """

    def __init__(
        self,
        blocks: Iterable[ReversibleBlock],
        *,
        stream: str = "exact",
        activations: str = "reverse",
        dim: int = -1,
        fraction_bits: int = 16,
    ) -> None:
        super().__init__()
        listed = list(blocks)
        if not listed:
            raise ConfigError("a ReversibleSequence needs at least one block")
        for index, block in enumerate(listed):
            if not isinstance(block, ReversibleBlock):
                raise ConfigError(f"block {index} is a {type(block).__name__}, not a ReversibleBlock")
        self.blocks = nn.ModuleList(listed)
        self.stream = Stream.named(stream, fraction_bits).name
        self.fraction_bits = fraction_bits
        self.activations = choose("activations", activations, ACTIVATIONS)
        self.dim = dim
        self.drift = 0.0

    def __len__(self) -> int:
        return len(self.blocks)

    def __iter__(self) -> Iterator[ReversibleBlock]:
        return iter(self.blocks)  # type: ignore[arg-type]

    def __getitem__(self, index: int) -> ReversibleBlock:
        return self.blocks[index]  # type: ignore[return-value]

    def branches(self, prefix: str = "") -> list[Branch]:
        return [
            Branch(module, f"{prefix}blocks.{index}.{name}", chunks, block.chunk_dim)
            for index, block in enumerate(self)
            for name, module, chunks in zip("fg", (block.f, block.g), block.chunks, strict=True)
        ]

    @torch.compiler.disable  # branches may be compiled, but the tape that reruns them cannot
    def forward(self, x: Tensor, **side: Any) -> Tensor:
        if side:
            check_named(side, side_names(self))
        tape = Tape(
            self.branches(),
            Stream.named(self.stream, self.fraction_bits),
            choose("activations", self.activations, ACTIVATIONS),
            lambda drift: setattr(self, "drift", drift),
        )
        return tape.forward(check_stream_input(x, "a ReversibleSequence"), side, self.dim)

    def extra_repr(self) -> str:
        return f"stream={self.stream!r}, activations={self.activations!r}, dim={self.dim}"
