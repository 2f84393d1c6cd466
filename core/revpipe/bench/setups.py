"""The benchmark's models and batches, and who competes on them."""

from typing import Any

Entries = dict[str, dict[str, Any]]

_TRANSFORMER = {"dataset": "text", "context": 128, "tied": False, "heads": 4}
_DEEP = {**_TRANSFORMER, "width": 128, "microbatch_size": 16, "num_microbatches": 4}
_PAIRED = {**_TRANSFORMER, "num_microbatches": 4, "steps": 100}

# `steps` is the number of timed rounds; with none, only memory is measured.
SETUPS: Entries = {
    "narrow-8": {**_PAIRED, "depth": 8, "width": 128, "context": 49, "microbatch_size": 8},
    "wide-6": {**_PAIRED, "depth": 6, "width": 256, "microbatch_size": 4, "steps": 60},
    "wide-12": {
        **_TRANSFORMER,
        "depth": 12,
        "width": 256,
        "microbatch_size": 4,
        "num_microbatches": 16,
        "steps": 5,
    },
    "deep-12": {**_DEEP, "depth": 12, "steps": 7},
    "deep-48": {**_DEEP, "depth": 48, "steps": 5},
    "deep-96": {**_DEEP, "depth": 96},
    "one-process": {**_DEEP, "depth": 12, "num_microbatches": 1, "steps": 9},
}
LIKE_FOR_LIKE = ("narrow-8", "wide-6")  # here both sides run 1F1B, and nothing is planned
FRONTIER_ONLY = ("deep-48",)  # here nobody competes with stored activations
# Every ratio of speed is taken against these two, besides the fastest peer.
BASELINES = ("torch-1f1b-store", "torch-1f1b-checkpoint")

_ORDINARY, _REVERSIBLE = {"model": "gpt-tiny"}, {"model": "revgpt-tiny"}
_TORCH_CHUNKS = {
    "1f1b": 1,
    "gpipe": 1,
    "interleaved": 2,
    "looped-bfs": 2,
    "zb-h1": 2,
    "zb-v": 2,
    "dualpipe-v": 2,
}


def peers(deepspeed: bool) -> Entries:
    """torch's seven schedules and DeepSpeed's one, with and without a checkpoint a block."""
    kinds = [("torch", *item) for item in _TORCH_CHUNKS.items()] + [("deepspeed", "1f1b", 1)] * deepspeed
    return {
        f"{engine}-{schedule}-{mode}": {
            **_ORDINARY,
            "engine": engine,
            "schedule": schedule,
            "chunks_per_rank": chunks,
            "activations": mode,
        }
        for engine, schedule, chunks in kinds
        for mode in ("store", "checkpoint")
    }


def like_for_like() -> Entries:
    """Each policy with default settings, beside torch's nearest."""
    return {
        **{name: own for name, own in peers(deepspeed=False).items() if name in BASELINES},
        "revpipe-store-1f1b": {**_ORDINARY, "activations": "store"},
        "revpipe-store-exact-1f1b": {**_REVERSIBLE, "activations": "store"},
        "revpipe-checkpoint-1f1b": {**_ORDINARY, "activations": "checkpoint"},
        "revpipe-reverse": _REVERSIBLE,
    }


def frugal() -> Entries:
    return {"revpipe-reverse": _REVERSIBLE, "revpipe-reverse-chunked": {**_REVERSIBLE, "branch_chunks": 4}}


def fast(budgets: dict[str, int]) -> Entries:
    """`budgets` are the checkpointing peers' peaks."""
    planned = {**_REVERSIBLE, "schedule": "auto", "activations": "auto"}
    return {
        "revpipe-reverse-interleaved": {**_REVERSIBLE, "schedule": "interleaved"},
        "revpipe-store-1f1b": {**_ORDINARY, "activations": "store"},
        "revpipe-store": {**_ORDINARY, "activations": "store", "schedule": "auto"},
        "revpipe-store-exact": {**_REVERSIBLE, "activations": "store", "schedule": "auto"},
        **{
            f"revpipe-auto-within-{peer}": {**planned, "memory_budget": budget}
            for peer, budget in budgets.items()
        },
    }


def alone(revlib: bool) -> Entries:
    return {
        "revpipe-store": {**_ORDINARY, "activations": "store"},
        "revpipe-reverse": _REVERSIBLE,
        "revpipe-reverse-fp32": {**_REVERSIBLE, "stream": "fp32"},
        **({"revlib": {**_REVERSIBLE, "engine": "revlib"}} if revlib else {}),
    }
