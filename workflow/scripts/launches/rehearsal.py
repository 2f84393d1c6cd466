"""A rehearsal has a check of the site, and the first run of each kind, cut down as rehearsal.yaml says.

So it runs only the first value of each numeric sweep, but every value of `ranks`.
"""

from dataclasses import replace

from launches.config import Config, read
from launches.sweeps import Run
from revpipe.experiments.sources import is_spec


def rehearsed(config: Config, runs: list[Run], shrunk: bool) -> list[Run]:
    changes, needed = read("workflow/rehearsal.yaml"), {run.labels["weights_of"] for run in runs}
    chosen: dict[object, Run] = {}
    for run in runs:
        parts = [run.experiment]
        if shrunk:  # starting torch is then most of the time, so a group's runs share a launch
            run = replace(run, ranks=min(run.ranks, 2), launch=f"{run.labels['group']}_{min(run.ranks, 2)}")
            parts += [
                "shrunk",
                f"shrunk_{run.experiment}",
                f"shrunk_{run.settings.dataset}".replace("-", "_"),
            ]
            if not is_spec(run.settings.model):
                parts.append("shrunk_built_in")
            if run.labels["corpus"]:
                parts.append("shrunk_corpus")
        if (kind := (run.experiment, run.kind, run.ranks)) not in chosen or run.name in needed:
            chosen[run.name if kind in chosen else kind] = _changed(run, changes, parts)
    runs = list(chosen.values())
    # Each training group has a loader to measure, and two nodes show the link between nodes.
    node = config["cpu_ranks_per_node" if config["accelerator"] == "cpu" else "gpus_per_node"]
    widest = max((run.ranks for run in runs if not run.settings.emulate), default=1)
    ranks = min(widest, 2 * node)
    groups = {run.labels["group"]: run for run in runs if run.experiment == "training"} or {"site": runs[0]}
    for name, run in groups.items():
        check = replace(run, experiment="check", name=name, launch=name, ranks=ranks)
        runs.append(_changed(check, changes, ["check"]))
    return runs


def _changed(run: Run, changes: Config, parts: list[str]) -> Run:
    flags = run.flags | {key: value for part in parts for key, value in changes.get(part, {}).items()}
    group = run.group | {"minutes": None, "alternate": run.group["alternate"] and run.experiment != "check"}
    return replace(run, group=group, flags={key: value for key, value in flags.items() if value is not None})
