"""Measures the layers on all ranks at once, so that they compete for the machine as they will in a step."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from revpipe.distributed.mesh import Mesh
from revpipe.errors import is_out_of_memory
from revpipe.layers.activation import Activation
from revpipe.layers.audit import Audit
from revpipe.layers.closures import Variables
from revpipe.layers.context import Autocast, StepContext
from revpipe.layers.graph import Graph
from revpipe.layers.layer import Layer
from revpipe.layers.random_state import random_state_kept
from revpipe.layers.snapshot import Snapshots
from revpipe.measure.memory import release_cache
from revpipe.plan.costs import (
    CHECKPOINT,
    CHUNKS,
    KEEPING_STRATEGIES,
    OFFLOAD,
    REVERSE,
    STORE,
    UNCHUNKED,
    LayerCosts,
)
from revpipe.plan.losses import MeasuredLoss
from revpipe.plan.probe import Microbatch, Probe
from revpipe.plan.request import Request
from revpipe.plan.sample import Sample
from revpipe.plan.sizes import Sizes, sizes_to_time, without_outliers
from revpipe.policies.registry import measured_as, uniform
from revpipe.runtime.loss.criteria import Weighting
from revpipe.runtime.loss.objective import Objective

_ROUNDS = 5
_SECONDS = 5.0  # for timing several sizes of microbatch, in fewer rounds if need be


def strategies_to_measure(
    layers: Sequence[Layer], request: Request, chunked: bool, on_gpu: bool
) -> list[int]:
    """Return those that the request leaves open. With `chunked`, the plan may run branches in chunks."""
    if request.activations != "auto":
        own = UNCHUNKED[measured_as(uniform(layers, request.activations)[0])]
        return sorted({STORE, own, CHECKPOINT if own == OFFLOAD else own})  # which shows what is offloaded
    in_chunks = np.flatnonzero(CHUNKS > 1) if chunked and request.microbatches is None else ()
    return sorted({REVERSE, *KEEPING_STRATEGIES, *in_chunks} - ({OFFLOAD} if not on_gpu else set()))


class GradientsSetAside(Audit):
    """It sets aside the gradient of every leaf that a run leads to, before backward can add to it."""

    def __init__(self) -> None:
        super().__init__()
        self._earlier = WeakIdKeyDictionary()  # the layers' copies must not stay alive

    def set_aside(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor not in self._earlier:
                self._earlier[tensor], tensor.grad = tensor.grad, None

    def note(self, layer: str, graph: Graph, first_node: int) -> None:
        self.set_aside(self.leaves_of(graph, first_node))

    def put_back(self) -> None:
        for tensor, grad in self._earlier.items():
            tensor.grad = grad


class Measuring:
    """Every rank makes the same calls, and has the same `sizes` after each."""

    def __init__(
        self,
        mesh: Mesh,
        probe: Probe,
        objective: Objective,
        whole_batch: Weighting | None,
        sample: Sample,
        progress: Callable[[str], object],
    ) -> None:
        self._mesh, self._probe, self._objective, self._sample = mesh, probe, objective, sample
        self._progress, self._autocast = progress, Autocast.for_layers(mesh.device)
        self.sizes, self.largest_size = Sizes(), sample.size  # no larger microbatch can be run
        self._loss = MeasuredLoss(objective, whole_batch, mesh.device)

    def rehearse(self, finds_tiles: bool) -> tuple[str, ...]:
        """Run each layer once, to learn what has to cross each cut, and what could be tiled."""
        self._progress("rehearsing")
        size = self._sample.size if self._sample.ready_made else min(self._sample.size, 2)
        with self._without_trace() as gradients:
            found = self._probe.rehearse(self._microbatch(size), gradients, finds_tiles)
        return self._mesh.control.gather(found)[0]

    def measure_sample_size(self) -> None:
        self._measure_time_and_memory([self._sample.size], _ROUNDS)

    def measure_all_sizes(self, budget: float) -> None:
        """Measure several sizes. Two small ones come first, whose memory shows how large one may be."""
        try:
            self.measure_memory(1)
        except Exception:  # as BatchNorm raises
            if self.largest_size == 1:
                raise
            self.measure_memory(2)
        smallest = min(self.sizes.metered)
        second, began = (
            min(2 * smallest, self.largest_size),
            time.perf_counter(),
        )  # the first has compiled kernels
        with self._within_memory(smallest):
            self.measure_memory(second)
        # That ran every case twice.
        pace = max(*self._mesh.control.gather(time.perf_counter() - began), 1e-6) / second / 2
        while not self.sizes.timed:
            largest = max(
                self.sizes.largest_within(budget, self.largest_size), min(2 * smallest, self.largest_size)
            )
            chosen = sizes_to_time(smallest, largest)
            with self._within_memory(max(largest // 2, smallest)):
                self._measure_time_and_memory(
                    chosen, min(max(math.floor(_SECONDS / pace / sum(chosen)), 2), _ROUNDS)
                )

    @contextmanager
    def _within_memory(self, smaller: int) -> Iterator[None]:
        """If the device turns out too small, no microbatch will be larger than `smaller`."""
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error) or smaller >= self.largest_size:
                raise
            self.largest_size = smaller

    def measure_memory(self, size: int) -> None:
        """Measure the memory at that size, unless it is known."""
        if size not in self.sizes.metered:
            self.sizes.metered |= self._measure([size], 0)

    def _measure_time_and_memory(self, sizes: list[int], rounds: int) -> None:
        self.sizes.timed = without_outliers(self._measure(sizes, rounds))
        self.sizes.metered |= self.sizes.timed

    @contextmanager
    def _without_trace(self) -> Iterator[GradientsSetAside]:
        mesh = self._mesh
        with (
            mesh.control.together(),
            random_state_kept(mesh.device),
            left_as_found(self._probe.model.layers, self._objective) as gradients,
            torch.inference_mode(False),
            torch.autocast(mesh.device.type, enabled=False, cache_enabled=False),
        ):
            yield gradients

    def waiting_bytes(self, budget: float) -> int:
        """Return what a loss that waits adds to the last rank's memory. Call this after the layers' turn."""
        with self._without_trace(), self._autocast.applied():
            own = self._loss.waiting_bytes(self._sample, budget)
        return max(self._mesh.gather(own))

    def _measure(self, sizes: list[int], rounds: int) -> dict[int, LayerCosts]:
        mesh = self._mesh
        self._progress(f"measuring microbatches of {', '.join(map(str, sizes))}")
        with self._without_trace() as gradients:
            try:
                own = self._probe.measure(list(map(self._microbatch, sizes)), rounds, gradients)
            finally:
                release_cache(mesh.device)
        found = {}
        for size, costs in zip(sizes, own, strict=True):
            tables, usable = zip(*mesh.control.gather((costs.table, costs.usable)), strict=True)
            found[size] = replace(costs, table=np.mean(tables, axis=0), usable=np.all(usable, axis=0))
        return found

    def _microbatch(self, size: int) -> Microbatch:
        sample, device = self._sample.cut_to(size), self._mesh.device
        criterion = self._loss.criterion(sample)
        local = frozenset(sample.side)
        ctx = StepContext(
            device, self._autocast, sample.side, (0, 0, 0, 0), criterion=criterion, local_side=local
        )
        return Microbatch(size, Activation.of(sample.inputs).to(device), ctx)


@contextmanager
def left_as_found(layers: Sequence[Layer], objective: Objective) -> Iterator[GradientsSetAside]:
    """Put back the gradients, the model's state, and the state that the loss names or holds.

    Measuring runs the real loss, and a closure in it or in a layer may reach real tensors.
    """
    model, loss = nn.ModuleList(layer.whole() for layer in layers), Variables(objective.loss_fn)
    gradients = GradientsSetAside()
    try:
        gradients.set_aside([*model.parameters(), *loss.modules().parameters()])
        gradients.set_aside(item for item in loss.reached() if isinstance(item, Tensor) and item.is_leaf)
        with Snapshots(model, objective.loss_fn).undone():
            yield gradients
    finally:
        gradients.put_back()
