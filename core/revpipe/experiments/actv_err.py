"""The activation-error experiment: one batch with stored and with rebuilt activations, layer by layer.

There is a row for each set of weights, whose `step` is their training step. It has `activation_error`,
`gradient_error` and `gradient_cosine` for the whole model, and under `layers` for each layer. `stages` has
the `sample_errors` at each stage's first branch. The summary is a copy of the last row.
"""

import warnings
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from revpipe.checkpoint.manifest import damage
from revpipe.errors import ConfigError, DriftWarning
from revpipe.experiments import setup, weights
from revpipe.experiments.folder import checkpoints
from revpipe.experiments.run import Run
from revpipe.measure.error import Difference, inputs_seen

_FP16_SCALE = 2.0**10  # keeps gradients above fp16's floor; the errors are relative, so it cancels


class ActivationError:
    """With `--weights RUN`, it measures the initial weights and then each checkpoint that the run kept."""

    def __init__(self, run: Run) -> None:
        self.run = run
        settings = replace(
            run.settings, schedule="1f1b", chunks_per_rank=1, memory_budget=None, total_memory=None, plan=None
        )
        if settings.compile:
            raise ConfigError("actv_err watches each branch's input, which --compile hides")
        networks = [run.task.model() for _ in range(2)]
        self._model = run.task.describe(networks[0])
        self._branches = [
            {layer.name: layer.module for layer in run.task.layered(own).layers if layer.invertible}
            for own in networks
        ]
        if not self._branches[0]:
            raise ConfigError(f"actv_err needs a reversible model, and {settings.model} has no such blocks")
        stored = setup.pipeline(run.task, replace(settings, activations="store"), run.device, networks[0])
        plan = replace(stored.plan, activations=("reverse",) * len(stored.layer_names))
        self._pipes = [stored, setup.pipeline(run.task, settings, run.device, networks[1], plan)]
        for pipe, branches in zip(self._pipes, self._branches, strict=True):
            pipe.loss_scale = _FP16_SCALE if settings.precision == "fp16" else None
            in_branches = {id(p) for branch in branches.values() for p in branch.parameters()}
            for matrix in (p for p in pipe.parameters() if p.dim() > 1 and id(p) in in_branches):
                matrix.detach().mul_(settings.weight_scale)
        # A stage's first branch is the last that it rebuilds.
        stages = (stored.layer_names[start:end] for start, end in pairwise(plan.bounds))
        firsts = [next((name for name in names if name in self._branches[0]), None) for names in stages]
        self._stage_of = {name: stage for stage, name in enumerate(firsts) if name}

    def __call__(self) -> None:
        run, source = self.run, self.run.settings.weights
        states: dict[int, Path | None] = {0: None}
        if source:
            saved = checkpoints(Path(source))
            for step, folder in list(saved.items()):
                if len(saved) > 1 and (found := damage(folder, run.control)):
                    run.say(f"skipping a checkpoint: {found}")
                    del saved[step]
            states = {0: None, **saved} if saved else {0: Path(source)}
            weights.check_exists(Path(source))
        if run.open(self._model, self._pipes[1].plan) == "finished":
            return
        for step, path in states.items():
            if path:
                for pipe in self._pipes:
                    weights.load(path, pipe)
            with warnings.catch_warnings(action="ignore", category=DriftWarning):
                row = {"step": step, "trained": path is not None, **self._compare()}
            run.log(row)
        headline = ", ".join(
            f"{key} {row[key]:.3g}" for key in ("activation_error", "gradient_error", "gradient_cosine")
        )
        run.finish(row, headline)

    def _compare(self) -> dict[str, Any]:
        run, (stored, rebuilt), branches = self.run, self._pipes, self._branches
        share = next(setup.batches(run.task, stored).training(range(1)))
        activations: dict[str, Difference] = defaultdict(Difference)
        samples: dict[str, list[Difference]] = defaultdict(list)
        losses = []
        for pipe in self._pipes:
            pipe.zero_grad()
        # One microbatch a call bounds what is held, and makes a branch's last calls its rebuilds.
        for m in range(run.settings.replica_microbatches):
            with (
                inputs_seen(branches[0]) as true,
                inputs_seen(branches[1]) as found,
                setup.autocast(run.settings, run.device),
            ):
                loss = [pipe.step(*(part and part[m : m + 1] for part in share)) for pipe in self._pipes]
            losses.append(loss[0].item())
            for name, originals in true.items():
                for original, again in zip(originals, found[name][-len(originals) :], strict=False):
                    activations[name] += Difference.between(again, original)
                    if name in self._stage_of:
                        samples[name] += map(Difference.between, again, original)

        gradients: dict[str, Difference] = defaultdict(Difference)
        for usage in stored.weights.own:
            if usage.is_parameter and stored.weights.leads(usage) and stored.replica == 0:
                pair = rebuilt.weights[usage].grad, stored.weights[usage].grad
                if pair[0] is not None and pair[1] is not None:
                    gradients[stored.layer_names[usage.layers[0]]] += Difference.between(pair[0], pair[1])

        def merged(own: dict[str, Difference]) -> dict[str, Difference]:
            parts = run.control.gather(dict(own))
            return {n: sum((p[n] for p in parts if n in p), Difference()) for n in set().union(*parts)}

        activations, gradients = merged(activations), merged(gradients)
        whole = sum((gradients[name] for name in sorted(gradients)), Difference())
        layers = [
            {
                "layer": index,
                "name": name,
                "activation_error": activations[name].relative if name in activations else None,
                "gradient_error": gradients[name].relative if name in gradients else None,
                "gradient_cosine": gradients[name].cosine if name in gradients else None,
            }
            for index, name in enumerate(stored.layer_names)
        ]
        gathered = run.control.gather(dict(samples))
        stages = [
            {
                "stage": stage,
                "name": name,
                "sample_errors": [each.relative for part in gathered for each in part.get(name, ())],
            }
            for name, stage in self._stage_of.items()
        ]
        return {
            "loss": sum(losses) / len(losses),
            "activation_error": max(difference.relative for difference in activations.values()),
            "gradient_error": whole.relative,
            "gradient_cosine": whole.cosine,
            "layers": layers,
            "stages": stages,
        }
