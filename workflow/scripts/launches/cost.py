"""A run's steps, and a rough model of its time, host memory and disk.

The workflow sizes its jobs by it. A rehearsal measures the time that this only estimates.
"""

import math
from typing import NamedTuple

from revpipe.choices import CIFARS, FOLDERS
from revpipe.experiments.settings import Settings
from revpipe.experiments.sources import is_spec
from revpipe.models.catalog import Architecture
from revpipe.policies.estimates import forward_runs

# The GPU's rate is an assumption, a fifth of an H100's peak in bf16. The others are from AMD EPYC cores.
_GPU_FLOPS, _CORE_FLOPS = 2e14, 4e10
_BLOCK_SECONDS = 2e-3  # for the host to issue one block's passes over a microbatch
_IMAGE_SECONDS = 6e-3  # for a worker to decode and augment an image
_SEARCH_STEPS = 50  # of the usual length, that take as long as the search for the longest context
_SPEC_MEGABYTES = 4000  # for a rank of a user's model, whose size is not known without running it
_SIDES = {"digits": 8, "fashion-mnist": 28, **dict.fromkeys(CIFARS, 32)}
_SAMPLES = {"digits": 1437, "fashion-mnist": 60_000, "imagenet": 1_281_167, **dict.fromkeys(CIFARS, 50_000)}


class Cost(NamedTuple):
    """NaN stands for what the model cannot tell."""

    steps: float
    step_seconds: float
    host_megabytes: float  # of one rank's tensors
    disk_megabytes: float


def estimate(settings: Settings, ranks: int, gpus: bool, workers: int) -> Cost:
    """`settings` are resolved for that many ranks, and `workers` decode the images of a folder."""
    assert settings.batch_size and settings.data_parallel
    steps = _steps(settings)
    if is_spec(settings.model):
        return Cost(steps, math.nan, _SPEC_MEGABYTES, 0)
    arch, stages = settings.architecture, ranks // settings.data_parallel
    length = _sequence_length(settings, arch)
    tokens, parameters = settings.batch_size * length, 12 * arch.depth * arch.width**2
    microbatches = settings.replica_microbatches if settings.microbatch_size else 4 * stages

    passes = 2 + forward_runs(settings.activations)  # backward counts as two
    flops = passes * tokens * (2 * parameters + 4 * arch.depth * length * arch.width) / ranks
    host = _BLOCK_SECONDS * microbatches * arch.depth / stages
    seconds = max(flops / _GPU_FLOPS, host) if gpus else flops / _CORE_FLOPS + host
    if settings.emulate:
        seconds = settings.emulate * passes * microbatches * 2 * arch.depth / stages
    seconds *= 1 + (stages - 1) / microbatches  # the pipeline's bubble
    disk = 3e4
    if settings.exp_mode == "training":
        if settings.dataset in FOLDERS:
            seconds = max(seconds, settings.batch_size * _IMAGE_SECONDS / max(workers, 1))
        seconds *= settings.accumulate
        disk += 12 * parameters * ((settings.keep_checkpoints or 2) if settings.checkpoint_every else 1)
        disk += 400 * steps if math.isfinite(steps) else 0  # the rows, their copy and TensorBoard's
    elif settings.exp_mode == "profiling" and "trace" in settings.measure:
        disk += 3e4 * arch.depth * microbatches
    if "context" in settings.measure and (settings.context_budget or 0) > 16 * parameters / stages:
        steps += _SEARCH_STEPS
    stored = 0 if gpus else 80 * arch.width * arch.depth * tokens
    return Cost(steps, seconds, (16 * parameters * settings.data_parallel + stored) / ranks / 1e6, disk / 1e6)


def _steps(settings: Settings) -> float:
    if settings.exp_mode == "training":
        known = settings.steps or settings.dataset in _SAMPLES
        return settings.training_steps(_SAMPLES.get(settings.dataset or "", 0)) if known else math.nan
    if settings.exp_mode == "profiling":
        return settings.timed_steps + settings.warmup_steps + 2  # for memory and the trace
    return 20  # comparing and copying activations takes about as long as that many


def _sequence_length(settings: Settings, arch: Architecture) -> int:
    side = _SIDES.get(settings.dataset or "", settings.image_size)
    return settings.context if arch.is_language_model else (side // arch.patch_for(side)) ** 2
