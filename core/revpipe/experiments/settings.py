"""Every setting of a run. Each field is a command-line flag and a key of `config.yaml`.

This file imports no torch, so that bad settings are refused before anything loads. Nor does it import
pydantic, which `make gpu-check` cannot count on. `parsing.py` reads the values that people type.
"""

import math
import os
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from revpipe.choices import (
    ACTIVATIONS,
    DATASETS,
    FOLDERS,
    MAX_MICROBATCHES,
    NEED_A_PATH,
    STREAMS,
    TEXTS,
    TOKEN_TYPES,
    count,
)
from revpipe.errors import ConfigError
from revpipe.experiments.sources import is_spec
from revpipe.models import architecture
from revpipe.models.catalog import MODELS, Architecture, ordinary_twin
from revpipe.schedule.generators import SCHEDULES, placement

FORMAT_VERSION = 3  # of a run's files. It stands here so that reading them loads no torch
MEASURES = ("time", "memory", "trace", "context", "levels", "prediction", "bandwidth")
_OF_REVPIPE = MEASURES[4:]
_EMULATED = {"time", "memory", "prediction"}
_EXP_MODES = ("training", "profiling", "actv_err", "check")
_RECIPE = ("augment_magnitude", "augment_operations", "random_erasing")
_PAR_MODES = ("none", "dp", "pp", "dp+pp", "ddp", "fsdp")
_DATA_PARALLEL_PEERS = ("ddp", "fsdp")
_ENGINES = ("revpipe", "torch", "deepspeed", "revlib", *_DATA_PARALLEL_PEERS)
# Settings that a resumed run keeps unless they are given again, with their values for a new run.
LASTING = {"checkpoint_every": 0, "keep_checkpoints": 2}


def _flag(group: str, default: Any, text: str, *options: str, layout: bool = False, **bounds: float) -> Any:
    """`layout` marks what changes where and how a run is computed, but not what: a resume may change it."""
    text = text.replace("OPTIONS", ", ".join(options))
    metadata = {"group": group, "help": text, "options": options, "layout": layout, "bounds": bounds}
    return field(default=default, metadata=metadata)


_run, _model, _data = partial(_flag, "run"), partial(_flag, "model"), partial(_flag, "data")
_parallel, _training = partial(_flag, "parallelism"), partial(_flag, "training")
_profiling = partial(_flag, "profiling")


@dataclass(frozen=True)
class Settings:
    exp_mode: str = _run("training", "training, profiling, actv_err, or check (of the site)", *_EXP_MODES)
    out: str | None = _run(None, "the run's folder (default: a new one under runs/)", layout=True)
    resume: bool = _run(False, "go on from the folder's last checkpoint, if it holds a run", layout=True)
    overwrite: bool = _run(False, "replace a run in the folder that is not resumed", layout=True)
    seed: int = _run(0, "of the weights, the data's order and dropout", ge=0, le=2**32)
    timeout: float = _run(600.0, "seconds to wait for another rank", layout=True, ge=0.1, le=1e8)
    device: str = _run("auto", "auto, cpu or cuda (also ROCm)", "auto", "cpu", "cuda", layout=True)
    threads: int | None = _run(None, "CPU threads of each rank", layout=True, ge=1, le=4096)
    deterministic: bool | None = _run(
        None,
        "on a GPU, use only kernels that repeat their bits (default: true, except when profiling)",
        layout=True,
    )

    par_mode: str = _parallel("pp", "OPTIONS", *_PAR_MODES, layout=True)
    data_parallel: int | None = _parallel(None, "replicas under dp+pp (default: 2)", layout=True, ge=1)
    batch_size: int | None = _parallel(None, "samples a step, on all replicas (default: 64)", ge=1, le=2**24)
    microbatch_size: int | None = _parallel(None, "any two of the three sizes give the third", ge=1)
    num_microbatches: int | str | None = _parallel(
        None, "over all replicas (default: 4), or auto", ge=1, le=MAX_MICROBATCHES
    )
    schedule: str = _parallel("1f1b", f"{', '.join(SCHEDULES)}, auto or a CSV file", layout=True)
    chunks_per_rank: int | None = _parallel(
        None, "stages a rank (default: 2 if interleaved, looped-bfs or tapered-v)", layout=True, ge=1
    )
    partition: str | None = _parallel(
        None,
        "cost (the default), even, parameters, time, layers a stage (5,4,5) or the names that begin stages",
        layout=True,
    )
    activations: str = _parallel(
        "reverse", "OPTIONS (the last is for torch's engines)", *ACTIVATIONS, "auto", "offloaded", layout=True
    )
    memory_budget: int | None = _parallel(None, "activation memory a rank, such as 500MiB", layout=True)
    total_memory: int | None = _parallel(
        None, "all memory a rank, with weights, gradients and optimizer state, such as 80GiB", layout=True
    )
    plan: str | None = _parallel(None, "follow this plan.json", layout=True)

    model: str = _model("revvit-tiny", f"package.module:factory for your own, or {', '.join(MODELS)}")
    ordinary: bool = _model(False, "take the model's ordinary twin, if it has one")
    spec_files: tuple[str, ...] | None = _model(
        None, "files or folders that your spec reads; a change makes another run", layout=True
    )
    depth: int | None = _model(None, "blocks, if not the named model's", ge=1, le=10_000)
    width: int | None = _model(None, "channels, if not the named model's", ge=1, le=2**20)
    heads: int | None = _model(None, "attention heads, if not the named model's", ge=1)
    patch: int | None = _model(None, "a patch's side in pixels", ge=1)
    tied: bool = _model(True, "a language model's head shares the embedding's weight; never at 8b or 70b")
    loss_chunk: int | None = _model(
        None,
        "positions whose logits a built-in language model holds at once (default: 1024)",
        layout=True,
        ge=1,
    )
    dropout: float = _model(0.0, "on each branch's output", ge=0, le=0.99)
    drop_path: float = _model(0.0, "stochastic depth at the last block", ge=0, le=0.99)
    stream: str = _model("exact", "OPTIONS", *STREAMS)
    fraction_bits: int | str = _model("auto", "of the exact stream, or auto to follow its size", ge=0, le=30)
    branch_chunks: int = _model(1, "run each reversible branch on this many slices of a microbatch", ge=1)
    precision: str = _model("fp32", "fp32, or bf16 or fp16 autocast", "fp32", "bf16", "fp16")
    compile: bool = _model(False, "torch.compile each layer")
    weights: str | None = _model(None, "start from a run folder, checkpoint or safetensors file")
    weight_scale: float = _model(1.0, "actv_err multiplies initial branch matrices by this", ge=0, le=1e6)

    dataset: str | None = _data(None, f"{', '.join(DATASETS)} (default: the spec's, digits, or else text)")
    data_dir: str | None = _data(None, "the data set's folder or file", layout=True)
    image_size: int = _data(224, "side to which a folder's images are brought", ge=1, le=8192)
    context: int = _data(64, "tokens in a sample of text", ge=1)
    # A run that was read with another type has another digest of its data.
    token_type: str | None = _data(None, "of a .bin file with no header: OPTIONS", *TOKEN_TYPES, layout=True)
    vocabulary: int | None = _data(None, "of the data set tokens (default: largest + 1)", ge=1, le=2**24)
    workers: int | None = _data(
        None,
        "processes that load samples (default: 4 for a folder of images, else 0)",
        layout=True,
        ge=0,
        le=256,
    )
    augment: bool = _data(True, "crop and flip CIFAR, and also RandAugment a folder's images")
    augment_magnitude: float = _data(9.0, "RandAugment's, out of 10", ge=0, le=10)
    augment_operations: int = _data(2, "RandAugment's draws", ge=0, le=100)
    random_erasing: float = _data(0.0, "share of a folder's images with a rectangle erased", ge=0, le=1)
    mixup: float = _data(0.0, "mixup's alpha", ge=0)
    cutmix: float = _data(0.0, "CutMix's alpha", ge=0)
    label_smoothing: float = _data(0.0, "of the training loss on images", ge=0, le=1)

    steps: int | None = _training(
        None, "optimizer steps (default: by --epochs), or timed steps (default: 5)", ge=1
    )
    epochs: float | None = _training(None, "instead of --steps (default: 20 on digits, else 1)", gt=0, le=1e9)
    accumulate: int = _training(1, "batches in an optimizer step", ge=1)
    lr: float = _training(2e-3, "AdamW's peak learning rate", ge=0)
    weight_decay: float = _training(0.05, "on matrices and kernels", ge=0)
    warmup: float = _training(0.1, "share of the steps before the cosine decay", ge=0, le=1)
    clip: float = _training(1.0, "limit of the global gradient norm; 0 for none", ge=0)
    eval_every: int = _training(0, "steps between evaluations; 0 for the end only", ge=0)
    eval_samples: int | None = _training(None, "evaluate on at most this many samples", ge=1)
    checkpoint_every: int | None = _training(
        None,
        "steps between checkpoints (default: 0, for the end only, or a resumed run's own)",
        layout=True,
        ge=0,
    )
    keep_checkpoints: int | None = _training(
        None, "how many of the newest stay (default: 2, or a resumed run's own)", layout=True, ge=1
    )
    stop_after: int | None = _training(None, "save a checkpoint and stop at this step", layout=True, ge=1)
    skip_steps: int = _training(0, "how many steps that fail, as on a NaN, are left out", layout=True, ge=0)
    time_limit: float | None = _training(None, "save and stop after this many minutes", layout=True, ge=0)

    measure: str = _profiling("memory,time,trace", f"any of {', '.join(MEASURES)}")
    warmup_steps: int = _profiling(1, "untimed steps", ge=0)
    context_budget: int | None = _profiling(
        None, "all memory a rank, within which --measure=context finds a Llama's longest context"
    )
    emulate: float | None = _profiling(
        None, "time branches that wait this many seconds a pass, in place of computing", gt=0, le=60
    )
    engine: str = _profiling("revpipe", "OPTIONS (all but the first are peers)", *_ENGINES)

    @property
    def architecture(self) -> Architecture:
        """The built-in model's sizes."""
        sizes = ("depth", "width", "heads", "patch", "dropout", "drop_path")
        changes = {name: getattr(self, name) for name in (*sizes, "stream", "fraction_bits", "branch_chunks")}
        return architecture(self.model, **changes, tied=None if self.tied else False)

    @property
    def timed_steps(self) -> int:
        """The number of steps that profiling times."""
        return (self.steps or 5) if "time" in self.measure else 0

    def training_steps(self, samples: int) -> int:
        """Return the number of optimizer steps on a training set of that size."""
        assert self.batch_size
        epochs = self.epochs or (20 if self.dataset == "digits" else 1)
        return self.steps or math.ceil(epochs * samples / (self.batch_size * self.accumulate))

    @property
    def replica_microbatches(self) -> int:
        assert isinstance(self.num_microbatches, int) and self.data_parallel
        return -(-self.num_microbatches // self.data_parallel)

    @property
    def is_timed(self) -> bool:
        """It is true if the run's results depend on the machine's speed."""
        return self.exp_mode == "profiling" and not {*self.measure.split(",")} <= {"memory", "prediction"}

    @property
    def asked_microbatches(self) -> int | str:
        """The `num_microbatches` that the run gives to its Pipeline."""
        return "auto" if self.num_microbatches == "auto" else self.replica_microbatches

    def with_microbatches(self, chosen: int | None) -> "Settings":
        """Return them with the number that the planner chose for a replica, if it did."""
        if not chosen:
            return self
        assert self.batch_size and self.data_parallel
        number = min(chosen * self.data_parallel, self.batch_size)
        return replace(self, num_microbatches=number, microbatch_size=-(-self.batch_size // number))

    def identity(self) -> dict[str, Any]:
        """Return the settings that decide the result."""
        layout = {item.name for item in fields(self) if item.metadata["layout"]}
        if self.exp_mode == "profiling":  # it measures the layout
            layout = {"out", "resume", "overwrite", "timeout", "data_dir", "spec_files"}
        return {name: value for name, value in asdict(self).items() if name not in layout}

    def resolved(self, world: int) -> "Settings":
        """Check that they fit together on that many ranks, and fill in those that follow from others."""
        arch = None if is_spec(self.model) else self.architecture
        if arch and self.ordinary:
            return replace(self, model=ordinary_twin(self.model), ordinary=False).resolved(world)
        is_baseline = self.exp_mode == "profiling" and arch and not arch.reversible
        if self.par_mode in _DATA_PARALLEL_PEERS and self.engine == "revpipe" and is_baseline:
            policy = "checkpoint" if self.activations == "reverse" else self.activations
            return replace(self, engine=self.par_mode, activations=policy).resolved(world)
        usual_chunks = SCHEDULES[self.schedule].usual_chunks if self.schedule in SCHEDULES else 1
        done = replace(
            self,
            **self._sizes(),  # type: ignore[arg-type]
            data_parallel=self._replicas(world),
            chunks_per_rank=self.chunks_per_rank or usual_chunks,
        )
        if dataset := self.dataset or (arch and arch.dataset):  # else the user's spec will say
            if arch and (dataset in TEXTS) != arch.is_language_model:
                raise ConfigError(f"the model {self.model} cannot learn from the data set {dataset}")
            done = done.with_dataset(dataset)
        assert done.data_parallel and done.batch_size and done.chunks_per_rank
        if self.schedule in SCHEDULES and self.engine == "revpipe":
            placement(self.schedule, world // done.data_parallel, done.chunks_per_rank)
        if done.batch_size < done.data_parallel:
            raise ConfigError(f"a batch of {done.batch_size} cannot feed {done.data_parallel} replicas")
        self._check_experiment(arch)
        self._check_engine(arch)
        if "context" in self.measure:
            self._check_context_search(arch)
        if self.emulate:
            self._check_emulation(arch)
        return done

    def _check_experiment(self, arch: Architecture | None) -> None:
        if self.steps and self.epochs:
            raise ConfigError("give steps or epochs, not both")
        if self.resume and not self.out:
            raise ConfigError("--resume needs --out, the folder of the run")
        if arch and self.spec_files:
            raise ConfigError(f"spec-files is for a spec of your own, not {self.model}")
        if self.weights and self.exp_mode == "profiling":
            raise ConfigError("profiling takes no --weights")
        if self.weights and self.out:
            weights = Path(self.weights).resolve()
            if weights.is_dir() and weights.is_relative_to(Path(self.out).resolve()):
                raise ConfigError(f"--weights {self.weights} lies in --out, where this run would replace it")
        if self.plan and ("prediction" in self.measure or "bandwidth" in self.measure):
            raise ConfigError("to measure prediction or bandwidth, give the settings and no --plan")
        if self.weight_scale != 1 and (self.exp_mode != "actv_err" or self.weights):
            raise ConfigError("weight-scale is for actv_err on initial weights")
        if self.exp_mode == "actv_err" and arch and not arch.reversible:
            raise ConfigError(f"actv_err needs a reversible model, not {self.model}")
        if self.exp_mode == "actv_err" and self.num_microbatches == "auto":
            raise ConfigError("actv_err plans nothing, so num-microbatches cannot be auto")

    def _check_engine(self, arch: Architecture | None) -> None:
        if self.schedule == "dualpipe-v" and self.engine != "torch":
            raise ConfigError("dualpipe-v is a schedule of the engine torch only")
        if self.engine == "revpipe":
            if self.activations == "offloaded":
                raise ConfigError(
                    "offloaded is for the engines torch, ddp and fsdp; revpipe's own is offload"
                )
        elif self.exp_mode != "profiling":
            raise ConfigError(f"the engine {self.engine} is for profiling only")
        elif not arch:
            raise ConfigError(f"the engine {self.engine} takes only built-in models, not {self.model}")
        elif any(name in self.measure for name in _OF_REVPIPE):
            raise ConfigError(f"only the engine revpipe can measure {', '.join(_OF_REVPIPE)}")
        elif self.num_microbatches == "auto":
            raise ConfigError("only revpipe can choose num-microbatches")

    def _check_context_search(self, arch: Architecture | None) -> None:
        if not (arch and arch.family == "llama"):
            raise ConfigError(
                f"measure context needs a built-in Llama, which takes any length, not {self.model}"
            )
        if not self.context_budget:
            raise ConfigError("measure context needs --context-budget, such as 16GiB")
        if self.engine == "deepspeed":
            raise ConfigError("the engine deepspeed cannot measure context")

    def _check_emulation(self, arch: Architecture | None) -> None:
        needs = {
            "profiling": self.exp_mode == "profiling",
            "the engine revpipe": self.engine == "revpipe",
            "a built-in transformer": arch and arch.family != "resnet",
            "activations store or reverse": self.activations in ("store", "reverse"),
            "a fixed schedule and microbatch": "auto" not in (self.schedule, self.num_microbatches),
            "no budget": not (self.memory_budget or self.total_memory),
            "whole, uncompiled branches": self.branch_chunks == 1 and not self.compile,
            "measures among time, memory and prediction": {*self.measure.split(",")} <= _EMULATED,
        }
        if unmet := [need for need, is_met in needs.items() if not is_met]:
            raise ConfigError(f"--emulate needs {unmet[0]}")

    def with_dataset(self, name: str | None) -> "Settings":
        """Return them with the built-in data set that the run reads, or None if the spec brings its own."""
        if name in NEED_A_PATH and not self.data_dir:
            raise ConfigError(f"the data set {name} needs --data-dir")
        if name == "text" and not self.dataset and self.data_dir and _looks_like_tokens(self.data_dir):
            raise ConfigError(
                f"{self.data_dir} does not look like text; pass --dataset=tokens, or --dataset=text if it is"
            )
        if name in TEXTS and (self.mixup or self.cutmix or self.label_smoothing):
            raise ConfigError("mixup, cutmix and label-smoothing are for images")
        if name not in FOLDERS and any(getattr(self, key) != getattr(Settings, key) for key in _RECIPE):
            raise ConfigError(
                "augment-magnitude, augment-operations and random-erasing are for a folder of images"
            )
        if name not in ("tokens", None) and (self.token_type or self.vocabulary):
            raise ConfigError(f"token-type and vocabulary are for the data set tokens, not {name}")
        usual_workers = 4 if name in FOLDERS else 0
        return replace(self, dataset=name, workers=usual_workers if self.workers is None else self.workers)

    def _sizes(self) -> dict[str, int]:
        batch, each, number = self.batch_size, self.microbatch_size, self.num_microbatches
        if isinstance(number, str):
            if each:
                raise ConfigError("num-microbatches auto chooses microbatch-size, so give batch-size instead")
            return {"batch_size": batch or 64}
        if batch and each and number and batch != each * number:
            raise ConfigError(f"batch-size {batch} is not microbatch-size {each} × num-microbatches {number}")
        if batch and each and batch % each:
            raise ConfigError(f"batch-size {batch} is not a multiple of microbatch-size {each}")
        if batch and number and number > batch:
            raise ConfigError(f"batch-size {batch} cannot be split into num-microbatches {number}")
        number = number or (batch // each if batch and each else min(4, batch or 4))
        batch = batch or (each or -(-64 // number)) * number
        count("num-microbatches", number, MAX_MICROBATCHES)
        return {"batch_size": batch, "microbatch_size": -(-batch // number), "num_microbatches": number}

    def _replicas(self, world: int) -> int:
        replicas = {"none": 1, "pp": 1, "dp+pp": self.data_parallel or 2}.get(self.par_mode, world)
        if self.par_mode == "none" and world > 1:
            raise ConfigError(f"par-mode none is for one process, but {world} were started")
        if self.data_parallel not in (None, replicas):
            raise ConfigError(
                f"data-parallel {self.data_parallel} contradicts par-mode {self.par_mode} on {world} ranks"
            )
        if world % replicas:
            raise ConfigError(
                f"{world} ranks cannot be divided into {replicas} replicas; set --data-parallel"
            )
        return replicas


def _looks_like_tokens(path: str) -> bool:
    """Say whether that is a file of tokens. Text has no zero bytes."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return path.lower().endswith((".bin", ".npy")) or b"\0" in file.read(2**16)
