"""Measures a language model for GPUs that this machine does not have, and that it could never hold.

One block of each kind runs hollow (`measure/hollow.py`), at its real width and if possible its real length.
Beyond that length, each cost is extrapolated from three shorter ones.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from revpipe import _torch, tree
from revpipe.cutting.model import Copy
from revpipe.errors import is_out_of_memory
from revpipe.measure.hollow import Hollow, untouched_zeros
from revpipe.plan.costs import BYTES, CHECKPOINT, FIELDS, HELD, OFFLOAD, SECONDS, LayerCosts
from revpipe.plan.measuring import Measuring
from revpipe.plan.probe import LEAST_FOR_COPIES, Microbatch, Probe
from revpipe.plan.sample import Sample

LONGEST = 2**15  # tokens. A mask is really computed, and takes a byte for each pair of them
_REHEARSED, _SHORTEST = 256, 1024
_CURVED = 0.03  # of a cost. A smaller bend in it is a change of the largest term, and no square one


@dataclass
class Gpus:
    """The devices to plan for, and the context. Planning notes the `lengths` that it has measured."""

    tokens: int
    flops: float
    host_bytes: int = 0  # that each rank may offload to
    lengths: tuple[int, ...] = ()

    def explanation(self) -> tuple[str, ...]:
        *shorter, longest = (f"{length:,}" for length in self.lengths)
        lines = [
            "memory is that of one block of each kind at its real width, run here without its arithmetic, "
            + (
                f"at {', '.join(shorter)} and {longest} tokens, and extrapolated to {self.tokens:,}"
                if shorter
                else f"at all {longest} tokens"
            ),
            f"seconds are counted work at an assumed {self.flops / 1e12:g} TFLOP/s; nothing was timed",
        ]
        offloading = "offloading is modelled" + (
            "" if self.host_bytes else ", and chosen only with --host-memory"
        )
        return (*lines, f"{offloading}; the GPU's own needs, such as NCCL's buffers, come on top")


class _Passed(dict[Any, bool]):
    """The verdicts of trials that every module passes."""

    def __contains__(self, key: object) -> bool:
        return True

    def __missing__(self, key: object) -> bool:
        return True


class _HollowProbe(Probe):
    def _give_values(self, copy: Copy, device: torch.device) -> None:
        for _, tensor in copy.layer.named_tensors():
            if tensor.is_meta:
                _torch.swap_contents(tensor, untouched_zeros(tensor).requires_grad_(tensor.requires_grad))
        # A trial computes at the real width. Whoever has named the layer's tiles has vouched for them.
        copy.layer.observations.tileable = _Passed()


class HollowLayers(Measuring):
    """It measures any model's layers hollow, at the size of the sample."""

    def __init__(self, flops: float, offloads: bool, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._hollow, self._offloads = Hollow(flops), offloads
        self._probe = replace(
            _HollowProbe(**vars(self._probe)), stopwatch=self._hollow.stopwatch, checks=False
        )

    def _microbatch(self, size: int) -> Microbatch:
        microbatch = super()._microbatch(size)
        return microbatch._replace(ctx=replace(microbatch.ctx, is_for_gpu=True))

    def _measure(self, sizes: list[int], rounds: int) -> dict[int, LayerCosts]:
        with self._hollow:
            found = super()._measure(sizes, min(rounds, 1))
        return {size: self._offloading(costs) for size, costs in found.items()}

    def _offloading(self, costs: LayerCosts) -> LayerCosts:
        """A CPU cannot offload. So an offloaded block is taken for a checkpoint that holds nothing."""
        table, usable = costs.table.copy(), costs.usable.copy()
        is_block = [layer.runs_module for layer in costs.layers]
        table[:, OFFLOAD] = table[:, CHECKPOINT]
        table[:, OFFLOAD, : len(SECONDS)] *= LEAST_FOR_COPIES
        table[is_block, OFFLOAD, HELD] = 0
        usable[:, OFFLOAD] = self._offloads
        return replace(costs, table=table, usable=usable)


class HollowMeasuring(HollowLayers):
    """It measures a language model, at shorter lengths if its context is too long."""

    def __init__(self, gpus: Gpus, *arguments: Any) -> None:
        super().__init__(gpus.flops, bool(gpus.host_bytes), *arguments)
        self._gpus, self._whole = gpus, self._sample

    def _shortened(self, length: int) -> Sample:
        def cut(tensor: Tensor) -> Tensor:
            return tensor[:, :length].clone()

        return replace(self._whole, inputs=tree.map_tensors(self._whole.inputs, cut))

    def rehearse(self, finds_tiles: bool) -> tuple[str, ...]:
        self._sample = self._shortened(_REHEARSED)
        with self._hollow:
            return super().rehearse(finds_tiles)

    def _measure(self, sizes: list[int], rounds: int) -> dict[int, LayerCosts]:
        tokens = self._gpus.tokens
        longest = min(tokens, max(self._gpus.lengths, default=LONGEST))
        while True:
            lengths = (tokens,) if longest == tokens else (longest // 4, longest // 2, longest)
            try:
                found = [self._at(length, sizes, rounds) for length in reversed(lengths)][::-1]
                break
            except (
                Exception
            ) as error:  # the system refuses a single tensor that is larger than all its memory
                if not is_out_of_memory(error) or longest < 2 * _SHORTEST:
                    raise
                longest //= 2
        self._gpus.lengths = lengths
        return {size: _extrapolated([own[size] for own in found], lengths, tokens) for size in sizes}

    def _at(self, length: int, sizes: list[int], rounds: int) -> dict[int, LayerCosts]:
        self._sample = self._shortened(length)
        return super()._measure(sizes, rounds)


def _extrapolated(measured: list[LayerCosts], lengths: tuple[int, ...], tokens: int) -> LayerCosts:
    if len(measured) == 1:
        return measured[0]
    short, middle, long = lengths

    def at_tokens(name: str) -> np.ndarray:
        first, second, third = (getattr(costs, name).astype(float) for costs in measured)
        slope = (third - second) / (long - middle)
        bend = (slope - (second - first) / (middle - short)) / (long - short)
        is_curved = bend * long**2 > _CURVED * third
        if name == "table":  # counted work is an exact polynomial
            is_curved |= np.arange(len(FIELDS)) < len(SECONDS)
        square = np.maximum(bend, 0) * is_curved * (tokens - middle)
        return third + (np.maximum(slope, 0) + square) * (tokens - long)  # type: ignore[no-any-return]

    figures: dict[str, Any] = {name: at_tokens(name) for name in ("table", *BYTES)}
    return replace(measured[-1], **figures)
