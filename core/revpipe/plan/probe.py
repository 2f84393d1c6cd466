"""Measures layers on a real microbatch, each as a stage of its own.

Copies of the layers are measured, one at a time, so the model is untouched and need not fit. Layers
that look alike and get inputs of one shape are measured once.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import nn

from revpipe.choices import ACTIVATIONS
from revpipe.cutting.layers import layers_of
from revpipe.cutting.materialize import materialize
from revpipe.cutting.weights import usages
from revpipe.distributed.mesh import Mesh
from revpipe.distributed.transport import Transport
from revpipe.layers.activation import Activation, Gradient, GradientLayout, spec_of
from revpipe.layers.contents import Contents
from revpipe.layers.context import StepContext
from revpipe.layers.graph import Deferred
from revpipe.layers.habits import Habits
from revpipe.layers.layer import Layer
from revpipe.measure.memory import Meter
from revpipe.measure.timing import now, seconds
from revpipe.plan.costs import LayerCosts
from revpipe.runtime.replay.stage import make_stage
from revpipe.runtime.stage import Stage
from revpipe.schedule.simulator import Link

_REPEATS = 5
_PHASES = ("input", "forward", "held", "gradient", "backward", "pinned", "weights")


def measure_layers(layers: Sequence[Layer], x: Activation, ctx: StepContext, compile: bool) -> LayerCosts:
    known: dict[str, tuple[np.ndarray, Activation]] = {}
    rows, outputs, gradients = [], [], []
    host = layers[0].host
    twins = layers_of(_without_values(host.model), host.blocks) if host else layers
    for layer, twin in zip(layers, twins, strict=True):
        trainable = [parameter.requires_grad for parameter in layer.module.parameters()]
        likeness = repr((layer.module, layer.settings(), trainable, spec_of(x.tensors), x.needs_grad))
        if host or likeness not in known:
            with (
                _lent(layer, twin, ctx.device) if host else nullcontext(_copied(layer, ctx.device))
            ) as copied:
                copied = copied.compiled() if compile else copied
                if likeness not in known:
                    known[likeness] = _measure(copied, x, ctx)
                row = known[likeness][0]
                if host:  # its output also tells how far forward has come
                    known[likeness] = row, _stage(copied, "store").forward(x.clone(), ctx)[0]
        row, x = known[likeness]
        rows.append(row)
        outputs.append(sum(tensor.nbytes for tensor in x.tensors))
        layout = GradientLayout.answering(x, with_streams=False)
        gradients.append(sum(np.prod(shape) * dtype.itemsize for shape, dtype in layout.gradients))

    shared = np.zeros(len(layers))
    sizes = {name: p.nbytes for layer in layers for name, p in layer.named_parameters() if p.requires_grad}
    for usage in usages(layers):
        if len(usage.layers) > 1:
            shared[list(usage.layers)] += sizes.get(usage.name, 0)
    invertible = np.array([layer.invertible for layer in layers])
    return LayerCosts(np.stack(rows), invertible, np.array(outputs), np.array(gradients), shared)


def _duplicate(module: nn.Module, replaced: dict[int, Any] | None = None) -> nn.Module:
    """A deep copy, though it may hold computed tensors, as under `weight_norm`, or a lock or a file."""
    memo: dict[int, Any] = {id(held.tensor): held.tensor.detach() for held in Contents(module).computed}
    memo |= replaced or {}
    try:
        return copy.deepcopy(module, dict(memo))
    except (TypeError, RuntimeError):
        for item in (
            item for inner in module.modules() for key, item in vars(inner).items() if key != "_modules"
        ):
            try:
                copy.deepcopy(item, dict(memo))
            except (TypeError, RuntimeError):
                memo[id(item)] = item
        return copy.deepcopy(module, memo)


def _copied(layer: Layer, device: torch.device) -> Layer:
    layer = replace(layer, module=_duplicate(layer.module), habits=Habits())
    materialize([layer], device, seed=0)
    return layer


def _without_values(model: nn.Module) -> nn.Module:
    """A copy whose forward the probe may run. Its parameters take no memory."""
    return _duplicate(
        model, {id(p): nn.Parameter(p.detach().to("meta"), p.requires_grad) for p in model.parameters()}
    )


@contextmanager
def _lent(layer: Layer, twin: Layer, device: torch.device) -> Iterator[Layer]:
    """`twin`, a layer of such a copy, with its own copy of the layer's parameters for a while."""
    modules = list(zip(layer.whole().modules(), twin.whole().modules(), strict=True))
    blank, memo = [dict(own._parameters) for _, own in modules], {}  # type: ignore[var-annotated]
    for theirs, own in modules:
        own._parameters.update(copy.deepcopy(dict(theirs._parameters), memo))
    materialize([twin], device, seed=0)
    yield replace(twin)  # it remembers its tensors
    for (_, own), parameters in zip(modules, blank, strict=True):
        own._parameters.update(parameters)


def _stage(layer: Layer, mode: str) -> Stage:
    return make_stage([layer], [mode], after_inverted=False)


def _cycle(
    stage: Stage,
    inputs: list[Activation],
    output: Activation,
    ctx: StepContext,
    split: bool,
    mark: Callable[[], None],
) -> None:
    """One forward and backward, on the input that it takes out of `inputs`. `mark` ends each of _PHASES."""
    mark()
    result, tape = stage.forward(inputs.pop(), ctx)
    mark()
    del result
    mark()
    layout = GradientLayout.answering(output, stage.needs_output)
    tensors = [torch.full(shape, 1e-3, dtype=dtype, device=ctx.device) for shape, dtype in layout.gradients]
    gradient = Gradient(
        layout.unpack(tensors), [state.clone() for state in output.tensors[: len(layout.streams)]]
    )
    deferred: Deferred = []
    del tensors
    mark()
    gradient = stage.backward(tape, gradient, deferred if split else None)
    mark()
    del gradient
    mark()
    while deferred:
        deferred.pop(0)()
    mark()


def _measure(layer: Layer, given: Activation, ctx: StepContext) -> tuple[np.ndarray, Activation]:
    """The layer's FIELDS for each mode, and its output."""
    stages = {mode: _stage(layer, mode) for mode in ACTIVATIONS}
    output = stages["store"].forward(given.clone(), ctx)[0]
    cases = [(mode, split) for mode in ACTIVATIONS for split in (False, True)]

    def cycle(mode: str, split: bool, mark: Callable[[], None]) -> None:
        # The first layer's input is the caller's memory.
        _cycle(
            stages[mode], [given.clone() if layer.index else given.to(ctx.device)], output, ctx, split, mark
        )

    times: dict[tuple[str, bool], list[np.ndarray]] = {case: [] for case in cases}
    for _ in range(1 + _REPEATS):  # modes take turns, so that noise falls on all alike
        for case in cases:
            clock: list[float] = []
            cycle(*case, lambda clock=clock: clock.append(now(ctx.device)))  # type: ignore[misc]
            times[case].append(np.diff(clock, prepend=clock[0]))
    ctx.records.clear()
    with Meter(ctx.device) as meter:
        for case in cases:
            cycle(*case, meter.mark)
        ctx.records.clear()

    readings = iter(meter.readings)
    memory = {case: {phase: next(readings) for phase in _PHASES} for case in cases}
    time = {case: dict(zip(_PHASES, np.median(times[case][1:], axis=0), strict=True)) for case in cases}
    rows = []
    for mode in ACTIVATIONS:
        whole, parts = (mode, False), (mode, True)
        forward = (time[whole]["forward"] + time[parts]["forward"]) / 2
        rows.append(
            [
                *(forward, time[whole]["backward"], time[parts]["backward"], time[parts]["weights"]),
                *(memory[whole]["forward"].peak, memory[whole]["backward"].peak),
                *(memory[parts]["backward"].peak, memory[parts]["weights"].peak),
                *(memory[whole]["held"].level, memory[parts]["pinned"].level),
            ]
        )
    return np.array(rows), output


def measure_link(mesh: Mesh, transport: Transport, size: int) -> Link:
    """Times round trips between a replica's first two ranks, with tiny and with real messages."""

    def round_trip(size: int) -> None:
        for sender in (0, 1):
            if mesh.pp_rank == sender:
                transport.wait(transport.send([payload[:size]], 1 - sender))
            elif mesh.pp_rank < 2:
                transport.arrived(transport.receive([((size,), torch.uint8)], sender))

    if mesh.pp_size == 1:
        return Link()
    size = max(size, 2**16)
    payload = torch.zeros(size, dtype=torch.uint8, device=mesh.device)
    small, large = (
        median(seconds(mesh.device, partial(round_trip, n)) / 2 for _ in range(2 * _REPEATS))
        for n in (1, size)
    )
    latency = 3 * small  # a message is a header or up to four tensors, each with a handshake of its own
    return mesh.control.gather(Link(latency, size / max(large - small, 1e-9), occupies=not mesh.nccl))[0]
