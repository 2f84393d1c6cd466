"""The training experiment: AdamW with warm-up and cosine decay, evaluation, and checkpoints."""

import math
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from revpipe.checkpoint import folders
from revpipe.checkpoint.load import load_checkpoint
from revpipe.checkpoint.manifest import damage
from revpipe.checkpoint.save import save_checkpoint
from revpipe.distributed.norm import divide_gradients
from revpipe.errors import Stopped, StreamError
from revpipe.experiments import setup, weights
from revpipe.experiments.cost import total_steps
from revpipe.experiments.evaluation import held_out_scores
from revpipe.experiments.folder import checkpoint_path, checkpoints
from revpipe.experiments.run import Run
from revpipe.experiments.scalars import Scalars
from revpipe.experiments.settings import Settings
from revpipe.files import unused
from revpipe.scaler import LossScaler


def learning_rate(settings: Settings, step: int, steps: int) -> float:
    """For `step` from 1 to `steps`. It has no state, so a resumed run is on the same curve."""
    warmup = round(settings.warmup * steps)
    if step <= warmup:
        return settings.lr * step / warmup
    return settings.lr * (1 + math.cos(math.pi * (step - 1 - warmup) / (steps - warmup))) / 2


@contextmanager
def _signals_noted() -> Iterator[list[str]]:
    """Pre-emption and time limits arrive as signals. They are acted on between steps."""
    noted: list[str] = []
    numbers = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)

    def note(number: int, _: object) -> None:
        noted.append(signal.Signals(number).name)

    before = [signal.signal(number, note) for number in numbers]
    try:
        yield noted
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)


class Training:
    def __init__(self, run: Run) -> None:
        self._began = time.monotonic()
        self.run, self.settings, self.mesh, self.control = run, run.settings, run.mesh, run.control
        network = run.task.model()
        self._model = run.task.describe(network)
        self.pipe = setup.pipeline(run.task, self.settings, run.device, network)
        if self.settings.weights:
            weights.load(Path(self.settings.weights), self.pipe)
        self.optimizer = setup.pipeline_optimizer(run.task, self.pipe)
        self.scaler = LossScaler(self.pipe) if self.settings.precision == "fp16" else None
        self._stateful: dict[str, Any] = {"scaler": self.scaler} if self.scaler else {}
        self._timed_steps, self._timed_seconds = 0, 0.0
        self.steps = total_steps(self.settings, run.data.size("train"))

    def __call__(self) -> None:
        run = self.run
        state = run.open(self._model, self.pipe.plan)
        if state == "finished":
            return
        done = self._resume() if state == "resumed" else 0
        self.batches = setup.batches(run.task, self.pipe)  # a checkpoint may have changed the microbatches
        rows = run.folder.rewind(done) if run.folder else []
        if run.folder and len(rows) < done:
            run.say(f"{done - len(rows)} rows of metrics.jsonl are lost; training goes on")
        bar = tqdm(
            total=self.steps,
            initial=done,
            unit="step",
            disable=self.mesh.rank > 0,
            mininterval=0.2 if sys.stderr.isatty() else 30,
            maxinterval=60,
        )
        with bar, closing(Scalars(run.path / "tensorboard" if run.folder else None, done)) as scalars:
            row, began = rows[-1] if rows else {}, time.monotonic()
            for row in self._steps(done):
                run.log(row)
                scalars.add(row)
                bar.set_postfix(loss=f"{row['loss']:.4f}", refresh=False)
                bar.update()
        scores = {key: value for key, value in row.items() if key.startswith("test_")}
        if not self.control.gather(bool(scores))[0]:
            scores = self.evaluate()
        summary = {
            "steps": self.steps,
            "loss": row.get("loss"),
            **scores,
            "seconds": time.monotonic() - began,
            "seconds_per_step": self._timed_seconds / self._timed_steps if self._timed_steps else None,
        }
        run.finish(
            summary, ", ".join(f"{key} {value:.4f}" for key, value in scores.items() if value is not None)
        )

    def _steps(self, done: int) -> Iterator[dict[str, Any]]:
        """Yields each step's row, which must be logged before the step's checkpoint is written."""
        settings = self.settings
        shares = self.batches.training(range(done * settings.accumulate, self.steps * settings.accumulate))
        with _signals_noted() as signals, closing(shares):  # type: ignore[type-var]
            for step in range(done + 1, self.steps + 1):
                began = time.monotonic()
                row = {"step": step, **self._step(step, shares)}
                # The first steps compile kernels, and then find batches that the loader has made meanwhile.
                if 2 * step > done + self.steps:
                    self._timed_steps += 1
                    self._timed_seconds += time.monotonic() - began
                if step == self.steps or (settings.eval_every and step % settings.eval_every == 0):
                    row |= self.evaluate()
                yield row
                reason = self._reason_to_stop(step, signals) if step < self.steps else None
                every = self.run.lasting["checkpoint_every"]
                if reason or step == self.steps or (every and step % every == 0):
                    self._save(step)
                if reason:
                    raise Stopped(f"stopped at step {step} of {self.steps} ({reason}); go on with --resume")

    def _step(self, step: int, shares: Iterator[Any]) -> dict[str, Any]:
        settings, pipe = self.settings, self.pipe
        rate = learning_rate(settings, step, self.steps)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        losses, logged = [], defaultdict(list)
        for _ in range(settings.accumulate):
            share = next(shares)
            with setup.autocast(settings, pipe.device):
                losses.append(pipe.step(*share).item())
            for name, value in setup.metrics(pipe).items():
                logged[name].append(value)
        if settings.accumulate > 1:
            divide_gradients(pipe.parameters(), settings.accumulate)
        row: dict[str, Any] = {"loss": math.fsum(losses) / len(losses), "lr": rate}
        if self.scaler:
            row["loss_scale"] = self.scaler.scale
            row["skipped"] = not self.scaler.step(self.optimizer, settings.clip or None)
        else:
            row["grad_norm"] = pipe.clip_grad_norm_(settings.clip or math.inf).item()
            if not math.isfinite(row["loss"] + row["grad_norm"]):
                raise StreamError(
                    f"step {step} gave a loss or gradient that is not finite; lower the learning rate"
                )
            self.optimizer.step()
        self.optimizer.zero_grad()
        row |= {name: sum(values) / len(values) for name, values in logged.items()}
        return row | ({"drift": pipe.drift} if pipe.drift else {})

    def evaluate(self) -> dict[str, float]:
        return held_out_scores(self.run.task, self.pipe, self.batches.test(self.settings.eval_samples))

    def _reason_to_stop(self, step: int, signals: list[str]) -> str | None:
        limit, reason = self.settings.time_limit, None
        if signals:
            reason = f"rank {self.mesh.rank} got {signals[0]}"
        elif step == self.settings.stop_after:
            reason = "--stop-after"
        elif limit is not None and time.monotonic() - self._began > 60 * limit:
            reason = "--time-limit"
        return next(filter(None, self.control.gather(reason)), None)

    def _save(self, step: int) -> None:
        path = checkpoint_path(self.run.path, step)
        with self.control.together():
            if self.run.folder:
                self.run.folder.secure_rows()
                if path.exists() and not folders.own_files(path):  # an earlier attempt's, and broken
                    path.rename(unused(path.with_name(f"damaged-{path.name}")))
        save_checkpoint(path, self.pipe, self.optimizer, extra={"step": step}, **self._stateful)
        self._prune(step)

    def _saved(self) -> dict[int, Path]:
        """Newest first, as rank 0 sees them."""
        return dict(reversed(self.control.gather(checkpoints(self.run.path))[0].items()))

    def _prune(self, step: int) -> None:
        """Keep the newest whole checkpoints. Any after `step` were found damaged, and will be replaced."""
        older = [path for number, path in self._saved().items() if number <= step]
        wanted = self.run.lasting["keep_checkpoints"]
        while wanted and len(older) > wanted:
            wanted -= damage(older.pop(0), self.control) is None
        with self.control.together():
            for path in older if self.run.folder and not wanted else ():
                folders.remove(path)

    def _resume(self) -> int:
        """From the newest checkpoint that is whole."""
        for step, path in self._saved().items():
            if found := damage(path, self.control):
                self.run.say(f"skipping a checkpoint: {found}")
                continue
            planned = self.pipe.plan
            load_checkpoint(path, self.pipe, self.optimizer, **self._stateful)
            if self.pipe.plan is not planned:
                self.run.replan(self.pipe.plan)
            self.run.say(f"resuming after step {step}")
            return step
        self.run.say("no checkpoint is whole; starting from the first step")
        return 0
