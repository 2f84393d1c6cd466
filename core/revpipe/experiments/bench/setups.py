"""The benchmark's models and batches, and who competes on them."""

from typing import Any

Entries = dict[str, dict[str, Any]]

_TRANSFORMER = {"dataset": "text", "context": 128, "tied": False, "heads": 4}
_DEEP = {**_TRANSFORMER, "width": 128, "microbatch_size": 16, "num_microbatches": 4}
_PAIRED = {**_TRANSFORMER, "num_microbatches": 4, "steps": 100}
_REPLICATED = {**_TRANSFORMER, "par_mode": "dp", "num_microbatches": 8, "steps": 60}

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
    "deep-96": {**_DEEP, "depth": 96, "steps": 5},
    "replicas-48": {**_REPLICATED, "depth": 48, "width": 128, "context": 64, "microbatch_size": 4},
    "replicas-long": {
        **_REPLICATED,
        "depth": 32,
        "width": 32,
        "heads": 1,
        "context": 1024,
        "microbatch_size": 1,
    },
    "one-process": {**_DEEP, "depth": 12, "num_microbatches": 1, "steps": 9},
    "one-gpu": {
        **_TRANSFORMER,
        **{"depth": 24, "width": 768, "heads": 12, "context": 1024, "precision": "bf16"},
        **{"microbatch_size": 16, "num_microbatches": 2, "steps": 20},
    },
}
ONE_RANK = ("one-process", "one-gpu")
LIKE_FOR_LIKE = ("narrow-8", "wide-6")  # here every policy competes, and elsewhere the frugal ones
REPLICATED = ("replicas-48", "replicas-long")
BASELINES = ("torch-1f1b-store", "torch-1f1b-checkpoint")  # ratios of speed are taken against these

ORDINARY: dict[str, Any] = {"model": "gpt-tiny"}
REVERSIBLE: dict[str, Any] = {"model": "revgpt-tiny"}


def _peer(engine: str, policy: str) -> Entries:
    return {f"{engine}-1f1b-{policy}": {**ORDINARY, "engine": engine, "activations": policy}}


def like_for_like() -> Entries:
    """Return each policy with default settings, beside torch's nearest."""
    return {
        **_peer("torch", "store"),
        **_peer("torch", "checkpoint"),
        "revpipe-store-1f1b": {**ORDINARY, "activations": "store"},
        "revpipe-store-exact-1f1b": {**REVERSIBLE, "activations": "store"},
        "revpipe-checkpoint-1f1b": {**ORDINARY, "activations": "checkpoint"},
        "revpipe-reverse": REVERSIBLE,
    }


def replicated() -> Entries:
    return {
        "ddp-store": {**ORDINARY, "engine": "ddp", "activations": "store"},
        "revpipe-store": {**ORDINARY, "activations": "store"},
    }


def with_offloading() -> Entries:
    """Only a GPU has somewhere to offload to."""
    return {
        **like_for_like(),
        **_peer("torch", "offloaded"),
        "revpipe-offload": {**ORDINARY, "activations": "offload"},
    }


def frugal(deepspeed: bool) -> Entries:
    return {
        **_peer("torch", "store"),
        **_peer("torch", "checkpoint"),
        **_peer("torch", "nested"),
        **(_peer("deepspeed", "checkpoint") if deepspeed else {}),
        "revpipe-checkpoint": {**ORDINARY, "activations": "checkpoint"},
        "revpipe-nested": {**ORDINARY, "activations": "nested"},
        "revpipe-reverse": REVERSIBLE,
        "revpipe-reverse-chunked": {**REVERSIBLE, "branch_chunks": 4},
        "revpipe-restart": {**REVERSIBLE, "activations": "restart"},
        "revpipe-reverse-stage": {**REVERSIBLE, "activations": "reverse-stage"},
    }


def alone(revlib: bool) -> Entries:
    return {
        "revpipe-store": {**ORDINARY, "activations": "store"},
        "revpipe-reverse": REVERSIBLE,
        "revpipe-reverse-fp32": {**REVERSIBLE, "stream": "fp32"},
        **({"revlib": {**REVERSIBLE, "engine": "revlib"}} if revlib else {}),
    }
