"""Run folders as tidy tables. results/README.md describes the columns."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from revpipe.errors import ConfigError
from revpipe.experiments.settings import FORMAT_VERSION, Settings
from revpipe.experiments.sources import is_spec
from revpipe.files import read_text, read_versioned
from revpipe.schedule.actions import Schedule
from revpipe.schedule.table import resolve

Rows = Iterator[dict[str, Any]]
_CURVE_POINTS = 100
_STATE = {"parameter": "parameters", "optimizer": "optimizer", "gradient": "gradients"}
# A user's model may have no twin. These methods' names would then call it what it is not.
_IF_REVERSIBLE = {"store": "reversible-store", "checkpoint": "reversible-checkpoint"}
_IF_ORDINARY = {"reversible-store": "store", "reverse": "recompute", "reverse-float": "recompute"}


@dataclass(frozen=True)
class Result:
    folder: Path
    labels: dict[str, Any]  # what only the configuration knows, such as the run's group and method
    record: dict[str, Any]
    summary: dict[str, Any]

    @staticmethod
    def of(folder: str, **labels: Any) -> "Result":
        files = (Path(folder, f"{name}.json") for name in ("run", "summary"))
        return Result(Path(folder), labels, *(read_versioned(file, FORMAT_VERSION) for file in files))

    @cached_property
    def settings(self) -> Settings:
        return Settings(**self.record["settings"])

    @property
    def ranks(self) -> int:
        return len(self.record["ranks"])

    @cached_property
    def schedule(self) -> Schedule:
        """The one that a replica ran."""
        plan, microbatches = self.record["plan"], self.settings.replica_microbatches
        ranks = self.ranks // (self.settings.data_parallel or 1)
        return resolve(plan["schedule"], ranks, microbatches, plan["chunks_per_rank"], plan.get("lag"))

    @property
    def nodes(self) -> int:
        return len({rank["slurm_node"] or rank["host"] for rank in self.record["ranks"]})

    @property
    def finished(self) -> bool:
        return self.summary["status"] == "finished"

    @property
    def method(self) -> str:
        if not is_spec(self.settings.model):
            return self.labels["method"]
        names = _IF_REVERSIBLE if self.record["architecture"]["reversible"] else _IF_ORDINARY
        return names.get(self.labels["method"], self.labels["method"])

    def predicted_bytes(self, rank: int) -> int | None:
        plan = self.record["plan"] or {}
        peaks = self.summary.get("predicted_activation_bytes") or plan.get("predicted_bytes")
        return peaks[rank % len(peaks)] if peaks else None  # replicas follow one another

    def metrics(self) -> list[dict[str, Any]]:
        file = self.folder / "metrics.jsonl"
        try:
            return [json.loads(line) for line in read_text(file).splitlines()] if self.finished else []
        except json.JSONDecodeError:
            raise ConfigError(f"{file} is damaged or cut short") from None

    def label(self, *settings: str) -> dict[str, Any]:
        """The columns that say which run a row is from."""
        known = {**vars(self.settings), **self.record["architecture"], "ranks": self.ranks}
        known["dataset"] = known["dataset"] or "own data"
        first = self.record["ranks"][0]
        hardware = first["device_name"] if first["gpu"] else f"{first['device_name']} CPU"
        if self.settings.emulate:
            hardware = f"emulated layers on {hardware}"
        names = {
            "run": self.folder.name,
            "group": self.labels["group"],
            "method": self.method,
            "swept": self.labels.get("swept", "{}"),
            "hardware": hardware,
        }
        return {**names, **{name: known[name] for name in settings}}


def profile(result: Result) -> Rows:
    summary, plan = result.summary, result.record["plan"] or {}
    sizes = ("depth", "width", "parameters", "ranks", "num_microbatches", "batch_size", "memory_budget")
    label = result.label("model", "engine", "schedule", "activations", "data_parallel", *sizes)
    label |= {"total_memory": result.settings.total_memory, "emulate": result.settings.emulate}
    seconds = [row["seconds"] for row in result.metrics() if "seconds" in row]
    rates = [label["batch_size"] / step for step in seconds]
    low, high = np.percentile(rates, [25, 75]) if rates else (None, None)
    for rank in range(label["ranks"]):
        by_rank = ("peak_activation_bytes", "peak_rss_bytes", "bytes_sent_per_step", "state_bytes")
        yield {
            **label,
            "series": result.labels["series"],
            "planned_schedule": plan.get("schedule"),
            "status": summary["status"],
            "oversubscribed": summary.get("oversubscribed", False),
            "samples_per_second": summary.get("samples_per_second"),
            "samples_per_second_q1": low,
            "samples_per_second_q3": high,
            "step_seconds": " ".join(f"{step:.5g}" for step in seconds),
            "alternated_in": result.labels["launch"] if result.labels.get("alternate") else "",
            "rank": rank,
            **{key: summary[key][rank] if key in summary else None for key in by_rank},
            "predicted_activation_bytes": result.predicted_bytes(rank),
        }


def context(result: Result) -> Rows:
    found = {
        **result.label("context", "context_budget"),
        "vocabulary": result.record["data"]["classes"],
        **{key: result.summary.get(key) for key in ("longest_context", "total_bytes_at_longest")},
    }
    return (row | found for row in profile(result))


def levels(result: Result) -> Rows:
    label = result.label("schedule", "ranks")
    label["oversubscribed"] = result.summary.get("oversubscribed")
    for rank, own in enumerate(result.summary.get("levels", ())):
        fixed = {f"{kind}_bytes": own[key] for kind, key in _STATE.items()}
        fixed["predicted_activation_bytes"] = result.predicted_bytes(rank)
        for seconds, activations, messages in own["levels"]:
            moving = {
                "seconds": round(seconds, 6),
                "activation_bytes": activations,
                "message_bytes": messages,
            }
            yield {**label, "rank": rank, **moving, **fixed}


def level_passes(result: Result) -> Rows:
    for rank, own in enumerate(result.summary.get("levels", ())):
        for name, start, end in own["passes"]:
            stage, kind, microbatch = re.split("([A-Z])", name)
            action = {"stage": stage, "kind": kind, "microbatch": microbatch}
            yield {**result.label(), "rank": rank, **action, "start": start, "end": end}


def bandwidth(result: Result) -> Rows:
    label = result.label("depth", "ranks", "batch_size", "memory_budget")
    for link in result.summary.get("by_bandwidth", ()):
        yield {
            **label,
            "bandwidth": link["bandwidth"],
            "simulated_samples_per_second": label["batch_size"] / link["seconds_per_step"],
            "unchanged_samples_per_second": label["batch_size"] / link["unchanged_seconds_per_step"],
            **{key: link[key] for key in ("bytes_sent_per_step", "predicted_activation_bytes")},
            "planned_schedule": link["plan"]["schedule"],
            "stages": len(link["plan"]["bounds"]) - 1,
        }


def training(result: Result) -> Rows:
    label = result.label("model", "dataset", "depth", "width", "heads", "parameters", "ranks", "seed")
    yield label | {
        key: result.summary.get(key) for key in ("steps", "test_loss", "test_accuracy", "test_perplexity")
    }


def curves(result: Result) -> Rows:
    """Each row's loss is the mean since the row before, so a long run gives no more rows than a short one."""
    rows, label, losses = result.metrics(), result.label("dataset", "seed"), []
    stride = -(-len(rows) // _CURVE_POINTS)
    for row in rows:
        losses += [row["loss"]] if row["loss"] is not None else []
        if row["step"] % stride == 0 or "test_loss" in row:
            scores = {key: row.get(key) for key in ("test_loss", "test_accuracy", "test_perplexity")}
            yield {**label, "step": row["step"], "loss": np.mean(losses) if losses else None, **scores}
            losses = []


def errors(result: Result) -> Rows:
    label = result.label("stream", "precision", "depth")
    for row in result.metrics():
        whole = {
            "layer": None,
            "name": "all",
            **{k: row[k] for k in ("activation_error", "gradient_error", "gradient_cosine")},
        }
        for layer in (whole, *row["layers"]):
            yield {**label, "step": row["step"], "trained": row["trained"], **layer}


def sample_errors(result: Result) -> Rows:
    """With the last weights that the run measured."""
    label = result.label("stream", "precision", "depth", "ranks")
    for stage in result.summary.get("stages", ()):
        for sample, error in enumerate(stage["sample_errors"]):
            yield {**label, "stage": stage["stage"], "sample": sample, "activation_error": error}


def runs(result: Result) -> Rows:
    record = result.record
    yield {
        **result.label("exp_mode", "ranks"),
        "folder": str(result.folder),
        "status": result.summary["status"],
        "started": record["started"],
        "cores": record["ranks"][0]["cores"],
        "nodes": result.nodes,
        "backend": record["backend"],
        "kernels": record.get("kernels"),
        **{name: record["packages"][name] for name in ("python", "torch", "revpipe")},
        "revision": record["source"]["revision"],
        "source_sha256": record["source"]["sha256"],
        "image_digest": record["image_digest"],
        "data_sha256": record["data"]["sha256"],
    }
