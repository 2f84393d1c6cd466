"""Measures layers on a real microbatch, with the executor's own ops.

Copies of the layers are measured, one at a time, so the model is untouched and need not fit. Layers
that look alike and get inputs of one shape are measured once.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np
import torch

from revpipe.choices import ACTIVATIONS
from revpipe.measure.memory import Meter
from revpipe.measure.timing import now, seconds
from revpipe.pipeline.flow import Flow, spec_of
from revpipe.pipeline.graph import Postponed
from revpipe.pipeline.layers import Layer, compiled, usages
from revpipe.pipeline.materialize import materialize
from revpipe.pipeline.mesh import Mesh
from revpipe.pipeline.ops import BranchOp, Context, LayerOp, ReplayOp
from revpipe.pipeline.transport import Transport
from revpipe.planner.costs import LayerCosts
from revpipe.schedule.simulator import Link

_REPEATS = 5
_PHASES = ("input", "forward", "held", "gradient", "backward", "pinned", "weights")
Op = BranchOp | LayerOp | ReplayOp


def measure_layers(layers: Sequence[Layer], flow: Flow, ctx: Context, compile: bool) -> LayerCosts:
    known: dict[str, tuple[np.ndarray, Flow]] = {}
    rows, outputs, gradients = [], [], []
    for layer in layers:
        last = layer.index == len(layers) - 1
        trainable = [parameter.requires_grad for parameter in layer.module.parameters()]
        chunks = layer.branch and layer.branch.chunks
        role = (layer.stream, chunks, layer.opens, layer.join_dim, layer.index == 0, last)
        likeness = repr((layer.module, role, trainable, spec_of(flow.tensors), flow.needs_grad))
        if likeness not in known:
            known[likeness] = _measure(_copied(layer, ctx.device, compile), last, flow, ctx)
        row, flow = known[likeness]
        rows.append(row)
        outputs.append(sum(tensor.nbytes for tensor in flow.tensors))
        gradients.append(sum(np.prod(shape) * dtype.itemsize for shape, dtype in flow.reply(False).grads))

    shared = np.zeros(len(layers))
    sizes = {name: p.nbytes for layer in layers for name, p in layer.named_parameters() if p.requires_grad}
    for usage in usages(list(layers)):
        if len(usage.layers) > 1:
            shared[list(usage.layers)] += sizes.get(usage.name, 0)
    is_branch = np.array([layer.branch is not None for layer in layers])
    return LayerCosts(np.stack(rows), is_branch, np.array(outputs), np.array(gradients), shared)


def _copied(layer: Layer, device: torch.device, compile: bool) -> Layer:
    module = copy.deepcopy(layer.module)
    layer = replace(layer, module=module, branch=layer.branch and replace(layer.branch, module=module))
    materialize([layer], device, seed=0)
    return compiled(layer) if compile else layer


def _op(layer: Layer, mode: str, last: bool) -> Op:
    if layer.branch:
        return BranchOp(layer, mode, hands_back=mode == "reverse" and not layer.opens)
    if mode == "reverse":
        return ReplayOp([LayerOp(layer, "store", hands_back=False, last=last)])
    return LayerOp(layer, mode, hands_back=False, last=last)


def _cycle(
    op: Op, given: Flow, output: Flow, ctx: Context, split: bool, first: bool, mark: Callable[[], None]
) -> None:
    """One forward and backward. `mark` is called at the end of each of _PHASES."""
    reply = output.reply(with_streams=isinstance(op, BranchOp) and op.mode == "reverse")
    flow = given.copy()
    if not first:  # the first layer's input is the caller's memory
        flow.tensors = [tensor.clone() for tensor in flow.tensors]
    mark()
    backward = op.forward(flow, ctx)
    mark()
    del flow
    mark()
    tensors = [torch.full(shape, 1e-3, dtype=dtype, device=ctx.device) for shape, dtype in reply.grads]
    back = reply.unpack(tensors + [state.clone() for state in output.tensors if reply.streams])
    postponed: Postponed = []
    del tensors
    mark()
    backward(back, postponed if split else None)
    mark()
    del back, backward
    mark()
    while postponed:
        postponed.pop(0)()
    mark()


def _measure(layer: Layer, last: bool, given: Flow, ctx: Context) -> tuple[np.ndarray, Flow]:
    """The layer's FIELDS for each mode, and its output."""
    output = given.copy()
    output.tensors = [tensor.clone() for tensor in given.tensors]
    _op(layer, "store", last).forward(output, ctx)
    cases = [(mode, split) for mode in ACTIVATIONS for split in (False, True)]
    ops = {mode: _op(layer, mode, last) for mode in ACTIVATIONS}

    def cycle(mode: str, split: bool, mark: Callable[[], None]) -> None:
        _cycle(ops[mode], given, output, ctx, split, layer.index == 0, mark)

    times: dict[tuple[str, bool], list[np.ndarray]] = {case: [] for case in cases}
    for _ in range(1 + _REPEATS):  # modes take turns, so that noise falls on all alike
        for case in cases:
            clock: list[float] = []
            cycle(*case, lambda clock=clock: clock.append(now(ctx.device)))  # type: ignore[misc]
            times[case].append(np.diff(clock, prepend=clock[0]))
    ctx.accounts.clear()
    with Meter(ctx.device) as meter:
        for case in cases:
            cycle(*case, meter.mark)
        ctx.accounts.clear()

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
    """Times round trips between a replica's first two places, with tiny and with real messages."""

    def round_trip(size: int) -> None:
        for sender in (0, 1):
            if mesh.place == sender:
                transport.wait(transport.send([payload[:size]], 1 - sender))
            elif mesh.place < 2:
                transport.arrived(transport.receive([((size,), torch.uint8)], sender))

    if mesh.ranks == 1:
        return Link()
    size = max(size, 2**16)
    payload = torch.zeros(size, dtype=torch.uint8, device=mesh.device)
    small, large = (
        median(seconds(mesh.device, partial(round_trip, n)) / 2 for _ in range(2 * _REPEATS))
        for n in (1, size)
    )
    latency = 3 * small  # a message is a header or up to four tensors, each with a handshake of its own
    return mesh.gather(Link(latency, size / max(large - small, 1e-9), occupies=not mesh.nccl))[0]
