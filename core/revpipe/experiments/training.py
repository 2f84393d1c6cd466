"""The training experiment: AdamW with warm-up and cosine decay, evaluation, and checkpoints.

Each row of `metrics.jsonl` has `step`, `loss`, `lr` and `grad_norm`, or under fp16 `loss_scale` and `skipped`
in place of the last. It also has the streams' `drift` if there is any, the model's own `metric/NAME`, and the
held-out scores if they were taken. A step that `--skip-steps` left out has `skipped`. Rows hold no times, so
that those of two runs can be compared.

The summary has `steps`, `loss`, `seconds`, `test_loss`, and `test_accuracy` or `test_perplexity` as the
spec's `score` says. Its `seconds_per_step` is the mean over the later half of the last attempt's steps.

With `--accumulate`, each batch counts by its targets, so padding does not change the result.
"""

import math
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from revpipe.checkpoint import folders
from revpipe.checkpoint.load import load_checkpoint
from revpipe.checkpoint.manifest import damage
from revpipe.checkpoint.save import save_checkpoint
from revpipe.distributed.norm import divide_gradients
from revpipe.errors import ConfigError, RankError, Stopped, StreamError
from revpipe.experiments import setup, weights
from revpipe.experiments.data.batches import ReplicaBatch
from revpipe.experiments.evaluation import held_out_scores
from revpipe.experiments.folder import checkpoint_path, checkpoints
from revpipe.experiments.run import Run
from revpipe.experiments.scalars import Scalars
from revpipe.experiments.settings import Settings
from revpipe.files import unused
from revpipe.runtime.training import GradientsLost
from revpipe.scaler import LossScaler
from revpipe.streams.grid import MOST_TRIES, NO_GRID


def learning_rate(settings: Settings, step: int, steps: int) -> float:
    """Return the rate for `step`, from 1 to `steps`. It has no state, so a resumed run stays on the curve."""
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
        self._timed_steps, self._timed_seconds, self._skipped = 0, 0.0, 0
        self.steps = self.settings.training_steps(run.data.size("train"))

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
        """Yield each step's row, which must be logged before the step's checkpoint is written."""
        settings = self.settings
        shares = self.batches.training(range(done * settings.accumulate, self.steps * settings.accumulate))
        with _signals_noted() as signals, closing(shares):  # type: ignore[type-var]
            for step in range(done + 1, self.steps + 1):
                began = time.monotonic()
                row = {"step": step, **self._step_or_save(step, shares, done)}
                # The first steps compile kernels, and then find batches that the loader has made meanwhile.
                if 2 * step > done + self.steps:
                    self._timed_steps += 1
                    self._timed_seconds += time.monotonic() - began
                if step == self.steps or (settings.eval_every and step % settings.eval_every == 0):
                    try:
                        row |= self.evaluate()
                    except (StreamError, ConfigError) as error:
                        yield row
                        raise self._saved_after(
                            error, f"the evaluation after step {step}", step, done
                        ) from None
                yield row
                reason = self._reason_to_stop(step, signals) if step < self.steps else None
                every = self.run.lasting["checkpoint_every"]
                if reason or step == self.steps or (every and step % every == 0):
                    self._save(step)
                if reason:
                    raise Stopped(f"stopped at step {step} of {self.steps} ({reason}); go on with --resume")

    def _step_or_save(self, step: int, shares: Iterator[ReplicaBatch], done: int) -> dict[str, Any]:
        """If the step fails, save the state that it began with, or leave the step out if that is allowed."""
        pipe, batches = self.pipe, []
        earlier = pipe.steps, pipe.fraction_bits
        # A refused call undoes itself, but not the calls before it.
        buffers = [(own, own.clone()) for _, own in pipe.named_buffers() if self.settings.accumulate > 1]

        def undo() -> None:
            pipe.zero_grad()
            pipe.steps = earlier[0]
            for buffer, values in buffers:
                buffer.data = values.clone()

        try:
            with self.control.together():
                batches = [next(shares) for _ in range(self.settings.accumulate)]
            return self._step(step, *self._accumulate(batches, undo))
        except (StreamError, ConfigError) as error:
            undo()
            pipe.fraction_bits, may_skip = earlier[1], type(error) in (StreamError, GradientsLost)
            if may_skip and self._skipped < self.settings.skip_steps:
                self._skipped, pipe.steps = self._skipped + 1, pipe.steps + len(batches)
                self.run.say(f"step {step} is left out: {error}")
                return {
                    "loss": math.nan,
                    "lr": learning_rate(self.settings, step, self.steps),
                    "skipped": True,
                }
            way = f", and add --skip-steps={self.settings.skip_steps + 1} to leave that step out"
            way = way if may_skip else ""
            raise self._saved_after(error, f"step {step}", step - 1, done, way) from None

    def _saved_after(self, error: Exception, what: str, step: int, done: int, way: str = "") -> Exception:
        """Save the state after `step`, and return the error to raise."""
        if (
            isinstance(error, RankError)
            or self.control.watchdog.failure.text
            or self.pipe.mesh.watchdog.failure.text
        ):
            return error
        if step > done:
            self._save(step)
        kept = f"step {step} is saved, so go on with --resume" if step else "run it again"
        kind = ConfigError if isinstance(error, ConfigError) else StreamError
        return kind(f"{what} failed: {error}; {kept}{way}" if step or way else str(error))

    def _accumulate(
        self, batches: list[ReplicaBatch], undo: Callable[[], None]
    ) -> tuple[float, dict[str, float]]:
        """Leave the gradient of all the batches' loss in `.grad`. Return that loss, and the metrics."""
        with setup.autocast(self.settings, self.pipe.device):
            weights = self._weights(batches)
            for _ in range(MOST_TRIES):
                with suppress(GradientsLost):
                    result, used = self._weighted_steps(batches, weights), weights
                    if (weights := self._weights(batches)) == used:  # a step may have shown them wrong
                        return result
                undo()
        raise StreamError(NO_GRID)

    def _weights(self, batches: list[ReplicaBatch]) -> list[float]:
        """Return them such that the largest is 1."""
        shares = self.pipe.loss_shares(batches) if len(batches) > 1 else [1.0]
        return [round(share / max(shares), 12) for share in shares] if any(shares) else [1.0] * len(shares)

    def _weighted_steps(
        self, batches: list[ReplicaBatch], weights: list[float]
    ) -> tuple[float, dict[str, float]]:
        """Each step adds its gradient with the weight 1, so the sum so far is first scaled to match."""
        pipe, losses, logged, unit = self.pipe, [], defaultdict(list), 1.0
        for batch, weight in zip(batches, weights, strict=True):
            if not weight:
                continue
            if weight != unit:
                divide_gradients(pipe.parameters(), weight / unit)
            losses.append(pipe.step(*batch).item() * (unit := weight))
            for name, value in setup.metrics(pipe).items():
                logged[name].append(value)
        if (total := math.fsum(weights)) != unit:
            divide_gradients(pipe.parameters(), total / unit)
        return math.fsum(losses) / total, {name: sum(values) / len(values) for name, values in logged.items()}

    def _step(self, step: int, loss: float, logged: dict[str, float]) -> dict[str, Any]:
        """Let the optimizer take its step, and return the row."""
        settings, pipe = self.settings, self.pipe
        rate = learning_rate(settings, step, self.steps)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        row: dict[str, Any] = {"loss": loss, "lr": rate}
        if self.scaler:
            row["loss_scale"] = self.scaler.scale
            row["skipped"] = not self.scaler.step(self.optimizer, settings.clip or None)
        else:
            row["grad_norm"] = pipe.clip_grad_norm_(settings.clip or math.inf).item()
            if not math.isfinite(row["loss"] + row["grad_norm"]):
                raise StreamError("the loss or its gradient is not finite; lower the learning rate")
            self.optimizer.step()
        self.optimizer.zero_grad()
        return row | logged | ({"drift": pipe.drift} if pipe.drift else {})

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
        save_checkpoint(path, self.pipe, self.optimizer, extra=self._stamp(step), **self._stateful)
        self._prune(step)

    def _saved(self) -> dict[int, Path]:
        """Return the checkpoints that rank 0 sees, the newest first."""
        return dict(reversed(self.control.gather(checkpoints(self.run.path))[0].items()))

    def _prune(self, step: int) -> None:
        """Keep the newest whole checkpoints. Any after `step` were found damaged, and will be replaced."""
        older = [path for number, path in self._saved().items() if number <= step]
        wanted = self.run.lasting["keep_checkpoints"]
        while wanted and len(older) > wanted:
            wanted -= damage(older.pop(0), self.control) is None
        with self.control.together():
            if self.run.folder and not wanted:
                for path in older:
                    folders.remove(path)

    def _stamp(self, step: int) -> dict[str, Any]:
        return {"step": step, "run": self.run.token} if self.run.token else {"step": step}

    def _resume(self) -> int:
        """Load the newest whole checkpoint, and return its step. If that fails, the folder is unchanged."""
        run, damages = self.run, []
        for step, path in self._saved().items():
            if found := damage(path, self.control):
                damages.append(found)
                continue
            stamp = load_checkpoint(path, self.pipe, self.optimizer, **self._stateful)
            if stamp != self._stamp(step):
                is_ours = isinstance(stamp, dict) and stamp.get("run") == run.token and "step" in stamp
                what = f"holds step {stamp['step']}" if is_ours else "is from another run"
                raise ConfigError(f"cannot resume {run.path}: {path} {what}; move it out of the folder")
            for found in damages:
                run.say(f"skipping a checkpoint: {found}")
            run.go_on(self.pipe.plan, from_start=False)
            run.say(f"resuming after step {step}")
            return step
        if not self.settings.overwrite:
            raise ConfigError(
                f"cannot resume {run.path}: no checkpoint is whole ({damages[0]}); restore that file, or "
                "pass --overwrite to start again"
            )
        run.say("no checkpoint is whole; starting from the first step")
        run.go_on(self.pipe.plan, from_start=True)
        return 0
