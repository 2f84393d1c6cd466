"""Measures copies of the layers on real microbatches, one layer at a time, each as a stage of its own.

Layers that look alike and get inputs of one shape are measured once. Strategies and sizes of microbatch
take turns in a shuffled order, so that noise falls on all alike.
"""

import random
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from revpipe.cutting import absent
from revpipe.cutting.materialize import Initialisers, materialize
from revpipe.cutting.model import Copy, LayeredModel
from revpipe.cutting.stage import Stage, StageOptions, run_jobs
from revpipe.errors import is_out_of_memory
from revpipe.layers.activation import Activation, Gradient, GradientLayout, spec_of
from revpipe.layers.audit import Audit
from revpipe.layers.context import StepContext
from revpipe.layers.coupling import Coupling
from revpipe.layers.extras import Collector
from revpipe.layers.graph import Deferred, in_this_thread
from revpipe.layers.layer import Layer
from revpipe.layers.observations import Observations
from revpipe.layers.parts import joined
from revpipe.layers.tiles import Tiling
from revpipe.measure.memory import Meter, Reading
from revpipe.measure.timing import Stopwatch
from revpipe.plan.costs import CHECKPOINT, FIELDS, OFFLOAD, SECONDS, STORE, STRATEGIES, UNCHUNKED, LayerCosts
from revpipe.plan.tiling import can_tile
from revpipe.policies.registry import BASIC, measured_as
from revpipe.streams import checks

_PHASES = ("input", "forward", "held", "gradient", "backward", "held for W", "weights")
_ENOUGH_SECONDS = 3.0  # of timing one layer. A layer that is so slow varies little
LEAST_FOR_COPIES = 1.01  # an offloaded layer's time, over a checkpointed one's


class Microbatch(NamedTuple):
    """A microbatch as a layer gets it."""

    size: int
    x: Activation
    ctx: StepContext


class _Measured(NamedTuple):
    """One layer on one microbatch."""

    rows: np.ndarray  # [strategy, field]
    usable: np.ndarray
    output: Microbatch


@dataclass(frozen=True)
class Probe:
    model: LayeredModel
    initialisers: Initialisers
    strategies: Sequence[int]  # those to measure
    optional: bool  # a layer need not work under any but the basic policies
    splits: bool  # whether to measure a split backward too
    compile: bool
    stopwatch: Callable[[torch.device], Stopwatch] = Stopwatch
    checks: bool = True  # whether the runs have values, so that a rerun can be checked

    def rehearse(self, given: Microbatch, audit: Audit, finds_tiles: bool) -> tuple[str, ...]:
        """Let the model learn what its stages have to send. Return the paths of the modules to tile."""
        if self.model.repeats_outputs and not finds_tiles:  # its stages send all that they make
            return ()
        found: list[str] = []
        verdicts: dict[Any, bool] = {}
        kinds: set[type] = set()
        given = given._replace(ctx=replace(given.ctx, is_trial=True))
        for copying in self.model.copies():
            with copying as copy:
                self._give_values(copy, given.ctx.device)
                tiling = Tiling(copy.layer.module, None, verdicts)
                with tiling.applied() if finds_tiles and can_tile(copy.layer) else nullcontext():
                    if (kind := type(copy.layer.module)) not in kinds or self.model.is_outside_blocks(
                        copy.layer
                    ):
                        kinds.add(kind)
                        _output(copy, given, audit)  # forward may fill a cache, and then do otherwise
                    given = _output(copy, given, audit)
                found += (joined(copy.layer.name, path) for path in tiling.found)
        self.model.update([self.model.pop_updates()])
        return tuple(found)

    def measure(self, given: list[Microbatch], rounds: int, audit: Audit) -> list[LayerCosts]:
        """Return the costs on each microbatch. With no timed `rounds`, all their seconds are zero.

        `audit` sees each layer's first run.
        """
        known: dict[str, list[_Measured]] = {}
        figures = []
        for layer, copying in zip(self.model.layers, self.model.copies(), strict=True):
            trainable = [parameter.requires_grad for parameter in layer.module.parameters()]
            inputs = [(spec_of(own.x.tensors), own.x.needs_grad) for own in given]
            likeness = repr((layer.module, _switches(layer.module), layer.settings(), trainable, inputs))
            before = given
            if likeness not in known or not self.model.repeats_outputs:
                with copying as copy, in_this_thread():
                    self._give_values(copy, given[0].ctx.device)
                    if likeness not in known:
                        measured = copy._replace(layer=copy.layer.compiled()) if self.compile else copy
                        outputs = [_output(measured, own, audit) for own in given]
                        known[likeness] = self._measure(measured, given, outputs, rounds)
                    if not self.model.repeats_outputs:  # only now, when its caches are filled
                        given = [_output(copy, own, audit) for own in given]
            if self.model.repeats_outputs:
                given = [own.output for own in known[likeness]]
            figures.append(
                [
                    (
                        own.rows,
                        own.usable,
                        *_message_bytes(output.x),
                        *self._input_bytes(layer, x.x, output.x),
                    )
                    for own, x, output in zip(known[likeness], before, given, strict=True)
                ]
            )
        return [
            LayerCosts(self.model.layers, *map(np.array, zip(*own, strict=True)))
            for own in zip(*figures, strict=True)
        ]

    def _input_bytes(self, layer: Layer, x: Activation, output: Activation) -> tuple[int, int, int, int]:
        """Return that layer's carried, made, idle and mask bytes, as LayerCosts has them."""
        kinds = self.model.input_kinds(layer, x, output)
        sizes = np.array([tensor.nbytes for tensor in x.tensors], np.int64)
        is_carried, is_made = np.array(kinds.is_carried, bool), np.array(kinds.is_made, bool)
        return sizes[is_carried].sum(), sizes[is_made & ~is_carried].sum(), kinds.idle_bytes, kinds.mask_bytes

    def _give_values(self, copy: Copy, device: torch.device) -> None:
        """Put it on the device. What this rank has no values for gets some."""
        for _, tensor in copy.layer.named_tensors():
            if absent.name_of(tensor):
                absent.give_memory(tensor)
        materialize(copy.model, [copy.layer], device, 0, self.initialisers)

    def _measure(
        self, copy: Copy, given: list[Microbatch], outputs: list[Microbatch], rounds: int
    ) -> list[_Measured]:
        splits = (False, True) if self.splits else (False,)
        cases = [
            {
                strategy: case
                for strategy in self.strategies
                if (case := self._warmed_up(copy, strategy, own, output.x))
            }
            for own, output in zip(given, outputs, strict=True)
        ]
        turns = [(case, split) for own in cases for case in own.values() for split in splits]
        with Meter(given[0].ctx.device) as meter:  # first, so that no timed turn compiles a kernel
            for case, split in turns:
                case.cycle(split, meter.mark)
        began = time.perf_counter()
        for number in range(rounds):
            if number and time.perf_counter() - began > _ENOUGH_SECONDS:
                break
            for case, split in random.Random(number).sample(turns, len(turns)):
                case.time(split, self.stopwatch(given[0].ctx.device))
        readings = iter(meter.readings)
        for case, split in turns:
            case.memory[split] = {phase: next(readings) for phase in _PHASES}
        found = []
        for own, output in zip(cases, outputs, strict=True):
            rows = {strategy: case.row() for strategy, case in own.items()}
            stand_ins = (UNCHUNKED[measured_as(policy)] for policy, _ in STRATEGIES)
            table = np.array([rows.get(n, rows.get(like, rows[STORE])) for n, like in enumerate(stand_ins)])
            if {OFFLOAD, CHECKPOINT} <= rows.keys():  # noise must not make its copies look free
                seconds = table[:, : len(SECONDS)]
                seconds[OFFLOAD] = np.maximum(seconds[OFFLOAD], LEAST_FOR_COPIES * seconds[CHECKPOINT])
            found.append(_Measured(table, np.isin(range(len(STRATEGIES)), list(own)), output))
        return found

    def _warmed_up(self, copy: Copy, strategy: int, given: Microbatch, output: Activation) -> "_Case | None":
        """Return None if the layer turns out not to work under a strategy that it need not have."""
        layer, (policy, chunks) = copy.layer, STRATEGIES[strategy]
        if chunks > 1:
            if not (isinstance(layer, Coupling) and _can_be_chunked(layer, given, chunks)):
                return None
            layer = replace(layer, chunks=chunks, decodes_ahead=False, observations=Observations())
            given = given._replace(ctx=replace(given.ctx, collector=Collector()))
        # The first layer's input is the caller's memory.
        is_held = copy.model.input_kinds(layer, given.x, output).is_carried if layer.index else None
        case = _Case(copy.model.stage([layer], [policy], StageOptions()), given, output, is_held)
        given.ctx.records.clear()
        optional = self.optional and (chunks > 1 or policy not in BASIC)
        try:
            case.cycle(False, lambda: None)
        except Exception as error:
            if not optional or is_out_of_memory(error):
                raise
            return None
        if chunks > 1:  # its output is not quite the one that it is given back, so the checks say nothing
            # An extra loss, such as a router's balance, may not be a mean over the samples.
            adds_loss = any(is_loss for _, is_loss in given.ctx.collector.values)
            return case if layer.observations.independent and not adds_loss else None
        is_checked = optional and self.checks
        return None if is_checked and checks.read(given.ctx.records.values(), rebuilt=True)[0].fault else case


def _switches(module: nn.Module) -> list[Any]:
    """Return the settings that its `repr` lacks, such as a kind of attention. A number may be an index."""
    values = (value for inner in module.modules() for name, value in vars(inner).items() if name[0] != "_")
    return [value for value in values if value is None or isinstance(value, bool | str)]


def _can_be_chunked(layer: Coupling, given: Microbatch, chunks: int) -> bool:
    """Only along the samples, where chunks are no other than smaller microbatches."""
    plain = layer.takes_planned_chunks and (layer.chunks, layer.chunk_dim) == (1, 0)
    return plain and given.x.tensors[0].shape[:1] == (given.size,) and given.size % chunks == 0


def _output(copy: Copy, given: Microbatch, audit: Audit) -> Microbatch:
    stage = copy.model.stage([copy.layer], ["store"], StageOptions())
    return given._replace(x=stage.forward(given.x.clone(), replace(given.ctx, audit=audit, uploads={}))[0])


def _upload_side_inputs(ctx: StepContext) -> None:
    """A pass holds them on the device to its end, and so also while a layer runs that does not take them."""
    ctx.side_inputs(frozenset(ctx.side))


def _message_bytes(x: Activation) -> tuple[int, int]:
    """Return the bytes of that activation, and those of its gradient."""
    gradients = GradientLayout.answering(x, with_streams=False).gradients
    return sum(t.nbytes for t in x.tensors), sum(int(np.prod(s)) * d.itemsize for s, d, _ in gradients)


class _Case:
    """It measures one layer under one strategy on one microbatch, with a whole and with a split backward.

    The input's tensors that are `held` elsewhere do not count, and with None, none does.
    """

    def __init__(self, stage: Stage, given: Microbatch, output: Activation, held: list[bool] | None) -> None:
        self._stage, (_, self._x, self._ctx), self._output, self._held = stage, given, output, held
        self._times: dict[bool, list[Stopwatch]] = {}
        self.memory: dict[bool, dict[str, Reading]] = {}

    def _input(self) -> Activation:
        if self._held is None:
            return self._x.to(self._ctx.device)
        pairs = zip(self._x.tensors, self._held, strict=True)
        return self._x.with_tensors([tensor if is_held else tensor.clone() for tensor, is_held in pairs])

    def cycle(self, split: bool, mark: Callable[[], None]) -> None:
        """Run one forward and one backward pass. `mark` is called at the end of each of _PHASES."""
        stage, ctx, output = self._stage, self._ctx, self._output
        inputs = [self._input()]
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
        run_jobs(deferred)
        mark()

    def time(self, split: bool, stopwatch: Stopwatch) -> None:
        stopwatch.mark()
        self.cycle(split, stopwatch.mark)
        self._times.setdefault(split, []).append(stopwatch)

    def row(self) -> np.ndarray:
        """Return its figures in the order of FIELDS."""
        last = max(self.memory)
        whole, parts = self.memory[False], self.memory[last]
        peaks = (whole["forward"], whole["backward"], parts["backward"], parts["weights"])
        row = np.zeros(len(FIELDS))
        row[4:] = *(reading.peak for reading in peaks), whole["held"].level, parts["held for W"].level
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
