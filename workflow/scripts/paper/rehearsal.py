"""The tidy tables that only a rehearsal has: what it found of the site, and the cost of the full scale."""

import math
import re
from collections import Counter
from typing import Any

from launches.cost import estimate
from paper.tidy import Result, Rows


def site(result: Result) -> Rows:
    ranks, summary = result.record["ranks"], result.summary
    speeds = summary["bytes_per_second"] or [None]
    yield {
        **result.label("dataset", "workers", "ranks"),
        "gpus": len({rank["gpu"] for rank in ranks} - {None}),
        "nodes": result.nodes,
        "backend": result.record["backend"],
        "kernels": result.record.get("kernels"),
        "transports": ", ".join(summary["transports"]),
        "slowest_link": speeds[0] and min(speeds),
        "fastest_link": speeds[0] and max(speeds),
        "loader_samples_per_second": summary["loader_samples_per_second"],
    }


def cost(results: list[Result], full: dict[str, Any]) -> Rows:
    """Each of the full scale's runs takes as long as the rehearsed one of its kind, plus its further steps.

    A step's time is the measured one, times the model's ratio between the two runs' sizes.
    """
    sharing = Counter(result.labels["launch"] for result in results)
    by_kind = {(r.settings.exp_mode, r.labels["kind"], r.ranks): r for r in reversed(results)}
    for experiment, kind, ranks, steps, step_seconds, estimated in full["runs"]:
        row = {
            "exp_mode": experiment,
            "gpus": full["gpus"],
            "estimated_hours": estimated,
            "measured_hours": None,
        }
        if full["shrunk"]:  # other sizes on other hardware say nothing of the cost
            yield {**results[0].label(), **row}
            continue
        result = by_kind[experiment, kind, ranks]
        settings, measured = result.settings, result.summary.get("seconds_per_step") or 0
        model = estimate(settings, ranks, full["gpus"], settings.workers or 0)
        ratio = 1 if math.isnan(step_seconds) else step_seconds / model.step_seconds
        share = _launch_seconds(result) / sharing[result.labels["launch"]]
        seconds = max(share - model.steps * measured, 0) + steps * measured * ratio
        width = ranks * (1 if full["gpus"] else settings.threads or 1)
        yield {**result.label(), **row, "measured_hours": seconds * width / 3600}


def _launch_seconds(result: Result) -> float:
    log = result.folder.parents[1] / "logs" / f"{result.labels['launch']}.log"
    found = re.search(r"after (\d+) seconds\n\Z", log.read_text(errors="replace"))
    return int(found[1]) if found else math.nan
