"""Expands a scale's groups into runs, and runs into launches."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, fields
from itertools import product
from typing import Any

from paper.config import key_of
from revpipe.choices import MAX_RANKS, choose, count, suggestion
from revpipe.data.names import CIFARS
from revpipe.errors import ConfigError
from revpipe.experiments.settings import Settings
from revpipe.experiments.sources import is_spec, model_named
from revpipe.experiments.values import switch, whole
from revpipe.models.catalog import ordinary_twin

EXPERIMENTS = ("training", "profiling", "actv_err")
MAX_RUNS = 10_000
_SHORT = {"num_microbatches": "m", "memory_budget": "", "chunks_per_rank": "chunks"}
_OURS = ("out", "exp_mode", "resume", "overwrite", "device")
_KEYS = (*(item.name for item in fields(Settings)), "ranks", "method", "series", "weights_of")


@dataclass(frozen=True)
class Run:
    name: str
    folder: str
    group: str
    method: str
    series: str
    ranks: int
    weights_of: str | None
    flags: dict[str, Any]  # those that the configuration sets
    settings: Settings


@dataclass(frozen=True)
class Launch:
    """One start of torchrun, and so one job."""

    name: str
    experiment: str
    runs: tuple[Run, ...]
    alternate: bool
    minutes: int
    megabytes: int | None

    @property
    def ranks(self) -> int:
        return self.runs[0].ranks

    @property
    def summaries(self) -> list[str]:
        return [f"{run.folder}/summary.json" for run in self.runs]

    @property
    def timed(self) -> bool:
        return self.experiment == "profiling" and any(run.settings.measure != "memory" for run in self.runs)


def slug(text: object) -> str:
    """Names become folders and rule names, so only harmless characters are kept."""
    return re.sub(r"[^a-z0-9_.-]+", "_", str(text).lower()).strip(".")


def launches(config: dict[str, Any], scale: str) -> dict[str, Launch]:
    groups = [(e, name, group) for e in EXPERIMENTS for name, group in config["scales"][scale][e].items()]
    sizes = (
        math.prod(len(_values(v)) for v in sweep.values())
        for _, _, group in groups
        for sweep in group["sweep"]
    )
    count(f"the number of runs in scales.{scale}", sum(sizes), MAX_RUNS, least=0)
    found: dict[str, Launch] = {}
    folders: dict[str, Run] = {}
    for experiment, name, group in groups:
        members: dict[str, list[Run]] = {}
        try:
            for run, apart in _runs(config, f"results/{scale}/{experiment}", experiment, slug(name), group):
                if (twin := folders.setdefault(run.folder, run)) is run:
                    members.setdefault(re.sub(r"\W", "_", f"{experiment}_{apart}"), []).append(run)
                elif twin != run:
                    raise ConfigError(f"two different runs would be called {run.name}")
        except ConfigError as error:
            raise ConfigError(f"scales.{scale}.{experiment}.{name}: {error}") from None
        for rule, runs in members.items():
            if rule in found:
                raise ConfigError(f"scales.{scale}.{experiment}.{name}: two launches would be called {rule}")
            found[rule] = Launch(
                rule, experiment, tuple(runs), group["alternate"], group["minutes"], group["megabytes"]
            )
    return found


def _values(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]


def _runs(
    config: dict[str, Any], parent: str, experiment: str, group_name: str, group: dict[str, Any]
) -> Iterator[tuple[Run, str]]:
    """Each run, with the part of its name that tells its launch."""
    swept = {key for sweep in group["sweep"] for key in sweep}
    together = {
        choose("key in together:", key_of(key), swept | set(group["settings"])) for key in group["together"]
    } - {"ranks"}
    for sweep in group["sweep"]:
        if empty := [key for key, values in sweep.items() if values in ([], None)]:
            raise ConfigError(f"sweep.{empty[0]} has no values")
        for values in product(*map(_values, sweep.values())):
            point = dict(zip(sweep, values, strict=True))
            method = {**group["settings"], **point}.get("method")
            method = choose("method", method, config["methods"]) if method else ""
            flags = {**group["settings"], **config["methods"].get(method, {}), **point}
            if unknown := [key for key in flags if key not in _KEYS]:
                raise ConfigError(f"unknown setting {unknown[0]!r}; {suggestion(unknown[0], _KEYS)}")
            flags.pop("method", None)
            ranks = whole("ranks", flags.pop("ranks", 1), most=MAX_RANKS)
            series, weights_of = slug(flags.pop("series", "")), flags.pop("weights_of", None)
            if switch("ordinary", flags.pop("ordinary", False)):
                model = model_named("model", flags.get("model") or Settings.model)
                flags |= {"ordinary": True} if is_spec(model) else {"model": ordinary_twin(model)}
            if taken := [key for key in _OURS if key in flags]:
                raise ConfigError(f"{taken[0]} is set by the workflow")
            # The site names the images' folder, and a dry run must work without one.
            parsed = Settings.parsed({"data_dir": "data", **flags, "exp_mode": experiment})
            flags = {key: getattr(parsed, key) for key in sorted(flags) if flags[key] is not None}
            if parsed.dataset in (*CIFARS, "tokens") and "data_dir" not in flags:
                raise ConfigError(f"the data set {parsed.dataset} needs data_dir among the settings")

            clean = {**flags, "ranks": ranks, "method": method}
            words = {
                key: _word(key, point[key] if key == "memory_budget" else clean.get(key, point[key]))
                for key in point
            }
            name = "-".join([group_name, *words.values()])
            apart = "-".join([group_name, *(word for key, word in words.items() if key not in together)])
            folder, weights = f"{parent}/{name}", weights_of and slug(weights_of)
            yield (
                Run(name, folder, group_name, method, series, ranks, weights, flags, parsed.resolved(ranks)),
                apart,
            )


def _word(key: str, value: Any) -> str:
    return slug(value if isinstance(value, str) else f"{_SHORT.get(key, key)}{value}")
