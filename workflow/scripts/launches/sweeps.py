"""Expands a scale's groups into runs."""

import json
import math
import os
import re
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import product

from launches import corpora
from launches.config import Config
from revpipe.choices import FOLDERS, MAX_RANKS, choose, count, suggestion
from revpipe.errors import ConfigError
from revpipe.experiments.parsing import Count, key_of, parsed, settings_from
from revpipe.experiments.settings import Settings
from revpipe.experiments.sources import is_spec
from revpipe.models.catalog import ordinary_twin

_BUDGETS = ("memory_budget", "total_memory", "context_budget")  # a run's name has them as they were typed
_SHORT = {"num_microbatches": "m", "chunks_per_rank": "chunks", **dict.fromkeys(_BUDGETS, "")}
_KEYS = {item.name for item in fields(Settings)} | {"ranks", "method", "series", "corpus", "weights_of"}
_KEYS -= {"out", "exp_mode", "resume", "overwrite", "device"}  # the workflow sets these
_NO_VARIANTS = ("method", "series", "measure")  # two have a column, and the last changes no result
_DATA = {"text": "language-reference.txt", "fashion-mnist": "fashion-mnist", "cifar-100": "cifar-100.tar.gz"}


@dataclass(frozen=True)
class Run:
    experiment: str
    group: Config
    name: str
    launch: str  # its name without the keys that are `together`
    kind: str  # its name without the swept numbers
    ranks: int
    labels: dict[str, str]  # its group, method, series, corpus and weights_of, and as JSON what was swept
    flags: Config

    @cached_property
    def settings(self) -> Settings:
        return settings_from({**self.flags, "exp_mode": self.experiment}).resolved(self.ranks)


def slug(text: object) -> str:
    """Names become paths, so only harmless characters are kept."""
    return re.sub(r"[^a-z0-9_.-]+", "_", str(text).lower()).strip(".")


def runs_of(config: Config, scale: Config) -> list[Run]:
    found: dict[tuple[str, str], Run] = {}
    most = config["gpus_per_node"] if scale["one_node"] else MAX_RANKS
    groups = [(e, *item) for e in ("training", "profiling", "actv_err") for item in scale[e].items()]
    for experiment, name, group, sweep in ((*g, sweep) for g in groups for sweep in g[2]["sweep"]):
        lists = [values if isinstance(values, list) else [values] for values in sweep.values()]
        try:
            if empty := [key for key, values in sweep.items() if values in ([], None)]:
                raise ConfigError(f"sweep.{empty[0]} has no values")
            count("the number of runs", len(found) + math.prod(map(len, lists)), 10_000)
            for point in (dict(zip(sweep, values, strict=True)) for values in product(*lists)):
                run = _run(config, experiment, slug(name), group, point, most)
                needs_no_gpus = run.flags.get("emulate")
                fits = (run.ranks <= most or needs_no_gpus) and run.settings  # which checks them
                if fits and found.setdefault((experiment, run.name), run) != run:
                    raise ConfigError(f"two different runs would be called {run.name}")
        except ConfigError as error:
            raise ConfigError(f"scales.{config['scale']}.{experiment}.{name}: {error}") from None
    return list(found.values())


def _run(config: Config, experiment: str, name: str, group: Config, point: Config, most: int) -> Run:
    method = {**group["settings"], **point}.get("method")
    method = choose("method", method, config["methods"]) if method else ""
    given = {**group["settings"], **config["methods"].get(method, {}), **point}
    if unknown := [key for key in given if key not in _KEYS]:
        raise ConfigError(f"unknown setting {unknown[0]!r}; {suggestion(unknown[0], sorted(_KEYS))}")
    given = {key: value for key, value in given.items() if value is not None and key != "method"}
    labels = {"group": name, "method": method} | {k: slug(given.pop(k, "")) for k in ("series", "weights_of")}
    labels["corpus"] = choose("corpus", given.pop("corpus"), config["corpora"]) if "corpus" in given else ""
    if labels["corpus"]:
        given = corpora.flags(config, labels["corpus"]) | given
    ranks = count("ranks", parsed(Count, given.pop("ranks", 1), "ranks"), MAX_RANKS)
    if ranks > most and "ranks" not in point and "emulate" not in given:
        ranks = 2 ** int(math.log2(most))  # a power of two suits every schedule and batch
    settings = settings_from(given)
    flags = {key: getattr(settings, key) for key in sorted(given)}
    if not is_spec(settings.model) and flags.pop("ordinary", False):
        flags["model"] = ordinary_twin(settings.model)
    dataset = settings.dataset or (not is_spec(settings.model) and settings.architecture.dataset)
    site = {"cifar-100": config["cifar_dir"]} | dict.fromkeys(FOLDERS, config["data_dir"] or "data/imagenet")
    if site.get(dataset) or dataset in _DATA:
        flags.setdefault("data_dir", os.path.expanduser(site.get(dataset) or f"data/{_DATA[dataset]}"))

    clean = point | flags | {"ranks": ranks, "method": method} | {key: point.get(key) for key in _BUDGETS}
    words = {k: clean[k] if isinstance(clean[k], str) else f"{_SHORT.get(k, k)}{clean[k]}" for k in point}
    swept = dict.fromkeys(key for sweep in group["sweep"] for key in sweep)
    values = labels | vars(settings) | {"ranks": ranks}
    own = (key for key in swept if key in point | group["settings"] and key not in _NO_VARIANTS)
    labels["swept"] = json.dumps({key: values[key] for key in own}, separators=(",", ":"))
    keys = {*swept, *group["settings"]}
    together = {choose("key in together:", key_of(key), keys) for key in group["together"]} - {"ranks"}
    numbers = {"ranks", *(key for key in flags if type(flags[key]) in (int, float))}
    full, launch, kind = (
        "-".join([name, *(slug(words[key]) for key in point if key not in omitted)])
        for omitted in ((), together, numbers)
    )
    return Run(experiment, group, full, re.sub(r"\W", "_", launch), kind, ranks, labels, flags)
