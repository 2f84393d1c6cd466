"""A launch is one start of the ranks, and so one job: its size, its flags and the files that it reads."""

import json
import math
import os
import re
import shlex
from pathlib import Path

from launches import inputs
from launches.config import Config
from launches.cost import estimate
from launches.mark import Mark
from launches.sweeps import Run
from revpipe.choices import FOLDERS
from revpipe.experiments import sources
from revpipe.experiments.settings import Settings

_UNSAFE = re.compile(r"""["'$`\\{}]""")  # Snakemake would read such an input as shell code or a wildcard


class Launch:
    def __init__(self, config: Config, results: str, runs: list[Run], gpus: bool) -> None:
        self.runs, self.results, self.group = runs, results, runs[0].group
        self.gpus = gpus and not all(run.settings.emulate for run in runs)  # waiting branches run on the CPU
        self.experiment, self.ranks = runs[0].experiment, runs[0].ranks
        self.name = f"{self.experiment}_{runs[0].launch}"
        self.done = f"{results}/{self.experiment}/{runs[0].launch}.done"
        self.mark = Mark(Path(self.done), [Path(self.folder(run)) for run in runs])
        self._size(config, [run.settings for run in runs])
        if gpus and not self.gpus:  # it is timed, so it keeps its nodes' GPUs from other jobs
            self.hours *= self.nodes * config["gpus_per_node"] / (self.ranks * self.threads)
        self._watch(config, [run.settings for run in runs])

    def _size(self, config: Config, settings: list[Settings]) -> None:
        self.timed = any(run.is_timed for run in settings)
        # Only the figure `memory` draws the resident size, and measuring it more than doubles a run's time.
        self.resident = not self.timed and self.runs[0].labels["group"] == "memory"
        self.threads = max(run.threads or 1 for run in settings)  # of a rank
        most = config["gpus_per_node" if self.gpus else "cpu_ranks_per_node"]
        self.per_node = max(n for n in range(1, most + 1) if self.ranks % n == 0)
        self.nodes, workers = self.ranks // self.per_node, max(run.workers or 0 for run in settings)
        self.cpus = self.per_node * self.threads + workers
        self.cpus = self.per_node * config["cpus_per_gpu"] if self.gpus else self.cpus
        # Decoding images bounds training on GPUs, so by default it gets all the cores that the ranks leave.
        decodes = self.gpus and self.experiment in ("training", "check") and settings[0].dataset in FOLDERS
        self.decodes = decodes and not any("workers" in run.flags for run in self.runs)
        workers = self.cpus - self.per_node if self.decodes else workers

        self.costs = [estimate(run, self.ranks, self.gpus, workers) for run in settings]
        start_seconds, torch_megabytes = (45, 7000) if self.gpus else (5, 1000)
        needs = [self.group["megabytes"] or cost.host_megabytes for cost in self.costs]
        tensors = sum(needs) if self.group["alternate"] else max(needs)
        self.megabytes = round(self.per_node * (torch_megabytes + tensors) + 500 * workers)
        minutes = (start_seconds + sum(cost.steps * cost.step_seconds for cost in self.costs)) / 60
        self.allowed = self.group["minutes"] or math.ceil(max(30, 15 + 3 * minutes))  # with a wide margin
        minutes = self.allowed if math.isnan(minutes) else minutes  # where the model cannot tell
        self.hours = minutes / 60 * self.ranks * (1 if self.gpus else self.threads)  # of a GPU or a core

    def _watch(self, config: Config, settings: list[Settings]) -> None:
        self.modules = inputs.own_modules(settings, may_be_absent=bool(config["image"]))
        self.paths, files = inputs.named_paths(settings), inputs.watched_files(settings, self.modules)
        self.inputs = [file for file in files if not _UNSAFE.search(file)]
        self.hidden = {f: os.path.exists(f) and os.path.getmtime(f) for f in filter(_UNSAFE.search, files)}
        runs = [(run.name, run.ranks, run.flags, run.labels["weights_of"]) for run in self.runs]
        code = sources.digest(self.modules)  # a spec that is edited while it runs is older than the results
        self.fingerprint = [runs, self.group["alternate"], config["accelerator"], self.hidden, code]

    def folder(self, run: Run) -> str:
        return f"{self.results}/{self.experiment}/{run.name}"

    def local_threads(self, cores: int | None) -> int:
        """A timed launch takes every core. Other ranks often wait, so they get half a core a thread.

        Such a launch takes at most half of the machine, since all but one core idle while it loads torch.
        """
        if self.timed:
            return cores or 1
        wanted = -(-self.ranks * self.threads // 2)
        return wanted if self.gpus else min(wanted, max((cores or 1) // 2, 1))

    def flags(self, cpus: int) -> str:
        """What the runs share, and then a variant for each."""
        variants = [dict(run.flags, out=self.folder(run)) for run in self.runs]
        for run, variant in zip(self.runs, variants, strict=True):
            if trained := run.labels["weights_of"]:
                variant["weights"] = f"{self.results}/training/{trained}"
            variant |= {"workers": min(max(cpus - self.per_node, 0), 256)} if self.decodes else {}
        shared = {k: v for k, v in variants[0].items() if all(other.get(k) == v for other in variants)}
        shared.pop("spec_files", None)  # as a flag, its paths would be split at their commas
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in shared.items()]
        rests = ({key: value for key, value in variant.items() if key not in shared} for variant in variants)
        flags += ["--alternate"] if self.group["alternate"] else []
        lines = [shlex.join(flags), *(f"--variant={shlex.quote(json.dumps(v))}" for v in rests if v)]
        return " \\\n    ".join(lines)
