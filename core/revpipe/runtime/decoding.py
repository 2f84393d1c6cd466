"""Runs a function that calls the model again and again, as `generate` does, with each call on the pipeline.

The function runs on the rank with the first stage, the *leader*. The other ranks serve its calls:

1. The leaders say whether they make another call, or have finished or failed.
2. The stages run their forward passes, and the last sends its output to the leader.
3. The ranks exchange what their checks found, and what the others have to know of their caches.

Replicas keep in step with each other, and one that has finished sits the passes out.

The ranks do not all run the function in step, since a time limit or another seed would make their tokens
differ, and each would need the logits. A pass that has added to a cache cannot be repeated. So a stage sends
every tensor that forward holds, and a grid moves only between calls of the function.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from revpipe.errors import RevpipeError, StreamError
from revpipe.layers.activation import Activation
from revpipe.layers.context import Autocast
from revpipe.layers.random_state import generators
from revpipe.nests import flatten, unflatten
from revpipe.runtime.batch import Batch, rows_of
from revpipe.runtime.loss.criteria import Predictions
from revpipe.runtime.microbatches import Work
from revpipe.runtime.worker import Worker
from revpipe.streams import checks
from revpipe.streams.grid import MOST_TRIES, NO_GRID


class Cache(Protocol):
    """What the blocks keep from call to call. Each rank has the part that its own blocks fill."""

    def pop_edits(self) -> Sequence[Any]:
        """Return what the leader has done to it between two calls."""

    def begin_pass(self, edits: Sequence[Any]) -> None: ...

    def end_pass(self) -> Any:
        """Return what the other ranks have to know of this one's part."""

    def update_from(self, pipeline: Sequence[Any]) -> None:
        """Take in what `end_pass` has returned on each rank of this pipeline."""

    def clear(self) -> None: ...


class _Call(NamedTuple):
    rows: int
    edits: Sequence[Any]


class Decoding:
    """All ranks make one, and call `run`."""

    def __init__(self, worker: Worker, step: int, cache: Cache | None) -> None:
        self._worker, self._mesh, self._cache = worker, worker.mesh, cache
        self._step, self._calls = step, 0
        self._first, self._last = worker.schedule.placement[0], worker.schedule.placement[-1]
        self._leaders = [pipeline[self._first] for pipeline in self._mesh.pipelines()]
        self._has_failed_everywhere = False
        worker.transport.connect([(self._last, self._first)])

    def run(self, function: Callable[[Callable[[Any], Any]], Any]) -> Any:
        """Call `function(forward)` on each leader, and return its result on every rank of that pipeline."""
        worker, start, result = self._worker, _random_state(self._mesh.device), None
        with (
            torch.no_grad(),
            worker.in_eval_mode(),
            worker.other_ranks.absent(for_good=False),
            worker.grids.moved_to(worker.grids.bits),  # training must not depend on when it is sampled
        ):
            try:
                if worker.is_first:
                    result = self._lead(function)
                while self._next_pass(None, None)[0]:
                    pass
            finally:
                worker.model.pop_updates()
        return self._shared(result, start)

    def _lead(self, function: Callable[[Callable[[Any], Any]], Any]) -> Any:
        try:
            return function(self._forward)
        except Exception as error:
            if not self._has_failed_everywhere:
                self._mesh.gather(self._mesh.control.shareable(error))
            raise

    def _forward(self, inputs: Any) -> Any:
        rows = rows_of(inputs)
        try:
            return self._next_pass(_Call(rows, self._cache.pop_edits() if self._cache else ()), inputs)[1]
        except Exception:
            self._has_failed_everywhere = True
            raise

    def _next_pass(self, call: _Call | None, inputs: Any) -> tuple[bool, Any]:
        """Say whether any leader has made a call, and return the model's output on that leader."""
        everyone: list[Any] = self._mesh.gather(call)
        for own in everyone:
            if isinstance(own, RevpipeError):
                raise own
        if not any(everyone):
            return False, None
        call = everyone[self._mesh.rank_of(self._first)]
        for _ in range(MOST_TRIES):
            findings, described, output = self._passes(call, inputs) if call else (None, None, None)
            reports = self._mesh.gather((findings, described))
            if self._is_valid([own for own, _ in reports if own]):
                self._calls += 1
                if self._cache:
                    self._cache.update_from([own for _, own in self._mesh.in_replica(reports)])
                return True, output
            if self._cache:
                self._cache.clear()
        raise StreamError(NO_GRID)

    def _passes(self, call: _Call, inputs: Any) -> tuple[checks.Findings, Any, Any]:
        worker, mesh, sizes = self._worker, self._mesh, (call.rows,)
        batch = Batch(sizes, True, [inputs] if worker.is_first else None, None, {})
        key = (torch.initial_seed(), self._step, mesh.replica, self._calls)
        # Like a trial, a pass that fills a cache cannot be repeated for a tensor that a stage left behind.
        autocast, is_familiar = Autocast.for_layers(mesh.device), self._calls > 1  # the prompt, and a token
        work = Work(batch, sizes, call.rows, key, autocast, is_trial=True, is_familiar=is_familiar)
        predictions = Predictions()
        if self._cache:
            with mesh.watchdog.reporting_errors():
                self._cache.begin_pass(() if worker.is_first else call.edits)
        records = worker.run(work, predictions).records
        with mesh.watchdog.reporting_errors():
            output = self._to_the_leader(predictions.outputs.get(0))
            if mesh.nccl:
                mesh.watchdog.await_gpu()
            findings = checks.read(records.values(), rebuilt=False)[0]
            findings = findings._replace(extents=worker.grids.ends(findings.extents))
            return findings, self._cache.end_pass() if self._cache else None, output

    def _to_the_leader(self, output: Any) -> Any:
        worker, transport = self._worker, self._worker.transport
        if worker.is_last and not worker.is_first:
            x = Activation.of(output)
            for pending in (transport.announce(x, self._first), transport.send(x.tensors, self._first)):
                transport.wait(pending)
        elif worker.is_first and not worker.is_last:
            x, pending = transport.receive_activation(transport.expect_header(self._last), self._last)
            x.tensors = transport.arrived(pending)
            return x.value()
        return output

    def _is_valid(self, findings: Sequence[checks.Findings]) -> bool:
        """Move the grids to suit this pass. One that has added to earlier keys and values has to stand."""
        grids, fault = self._worker.grids, checks.first_cause(own.fault for own in findings)
        can_repeat = not (self._cache and self._calls)
        if fault and not (can_repeat and grids.can_mend(fault)):
            raise StreamError(fault.message)
        return grids.adapt(extent for own in findings for extent in own.extents) or not can_repeat

    def _shared(self, result: Any, start: list[bytes]) -> Any:
        """Return the leader's result. Ranks whose random numbers were a leader's go on with that leader's."""
        mesh, own = self._mesh, None
        with mesh.control.together():
            if self._worker.is_first:
                tensors, skeleton = flatten(result)
                own = start, _random_state(mesh.device), [tensor.cpu() for tensor in tensors], skeleton
        everyone: list[Any] = mesh.gather(own)
        ends = (end for began, end, *_ in (everyone[rank] for rank in self._leaders) if began == start)
        for generator, state in zip(generators(mesh.device), next(ends, ()), strict=False):
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        *_, tensors, skeleton = everyone[mesh.rank_of(self._first)]
        return unflatten([tensor.to(mesh.device) for tensor in tensors], skeleton)


def _random_state(device: torch.device) -> list[bytes]:
    return [generator.get_state().numpy().tobytes() for generator in generators(device)]
