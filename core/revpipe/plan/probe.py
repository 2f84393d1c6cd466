"""Measures copies of the layers on real microbatches, one layer at a time, each as a stage of its own.

Layers that look alike and get inputs of one shape are measured once. Modes and sizes of microbatch take
turns in a shuffled order, so that noise falls on all alike.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from revpipe.cutting.weights import usages
from revpipe.errors import is_out_of_memory
from revpipe.layers.activation import Activation, Gradient, GradientLayout, spec_of
from revpipe.layers.audit import Audit
from revpipe.layers.context import StepContext
from revpipe.layers.coupling import Coupling, FirstCoupling
from revpipe.layers.extras import Collector
from revpipe.layers.graph import Deferred
from revpipe.layers.habits import Habits
from revpipe.layers.layer import Layer
from revpipe.measure.memory import Meter, Reading
from revpipe.measure.timing import Stopwatch
from revpipe.plan.copies import one_at_a_time
from revpipe.plan.costs import CHECKPOINT, FIELDS, MODES, REVERSE, STORE, LayerCosts
from revpipe.runtime.replay.stage import make_stage
from revpipe.runtime.stage import Stage
from revpipe.streams import checks

_PHASES = ("input", "forward", "held", "gradient", "backward", "pinned", "weights")


class Microbatch(NamedTuple):
    """As a layer gets it."""

    size: int
    x: Activation
    ctx: StepContext


class _Measured(NamedTuple):
    """One layer on one microbatch."""

    rows: np.ndarray  # [mode, field]
    usable: np.ndarray
    output: Microbatch


@dataclass(frozen=True)
class Probe:
    layers: Sequence[Layer]
    modes: Sequence[int]  # those to measure
    optional: bool  # a layer need not work in any but the three basic ones
    splits: bool  # whether to measure a split backward too
    compile: bool

    def measure(self, given: list[Microbatch], rounds: int, audit: Audit) -> list[LayerCosts]:
        """The costs on each microbatch. With no timed `rounds`, all their seconds are zero.

        `audit` sees each layer's first run.
        """
        known: dict[str, list[_Measured]] = {}
        figures = []
        for layer, lent in zip(self.layers, one_at_a_time(self.layers, given[0].ctx.device), strict=True):
            trainable = [parameter.requires_grad for parameter in layer.module.parameters()]
            inputs = [(spec_of(own.x.tensors), own.x.needs_grad) for own in given]
            likeness = repr((layer.module, layer.settings(), trainable, inputs))
            if likeness not in known or layer.host:
                with lent as copy:
                    if likeness not in known:
                        measured = copy.compiled() if self.compile else copy
                        outputs = [_output(measured, own, audit) for own in given]
                        known[likeness] = self._measure(measured, given, outputs, rounds)
                    if layer.host:  # the output logs how far forward has come, with its caches filled
                        given = [_output(copy, own, audit) for own in given]
            if not layer.host:
                given = [own.output for own in known[likeness]]
            pairs = zip(known[likeness], given, strict=True)
            figures.append([(own.rows, own.usable, *_message_bytes(output.x)) for own, output in pairs])
        return [self._costs(*map(np.array, zip(*own, strict=True))) for own in zip(*figures, strict=True)]

    def _costs(self, table: np.ndarray, usable: np.ndarray, *messages: np.ndarray) -> LayerCosts:
        layers, shared = self.layers, np.zeros(len(self.layers))
        sizes = {
            name: p.nbytes for layer in layers for name, p in layer.named_parameters() if p.requires_grad
        }
        for usage in usages(layers):
            if len(usage.layers) > 1:
                shared[list(usage.layers)] += sizes.get(usage.name, 0)
        invertible = np.array([layer.invertible for layer in layers])
        begins = np.array([isinstance(layer, FirstCoupling) for layer in layers])
        return LayerCosts(table, usable, invertible, begins, messages[0], messages[1], shared)

    def _measure(
        self, layer: Layer, given: list[Microbatch], outputs: list[Microbatch], rounds: int
    ) -> list[_Measured]:
        splits = (False, True)[: 1 + self.splits]
        cases = [
            {mode: case for mode in self.modes if (case := self._warmed_up(layer, mode, own, output.x))}
            for own, output in zip(given, outputs, strict=True)
        ]
        turns = [(case, split) for own in cases for case in own.values() for split in splits]
        with Meter(given[0].ctx.device) as meter:  # first, so that no timed turn compiles a kernel
            for case, split in turns:
                case.cycle(split, meter.mark)
        for number in range(rounds):
            for case, split in random.Random(number).sample(turns, len(turns)):
                case.time(split)
        readings = iter(meter.readings)
        for case, split in turns:
            case.memory[split] = {phase: next(readings) for phase in _PHASES}
        found = []
        for own, output in zip(cases, outputs, strict=True):
            rows = {mode: case.row() for mode, case in own.items()}
            table = np.array([rows.get(mode, rows.get(REVERSE, rows[STORE])) for mode in range(len(MODES))])
            found.append(_Measured(table, np.isin(range(len(MODES)), list(own)), output))
        return found

    def _warmed_up(self, layer: Layer, mode: int, given: Microbatch, output: Activation) -> "_Case | None":
        """None if the layer turns out not to work in a mode that it need not have."""
        if (chunks := MODES[mode].chunks) > 1:
            if not _can_be_chunked(layer, given, chunks):
                return None
            layer = replace(layer, chunks=chunks, decodes_ahead=False, habits=Habits())  # type: ignore[call-arg]
            given = given._replace(ctx=replace(given.ctx, collector=Collector()))
        case = _Case(_stage(layer, mode), given, output, is_first=layer.index == 0)
        given.ctx.records.clear()
        optional = self.optional and mode not in (STORE, CHECKPOINT, REVERSE)
        try:
            case.cycle(False, lambda: None)
        except Exception as error:
            if not optional or is_out_of_memory(error):
                raise
            return None
        if chunks > 1:  # its output is not quite the one that it is given back, so the checks say nothing
            # An extra loss, such as a router's balance, may not be a mean over the samples.
            adds_loss = any(is_loss for _, is_loss in given.ctx.collector.values)
            return case if layer.habits.independent and not adds_loss else None
        return None if optional and checks.read(given.ctx.records.values(), rebuilt=True)[0].fault else case


def _can_be_chunked(layer: Layer, given: Microbatch, chunks: int) -> bool:
    """Only along the samples, where chunks are no other than smaller microbatches."""
    plain = isinstance(layer, Coupling) and not layer.host and (layer.chunks, layer.chunk_dim) == (1, 0)
    return plain and given.x.tensors[0].shape[:1] == (given.size,) and given.size % chunks == 0


def _stage(layer: Layer, mode: int) -> Stage:
    return make_stage([layer], [MODES[mode].policy], after_inverted=False)


def _output(layer: Layer, given: Microbatch, audit: Audit) -> Microbatch:
    ctx = replace(given.ctx, audit=audit, uploads={})
    return given._replace(x=_stage(layer, STORE).forward(given.x.clone(), ctx)[0])


def _upload_side_inputs(ctx: StepContext) -> None:
    """A pass holds them on the device to its end, and so also while a layer runs that does not take them."""
    ctx.side_inputs(frozenset(ctx.side))


def _message_bytes(x: Activation) -> tuple[int, int]:
    """Its own, and its gradient's."""
    gradients = GradientLayout.answering(x, with_streams=False).gradients
    return sum(t.nbytes for t in x.tensors), sum(int(np.prod(s)) * d.itemsize for s, d, _ in gradients)


class _Case:
    """One layer in one mode on one microbatch. Its figures are kept by whether the backward was split."""

    def __init__(self, stage: Stage, given: Microbatch, output: Activation, is_first: bool) -> None:
        self._stage, (_, self._x, self._ctx), self._output, self._is_first = stage, given, output, is_first
        self._times: dict[bool, list[Stopwatch]] = {}
        self.memory: dict[bool, dict[str, Reading]] = {}

    def cycle(self, split: bool, mark: Callable[[], None]) -> None:
        """One forward and backward. `mark` ends each of _PHASES."""
        stage, ctx, output = self._stage, self._ctx, self._output
        # The first layer's input is the caller's memory.
        inputs = [self._x.to(ctx.device) if self._is_first else self._x.clone()]
        mark()
        _upload_side_inputs(ctx)
        result, tape = stage.forward(inputs.pop(), ctx)
        mark()
        del result
        ctx.uploads.clear()
        mark()
        layout = GradientLayout.answering(output, stage.needs_output)
        tensors = [
            torch.full(shape, 1e-3, dtype=dtype, device="cpu" if on_host else ctx.device)
            for shape, dtype, on_host in layout.gradients
        ]
        gradient = Gradient(
            layout.unpack(tensors), [state.clone() for state in output.tensors[: len(layout.streams)]]
        )
        deferred: Deferred = []
        del tensors
        mark()
        _upload_side_inputs(ctx)
        gradient = stage.backward(tape, gradient, deferred if split else None)
        mark()
        del gradient
        ctx.uploads.clear()
        mark()
        while deferred:
            deferred.pop(0)()
        mark()

    def time(self, split: bool) -> None:
        stopwatch = Stopwatch(self._ctx.device)
        stopwatch.mark()
        self.cycle(split, stopwatch.mark)
        self._times.setdefault(split, []).append(stopwatch)

    def row(self) -> np.ndarray:
        """Its FIELDS."""
        last = max(self.memory)
        whole, parts = self.memory[False], self.memory[last]
        peaks = (whole["forward"], whole["backward"], parts["backward"], parts["weights"])
        row = np.zeros(len(FIELDS))
        row[4:] = *(reading.peak for reading in peaks), whole["held"].level, parts["pinned"].level
        if self._times:
            forward, backward, weights = map(_PHASES.index, ("forward", "backward", "weights"))
            first, second = (
                np.median([stopwatch.laps() for stopwatch in self._times[split]], axis=0)
                for split in (False, last)
            )
            row[:4] = (
                (first[forward] + second[forward]) / 2,
                first[backward],
                second[backward],
                second[weights],
            )
        return row
