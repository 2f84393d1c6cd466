"""The profiling experiment: peak memory, time, a trace and memory over time, each from steps of its own.

Every step trains on the same batch, which is already in memory, and includes the optimizer. Under
`--emulate`, only the timed steps run on waiting branches. Memory is the real model's, with the same cut.
"""

import gc
import gzip
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile, record_function

from revpipe import tree
from revpipe.errors import is_out_of_memory
from revpipe.experiments import forecast, provenance, setup
from revpipe.experiments.emulation import Wait, stage_seconds, waiting_blocks
from revpipe.experiments.folder import write_summary
from revpipe.experiments.peers import PEERS
from revpipe.experiments.peers.contestant import Contestant
from revpipe.experiments.run import Run
from revpipe.files import write_atomically
from revpipe.measure.levels import record_levels
from revpipe.measure.longest import longest_context
from revpipe.measure.memory import peak_bytes, release_cache
from revpipe.measure.resident import peak_rss_bytes, rss_is_meaningful
from revpipe.measure.timing import now
from revpipe.measure.traces import merge, trace_name
from revpipe.plan.plan import Plan


def _placed(microbatches: list[Any], device: torch.device) -> list[Any]:
    """Put them on the device. Alike ones become views of one batch, which is how the peers take them."""
    if all(isinstance(own, Tensor) and own.shape[1:] == microbatches[0].shape[1:] for own in microbatches):
        return list(torch.cat(microbatches).to(device).split(list(map(len, microbatches))))
    return tree.to_device(microbatches, device)


class Profiling:
    def __init__(self, run: Run) -> None:
        self.run, self.settings, self.mesh, self.control = run, run.settings, run.mesh, run.control
        self.steps = self.settings.timed_steps
        self.summary: dict[str, Any] = {}
        self._seconds: list[float] = []
        self._rows = 0
        self._model = run.task.describe(run.task.model())

    def _build(self, plan: Plan | None = None, wait: Wait | None = None) -> None:
        """Make a fresh contestant that has gradients and optimizer state, since those are no activations."""
        run, settings = self.run, self.settings
        network = run.task.model()
        if wait:
            with torch.device("meta"):
                network.body = waiting_blocks(settings.architecture, wait)
        if settings.engine != "revpipe":
            self._contestant = PEERS[settings.engine](run, network)
        else:
            pipe = setup.pipeline(run.task, settings, run.device, network, plan)
            optimizer = setup.pipeline_optimizer(run.task, pipe)

            def step(inputs: list[Tensor], targets: list[Tensor]) -> Tensor:
                with setup.autocast(settings, run.device):
                    loss = pipe.step(inputs, targets)
                optimizer.step()
                optimizer.zero_grad()
                return loss

            self._contestant = Contestant(step, optimizer, pipe)
        self._zero_gradients()
        self._contestant.optimizer.step()
        gc.collect()

    def _zero_gradients(self) -> list[Tensor | None]:
        for parameter in self._contestant.parameters():
            parameter.grad = torch.zeros_like(parameter)
        return [parameter.grad for parameter in self._contestant.parameters()]

    @property
    def plan(self) -> Plan | None:
        return self._contestant.pipe.plan if self._contestant.pipe else None

    def prepare(self) -> bool:
        """Do all that comes before the timed steps. Return False if the run is already finished."""
        run = self.run
        wait = Wait(0.0) if self.settings.emulate else None
        try:
            self._build(wait=wait)
        except Exception as error:
            on_all_ranks = is_out_of_memory(error) and self.settings.engine == "revpipe"
            if on_all_ranks and run.open(self._model) == "finished":  # an earlier attempt has recorded it
                return False
            raise
        if run.open(self._model, self.plan) == "finished":
            return False
        replica = self.mesh.rank % (self.settings.data_parallel or 1)  # a peer has one replica, or one a rank
        share = next(setup.batches(run.task, self._contestant.pipe, replica).training(range(1)))
        self._batch = [part and _placed(part, run.device) for part in share]
        if wait:
            self._prepare_emulation(wait)
            return True
        if "memory" in self.settings.measure:
            self._measure_memory()
        for _ in range(self.settings.warmup_steps if self.settings.is_timed else 0):
            self._step()
        return True

    def _prepare_emulation(self, wait: Wait) -> None:
        waiting, plan, settings = self._contestant, self.plan, self.settings
        assert plan and settings.emulate
        if "memory" in settings.measure:
            self._build(plan)
            self._measure_memory()
            self._contestant = waiting
        for _ in range(settings.warmup_steps):
            self._step()
        wait.seconds = settings.emulate
        self.summary["waits"] = stage_seconds(plan, wait.seconds, settings.architecture.reversible)

    def _step(self) -> Tensor | None:
        return self._contestant.step(*self._batch)  # type: ignore[arg-type]

    def _log(self, loss: Tensor | None, **more: float) -> None:
        self._rows += 1
        known = [
            value for value in self.control.gather(None if loss is None else loss.item()) if value is not None
        ]
        self.run.log({"step": self._rows, "loss": known[-1], **more})

    def _first_step(self) -> tuple[int, Tensor | None]:
        """Return the peak and the loss of a contestant's very first step, so that its buffers are counted."""
        losses = []
        if self.settings.compile:  # compiling runs kernels of its own
            self._step()
            self._build(self.plan)
        # Held, because the CPU meter warns when it sees a tensor freed that it did not see made.
        grads = [parameter.grad for parameter in self._contestant.parameters()]
        peak = peak_bytes(self.run.device, lambda: losses.append(self._step()))
        del grads
        return peak, losses[0]

    def _measure_memory(self) -> None:
        run = self.run
        peak, loss = self._first_step()
        self.summary["peak_activation_bytes"] = self.control.gather(peak)
        self.summary["state_bytes"] = self.control.gather(sum(self._contestant.state_by_kind().values()))
        if pipe := self._contestant.pipe:
            self.summary["bytes_sent_per_step"] = self.control.gather(pipe.bytes_sent)
        if all(self.control.gather(run.device.type == "cpu" and rss_is_meaningful())):
            self._build(self.plan)  # the step before has loaded the libraries' code and workspaces
            self.summary["peak_rss_bytes"] = self.control.gather(peak_rss_bytes(self._step))
        if not self.steps:
            self._log(loss)

    def _total_at(self, tokens: int) -> int:
        """Return the fullest rank's memory in a step on that many tokens. Their values do not matter."""
        batch = self._batch
        self._batch = [
            part and _placed([own.new_zeros(len(own), tokens) for own in part], self.run.device)
            for part in batch
        ]
        self._build(self.plan)
        peak, _ = self._first_step()
        self._batch = batch
        return max(self.control.gather(peak + sum(self._contestant.state_by_kind().values())))

    def _measure_context(self) -> None:
        assert self.settings.context_budget
        tokens, total = longest_context(self._total_at, self.settings.context_budget) or (0, None)
        self.summary |= {"longest_context": tokens, "total_bytes_at_longest": total}
        self._build(self.plan)  # a peer's stages keep the shapes of their first step

    def _measure_levels(self) -> None:
        grads = self._zero_gradients()  # held, as above
        self.control.gather(None)
        own = record_levels(self.run.device, self._step)
        del grads
        self.summary["levels"] = self.control.gather(own | self._contestant.state_by_kind())
        self.summary["oversubscribed"] = provenance.oversubscribed(self.run.ranks)

    def timed_step(self) -> float:
        now(self.run.device)
        self.control.gather(None)
        began = now(self.run.device)
        loss = self._step()
        self._seconds.append(max(self.control.gather(now(self.run.device) - began)))
        self._log(loss, seconds=self._seconds[-1])
        return self._seconds[-1]

    def _trace(self) -> None:
        run, mesh = self.run, self.mesh
        # Clocks are read just after meeting. The median gap is the estimate of a host's offset.
        readings = [mesh.control.gather((socket.gethostname(), time.time_ns())) for _ in range(9)][1:]
        same_host = readings[0][mesh.rank][0] == readings[0][0][0]
        offset = 0 if same_host else round(median(clocks[mesh.rank][1] - clocks[0][1] for clocks in readings))
        activities = [ProfilerActivity.CPU]
        if run.device.type == "cuda":
            activities.append(ProfilerActivity.CUDA)
        with profile(activities=activities) as profiler:
            profiler.add_metadata_json("revpipeClockOffsetNs", str(offset))
            mesh.control.gather(None)
            with record_function("ProfilerStep#0"):  # the name by which TensorBoard's plugin knows a step
                loss = self._step()
                now(run.device)
        with mesh.control.together():
            (run.path / "traces").mkdir(exist_ok=True)
            raw = run.path / "traces" / f".rank{mesh.rank}.partial.json"
            with chdir(raw.parent):  # the profiler writes the path into the JSON without escaping it
                profiler.export_chrome_trace(raw.name)
            write_atomically(
                raw.with_name(trace_name(mesh.rank)), gzip.compress(raw.read_bytes(), compresslevel=3)
            )
            raw.unlink()
        with mesh.control.together():
            if mesh.rank == 0:
                merge(run.path / "traces", mesh.world, run.path / "traces" / "merged.json.gz")
        if not self._rows:
            self._log(loss)

    def finish(self) -> None:
        if "trace" in self.settings.measure:
            self._trace()
        summary, headline = self.summary, []
        if "levels" in self.settings.measure:
            self._measure_levels()
        if "prediction" in self.settings.measure and self.plan:
            summary |= forecast.prediction(self.run, self.plan)
        if "bandwidth" in self.settings.measure:
            summary |= forecast.by_bandwidth(self.run)
        if "context" in self.settings.measure:
            self._measure_context()
            headline.append(f"longest context {summary['longest_context']:,}")
        if not self._rows:
            self._log(self._step())
        if self._seconds:
            assert self.settings.batch_size
            summary["seconds_per_step"] = median(self._seconds)
            summary["samples_per_second"] = self.settings.batch_size / median(self._seconds)
            summary["oversubscribed"] = provenance.oversubscribed(self.run.ranks)
            headline.append(f"{summary['samples_per_second']:.1f} samples/s")
            if self.settings.emulate:
                headline[-1] += " (emulated)"
            elif summary["oversubscribed"]:
                headline[-1] += " (ranks share cores or GPUs, so this is not throughput)"
        if peaks := summary.get("peak_activation_bytes"):
            headline.append(
                f"peak activation MiB by rank {', '.join(f'{peak / 2**20:.1f}' for peak in peaks)}"
            )
        self.run.finish(summary, "; ".join(headline) or f"measured {self.settings.measure}")

    @contextmanager
    def out_of_memory_recorded(self, go_on: bool = True) -> Iterator[None]:
        """Not fitting is a result. Only revpipe on gloo tells all ranks, so only then can a launch go on."""
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error) or not self.run.opened:
                raise
            write_summary(self.run.path, {"status": "out of memory"})
            if not go_on or (self.mesh.world > 1 and (self.settings.engine != "revpipe" or self.mesh.nccl)):
                raise
            self.run.say(f"{self.run.path}: out of memory")

    def __call__(self) -> None:
        alternate([self])


def alternate(profiles: Sequence[Profiling]) -> None:
    """Time the runs a step each in turn, so that the machine's moods fall on all alike."""
    active = []
    for item in profiles:
        with item.out_of_memory_recorded():
            if item.prepare():
                active.append(item)
        release_cache(item.run.device)
    for step in range(max((item.steps for item in active), default=0)):
        for item in active[:: -1 if step % 2 else 1]:
            if step < item.steps:
                with item.out_of_memory_recorded(go_on=False):
                    item.timed_step()
    for item in active:
        with item.out_of_memory_recorded():
            item.finish()
