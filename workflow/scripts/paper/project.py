"""The checked configuration, and all that the rules ask of it."""

import math
import re
import shlex
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paper import config as configuration
from paper import sweeps
from paper.catalog import TIDY, Source
from paper.sweeps import Launch, Run
from revpipe.choices import choose, suggestion
from revpipe.data.names import FOLDERS as FOLDER_DATASETS
from revpipe.data.walk import files_at
from revpipe.errors import ConfigError
from revpipe.experiments import sources
from revpipe.schedule.table import is_file

REFERENCE = "reference"  # tidy tables that ship with the project; no rule makes them
SOURCE_DIGEST = "results/source.sha256"  # stands for all of core/ among a run's inputs
_BUILD_MINUTES = 120
_SPEC_MEGABYTES = 4000  # for a rank of a user's model, whose size is not known here
_UNSAFE = re.compile(r"""["'$`\\{}]""")  # Snakemake reads an input's path as shell code and wildcards


@dataclass(frozen=True)
class Project:
    config: dict[str, Any]
    scale: str
    shown: list[str]  # the scales in the figures and tables
    launches: dict[str, Launch]
    contained: bool
    specs: dict[str, dict[str, sources.Module]]  # the modules behind each of the user's models

    @staticmethod
    def load(raw: dict[str, Any], contained: bool) -> "Project":
        config = configuration.checked(raw)
        for name in config["scales"]:
            if name.lower() in (REFERENCE, "logs") or sweeps.slug(name) != name.lower():
                raise ConfigError(f"a scale cannot be called {name!r}")
        names = [*config["scales"], REFERENCE]
        scale = choose("scale", config["scale"], names)
        shown = [scale] + ([choose("compare", config["compare"], names)] if config["compare"] else [])
        own = {} if scale == REFERENCE else config["scales"][scale]["simulation"]
        config["simulation"] = configuration.checked(
            {**config, "simulation": {**config["simulation"], **own}}
        )["simulation"]
        launches = {} if scale == REFERENCE else sweeps.launches(config, scale)
        project = Project(
            config, scale, list(dict.fromkeys(shown)), launches, contained, _specs(config, launches)
        )
        trained = [run.name for run in project.runs(Source("", ("training",)))]
        for run in project.runs(TIDY["runs"]):
            if run.weights_of and run.weights_of not in trained:
                hint = suggestion(run.weights_of, trained)
                raise ConfigError(f"{run.name}: weights_of {run.weights_of!r} is no training run; {hint}")
        return project

    def runs(self, source: Source) -> list[Run]:
        launches = (launch for launch in self.launches.values() if launch.experiment in source.experiments)
        return [run for launch in launches for run in launch.runs if source.group in (None, run.group)]

    def summaries(self, source: Source) -> list[str]:
        return [f"{run.folder}/summary.json" for run in self.runs(source)]

    def own_tidy_tables(self) -> list[str]:
        return [name for name, source in TIDY.items() if self.runs(source)]

    def possible(self, artifacts: Mapping[str, tuple[str, ...]]) -> list[str]:
        """Those for which the scale has runs."""
        have = set(TIDY if self.scale == REFERENCE else self.own_tidy_tables())
        return [name for name, needs in artifacts.items() if have.issuperset(needs)]

    def tidy_paths(self, names: Iterable[str]) -> list[str]:
        return [f"results/{scale}/{name}.csv" for name in names for scale in self.shown]

    @property
    def gpus(self) -> bool:
        return self.config["accelerator"] != "cpu"

    @property
    def image(self) -> str | None:
        if not self.contained:
            return None
        ready = self.config["image"]
        return str(Path(ready).expanduser()) if ready else f"containers/{self.config['accelerator']}.sif"

    def data(self, run: Run) -> str | None:
        """The file or folder that the run reads, if it has been named."""
        dataset, given = run.settings.dataset, run.flags.get("data_dir")
        usual = {"fashion-mnist": "data/fashion-mnist", "text": "data/language-reference.txt"}.get(
            dataset or ""
        )
        path = given or (self.config["data_dir"] if dataset in FOLDER_DATASETS else usual)
        return str(Path(path).expanduser()) if path else None

    def spec(self, run: Run) -> dict[str, sources.Module]:
        return self.specs.get(run.settings.model, {})

    def weights(self, run: Run) -> str | None:
        return (
            f"results/{self.scale}/training/{run.weights_of}" if run.weights_of else run.flags.get("weights")
        )

    def inputs(self, launch: Launch) -> list[str]:
        return [file for file in self._files(launch) if not _UNSAFE.search(file)]

    def _hidden_inputs(self, launch: Launch) -> dict[str, int | None]:
        """Those that Snakemake must not see, with the times by which it would have judged them."""
        paths = (Path(file) for file in self._files(launch) if _UNSAFE.search(file))
        return {str(path): path.stat().st_mtime_ns if path.exists() else None for path in paths}

    def _files(self, launch: Launch) -> list[str]:
        files = [self.image] if self.image else [SOURCE_DIGEST]
        for run in launch.runs:
            if run.settings.dataset not in FOLDER_DATASETS and (data := self.data(run)):
                files += _listed(data) if run.settings.dataset == "tokens" else [data]
            files += [_local(module.file) for module in self.spec(run).values() if module.file]
            files += [file for path in run.settings.spec_files or () for file in _listed(path)]
            if run.weights_of:
                files.append(f"{self.weights(run)}/summary.json")
            files += [run.settings.schedule] if is_file(run.settings.schedule) else []
            files += [run.flags[key] for key in ("plan", "weights") if key in run.flags]
        return list(dict.fromkeys(files))

    def fingerprint(self, launch: Launch) -> list[Any]:
        """What decides a launch's results. A change to any other setting reruns nothing."""
        runs = [(run.name, run.flags, self.data(run), run.weights_of) for run in launch.runs]
        # A spec that is edited while it runs is older than the results, so its time would not tell.
        models = sorted({run.settings.model for run in launch.runs} & self.specs.keys())
        code = [sources.digest(self.specs[model]) for model in models]
        accelerator = self.config["accelerator"]
        return [launch.ranks, launch.alternate, accelerator, runs, self._hidden_inputs(launch), *code]

    def shape(self, launch: Launch) -> tuple[int, int]:
        """The fewest nodes that hold equally many ranks each, and that many."""
        most = self.config["gpus_per_node" if self.gpus else "cpu_ranks_per_node"]
        each = max(n for n in range(1, min(most, launch.ranks) + 1) if launch.ranks % n == 0)
        return launch.ranks // each, each

    def threads_per_rank(self, launch: Launch) -> int:
        return max(run.settings.threads or 1 for run in launch.runs)

    def cpus_per_node(self, launch: Launch) -> int:
        workers = max(run.settings.workers or 0 for run in launch.runs)
        each = self.shape(launch)[1]
        return (
            each * self.config["cpus_per_gpu"]
            if self.gpus
            else each * self.threads_per_rank(launch) + workers
        )

    def local_threads(self, launch: Launch, cores: int | None) -> int:
        """A timed launch takes every core, so that nothing runs beside it.

        Any other takes half a core for each thread, since its ranks often wait for each other.
        """
        return cores or 1 if launch.timed else -(-launch.ranks * self.threads_per_rank(launch) // 2)

    def minutes(self, launch: Launch) -> int:
        return min(launch.minutes, self.config["time_limit"])

    def retries(self, launch: Launch) -> int:
        if launch.experiment != "training":
            return 0
        return self.config["retries"] + math.ceil(launch.minutes / self.minutes(launch)) - 1

    def _slurm(self, partition: str | None, options: list[str]) -> dict[str, Any]:
        extra = shlex.join([*options, *self.config["sbatch_options"]])
        given = {"slurm_partition": partition, "slurm_account": self.config["account"], "slurm_extra": extra}
        given |= {key: self.config[key] for key in ("qos", "constraint")}
        # As functions, because Snakemake would evaluate a string as an expression.
        return {key: lambda wildcards, value=value: value for key, value in given.items() if value}

    def resources(self, launch: Launch) -> dict[str, Any]:
        nodes, each = self.shape(launch)
        needs = [launch.megabytes or self._megabytes(run) for run in launch.runs]
        process = 7000 if self.gpus else 1000  # torch itself, with its GPU libraries
        workers = 500 * max(run.settings.workers or 0 for run in launch.runs)  # on a first stage's node
        wanted = {
            **self._slurm(self.config["partition"], ["--exclusive"] * launch.timed),
            "runtime": self.minutes(launch),
            "mem_mb": each * (process + (sum if launch.alternate else max)(needs)) + workers,
            "cpus_per_task": self.cpus_per_node(launch),
            "nodes": nodes,
        }
        if self.gpus:  # `gres` is for each node; the plugin's `gpu` would be for all of them together
            wanted |= {"gres": self.gres(launch), "tasks_per_gpu": 0}
        if nodes > 1:  # `mpi` stops the plugin from wrapping the job in an srun of one task
            wanted |= {"mpi": "srun", "tasks": nodes}
        return wanted

    def gres(self, launch: Launch) -> str:
        return ":".join(filter(None, ["gpu", self.config["gpu_type"], str(self.shape(launch)[1])]))

    def _megabytes(self, run: Run) -> int:
        """A generous guess at the host memory of one rank's tensors."""
        if sources.is_spec(run.settings.model):
            return _SPEC_MEGABYTES
        settings, arch = run.settings, run.settings.architecture
        assert settings.batch_size and settings.data_parallel and settings.microbatch_size
        weights = 12 * arch.depth * arch.width**2 * 16 * settings.data_parallel / run.ranks
        if self.gpus:
            return round(weights / 1e6)
        side = {"digits": 8, "fashion-mnist": 28, "cifar-10": 32, "cifar-100": 32}.get(
            settings.dataset or "", settings.image_size
        )
        tokens = settings.context if arch.family == "gpt" else (side // arch.patch_for(side)) ** 2
        stored = 80 * arch.width * tokens * settings.batch_size * arch.depth / run.ranks
        return round((weights + stored) / 1e6)

    def build_resources(self) -> dict[str, Any]:
        partition = self.config["build_partition"] or self.config["partition"]
        minutes = min(_BUILD_MINUTES, self.config["time_limit"])
        return {
            **self._slurm(partition, []),
            "runtime": minutes,
            "mem_mb": self.config["build_megabytes"] or (16000 if self.gpus else 4000),
            "cpus_per_task": 2,
        }

    def check_ready(self, jobs: Iterable[Any]) -> None:
        """Before anything is submitted, but not in a dry run: all that the pending runs need is there."""
        pending = [self.launches[job.rule.name] for job in jobs if job.rule.name in self.launches]
        for launch in pending:
            if missing := [path for path, time in self._hidden_inputs(launch).items() if time is None]:
                raise ConfigError(f"{missing[0]} does not exist")
        for run in (
            run for launch in pending for run in launch.runs if run.settings.dataset in FOLDER_DATASETS
        ):
            if not (folder := self.data(run)):
                raise ConfigError(f"{run.name} needs ImageNet; set data_dir in profiles/slurm/site.yaml")
            self._check_images(Path(folder))
        if pending and self.config["scales"][self.scale]["needs_gpus"] and not self.gpus:
            raise ConfigError(
                f"the scale {self.scale} needs GPUs; set accelerator in profiles/slurm/site.yaml"
            )
        if pending and self.contained:
            container_program()

    def _check_images(self, folder: Path) -> None:
        held_out = next((name for name in ("validation", "test") if (folder / name).is_dir()), "val")
        for part in (folder, folder / "train", folder / ("val" if (folder / "val").is_dir() else held_out)):
            if not part.is_dir():
                raise ConfigError(f"the data folder {part} does not exist; check data_dir")
            if self.contained and not (
                self.config["binds"] or part.resolve().is_relative_to(folder.resolve())
            ):
                raise ConfigError(f"{part} is a link that a container cannot follow; add its target to binds")


def _specs(config: dict[str, Any], launches: dict[str, Launch]) -> dict[str, dict[str, sources.Module]]:
    """They are read and never imported, since this machine may lack what they need."""
    models = {run.settings.model for launch in launches.values() for run in launch.runs}
    found = {}
    for model in sorted(filter(sources.is_spec, models)):
        if sources.find(model.partition(":")[0]) or not config["image"]:  # a ready image may bring it
            found[model] = sources.modules(model)
    return found


def _local(file: Path) -> str:
    """From the project's folder if it lies there, so that moving the project reruns nothing."""
    return str(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file)


def _listed(path: str) -> list[str]:
    """A folder's own time does not change when a file in it is edited."""
    return [str(file) for file in files_at(Path(path))] if Path(path).is_dir() else [path]


def container_program() -> str:
    if not (found := shutil.which("apptainer") or shutil.which("singularity")):
        raise ConfigError("neither apptainer nor singularity is on PATH; load its module first")
    return found
