"""Which runs make each tidy table, and which tidy tables make each figure and table."""

from typing import NamedTuple


class Source(NamedTuple):
    module: str  # the one that builds it
    experiments: tuple[str, ...]
    group: str | None = None  # None: all the experiments' groups


TIDY = {
    "throughput": Source("tidy", ("profiling",), "throughput"),
    "memory": Source("tidy", ("profiling",), "memory"),
    "scaling": Source("tidy", ("profiling",), "scaling"),
    "frontier": Source("tidy", ("profiling",), "frontier"),
    "passes": Source("replays", ("profiling",), "timeline"),
    "breakdown": Source("replays", ("profiling",), "timeline"),
    "simulated": Source("replays", ("profiling",), "scaling"),
    "training": Source("tidy", ("training",)),
    "curves": Source("tidy", ("training",)),
    "errors": Source("tidy", ("actv_err",)),
    "runs": Source("tidy", ("training", "profiling", "actv_err")),
}

FIGURES = {
    "throughput": ("throughput",),
    "memory": ("memory",),
    "scaling": ("scaling", "simulated"),
    "frontier": ("frontier",),
    "timeline": ("passes",),
    "breakdown": ("breakdown",),
    "schedules": (),
    "training": ("curves",),
    "activation_error": ("errors",),
    "gradient_error": ("errors",),
}

TABLES = {
    "models": ("training",),
    "accuracy": ("training",),
    "performance": ("frontier",),
    "traffic": ("frontier",),
    "environment": ("runs",),
    "claims": ("memory", "errors", "training", "throughput"),
}

FORMATS = ("tex", "csv", "md")
