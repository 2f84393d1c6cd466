"""The chosen scale: its launches, what they will cost, and whether they can start."""

import shutil
from collections import defaultdict
from pathlib import Path

from launches.config import Config
from launches.launch import Launch
from launches.rehearsal import rehearsed
from launches.schema import SimulationSettings
from launches.sweeps import Run, runs_of, slug
from revpipe.choices import FOLDERS, choose
from revpipe.errors import ConfigError
from revpipe.experiments.data.splits import splits
from revpipe.experiments.parsing import parsed


class Scale:
    def __init__(self, config: Config) -> None:
        if bad := [n for n in config["scales"] if n.lower() in ("reference", "logs") or slug(n) != n.lower()]:
            raise ConfigError(f"a scale cannot be called {bad[0]!r}")
        if bad := [name for name in config["corpora"] if slug(name) != name.lower()]:
            raise ConfigError(f"a corpus cannot be called {bad[0]!r}")
        names = [*config["scales"], "reference"]  # its tidy tables ship with the project, so it has no runs
        name = choose("scale", config["scale"], names)
        scale = config["scales"].get(name, defaultdict(dict))
        simulation = config["simulation"] | {k: v for k, v in scale["simulation"].items() if v is not None}
        if config["rehearse"]:
            simulation["most_ranks"] = 64  # more would be slow
        simulation = parsed(SimulationSettings, simulation, f"scales.{name}.simulation").model_dump()
        self.config = config = config | {"scale": name, "simulation": simulation}
        self.results = f"results/rehearsal/{name}" if config["rehearse"] else f"results/{name}"
        other = [f"results/{choose('compare', config['compare'], names)}"] if config["compare"] else []
        self.shown = list(dict.fromkeys([self.results, *other]))

        self.predicts_fit = bool(scale["fit"])
        gpus = config["accelerator"] != "cpu"
        self.lacks_gpus = bool(scale["needs_gpus"]) and not gpus
        self.shrunk, runs = self.lacks_gpus and config["rehearse"], runs_of(config, scale)
        self._counts_gpus = gpus or (self.lacks_gpus and not self.shrunk)
        self.full = self.launches = self._launches(runs, gpus or self.lacks_gpus)
        if config["rehearse"] and not runs:
            raise ConfigError(f"the scale {name} has no runs to rehearse")
        if config["rehearse"]:
            self.launches = self._launches(rehearsed(config, runs, self.shrunk), gpus)

    def _launches(self, runs: list[Run], gpus: bool) -> dict[tuple[str, str], Launch]:
        members, trained = defaultdict(list), [run.name for run in runs if run.experiment == "training"]
        for run in runs:
            members[run.experiment, run.launch].append(run)
            first = members[run.experiment, run.launch][0]
            if (first.labels["group"], first.ranks) != (run.labels["group"], run.ranks):
                raise ConfigError(f"two launches would be called {run.launch}")
            if run.labels["weights_of"]:
                choose(f"training run in weights_of of {run.name}:", run.labels["weights_of"], trained)
        return {key: Launch(self.config, self.results, runs, gpus) for key, runs in members.items()}

    def in_full(self) -> Config:
        """What a rehearsal needs to know of the runs that it stands for."""
        runs = [
            (run.experiment, run.kind, run.ranks, cost.steps, cost.step_seconds, job.hours / len(job.runs))
            for job in self.full.values()
            for run, cost in zip(job.runs, job.costs, strict=True)
        ]
        return {"runs": runs, "shrunk": self.shrunk, "gpus": any(job.gpus for job in self.full.values())}

    def bill(self, launches: list[Launch]) -> str:
        unit = "GPU-hours" if self._counts_gpus else "core-hours"
        lines = [f"Estimated cost in {self.results}:", f"experiment    jobs{unit:>12}   disk (GB)"]
        for name in [*dict.fromkeys(sorted(launch.experiment for launch in launches)), "total"]:
            jobs = [launch for launch in launches if name in (launch.experiment, "total")]
            hours = sum(job.hours for job in jobs)
            disk = sum(cost.disk_megabytes for job in jobs for cost in job.costs) / 1000
            lines.append(f"{name:12}{len(jobs):6}{hours:12,.2f}{disk:12,.2f}")
        return "\n".join(lines)

    def check_ready(self, launches: list[Launch], container_program: str | None) -> None:
        """Before anything is submitted, but not in a dry run: all that these launches need is there."""
        runs = [run.settings for launch in launches for run in launch.runs if not self.shrunk]
        for folder in {Path(settings.data_dir) for settings in runs if settings.dataset in FOLDERS}:
            if not folder.is_dir():
                raise ConfigError(f"the data folder {folder} does not exist; set data_dir in site.yaml")
            outside = [p for p in splits(folder)[:2] if not p.resolve().is_relative_to(folder.resolve())]
            if outside and container_program and not self.config["binds"]:
                raise ConfigError(f"a container cannot follow the link {outside[0]}; add its target to binds")
        if absent := [file for launch in launches for file, time in launch.hidden.items() if time is False]:
            raise ConfigError(f"{absent[0]} does not exist")
        if runs and self.lacks_gpus:
            raise ConfigError("this scale needs GPUs; set accelerator in profiles/slurm/site.yaml")
        if launches and container_program and not shutil.which(container_program):
            raise ConfigError("neither apptainer nor singularity is on PATH; load its module first")
