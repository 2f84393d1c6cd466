"""Every setting of a run. Each field is a command-line flag and a key of `config.yaml`.

No torch here, so that bad settings are refused before anything loads.
"""

import os
from collections.abc import Callable, Mapping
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
    choose,
    count,
    dataset_named,
    suggestion,
)
from revpipe.errors import ConfigError
from revpipe.experiments.sources import is_spec, model_named
from revpipe.experiments.values import real, size, switch, whole
from revpipe.models import architecture
from revpipe.models.catalog import MODELS, Architecture, ordinary_twin
from revpipe.schedule.generators import SCHEDULES, placement
from revpipe.schedule.table import is_file

Parser = Callable[[str, Any], Any]
MEASURES = ("time", "memory", "trace", "levels", "prediction", "bandwidth")
_OF_REVPIPE = MEASURES[3:]
_EXP_MODES = ("training", "profiling", "actv_err", "check")
_RECIPE = ("augment_magnitude", "augment_operations", "random_erasing")
_PAR_MODES = ("none", "dp", "pp", "dp+pp", "ddp", "fsdp")
_DATA_PARALLEL_PEERS = ("ddp", "fsdp")
_ENGINES = ("revpipe", "torch", "deepspeed", "revlib", *_DATA_PARALLEL_PEERS)
# Settings that a resumed run keeps unless they are given again, with their values for a new run.
LASTING = {"checkpoint_every": 0, "keep_checkpoints": 2}


def _text(what: str, value: Any) -> str:
    if isinstance(value, list | dict) or value == "":
        raise ConfigError(f"{what} must be a path, not {value!r}")
    return os.path.expanduser(str(value))


def _one_of(*options: str) -> Parser:
    return lambda what, value: choose(what, value, options)


def _items(value: Any) -> list[str]:
    return [
        str(item).strip() for item in (value if isinstance(value, list | tuple) else str(value).split(","))
    ]


def _paths(what: str, value: Any) -> tuple[str, ...]:
    return tuple(_text(what, item) for item in _items(value))


def _schedule(what: str, value: Any) -> str:
    return str(value) if is_file(str(value)) else choose(what, value, (*SCHEDULES, "auto", "dualpipe-v"))


def _microbatches(what: str, value: Any) -> int | str:
    return "auto" if str(value).strip().lower() == "auto" else whole(what, value, most=MAX_MICROBATCHES)


def _fraction_bits(what: str, value: Any) -> int | str:
    return "auto" if str(value).strip().lower() == "auto" else whole(what, value, least=0, most=30)


def _looks_like_tokens(path: str | None) -> bool:
    """Text has no zero bytes, unless it is UTF-16 behind its mark."""
    if not (path and os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        start = file.read(2**16)
    is_binary = b"\0" in start and not start.startswith((b"\xff\xfe", b"\xfe\xff"))
    return is_binary or path.lower().endswith((".bin", ".npy"))


def _measures(what: str, value: Any) -> str:
    return ",".join(sorted({choose(what, item, MEASURES) for item in _items(value)}))


def _flag(default: Any, parse: Parser, group: str, text: str, *, layout: bool = False) -> Any:
    """`layout` marks what changes where and how a run is computed, but not what: a resume may change it."""
    return field(default=default, metadata={"parse": parse, "group": group, "help": text, "layout": layout})


_count0, _share = partial(whole, least=0), partial(real, most=1.0)
_rate = partial(real, most=0.99)


@dataclass(frozen=True)
class Settings:
    exp_mode: str = _flag(
        "training", _one_of(*_EXP_MODES), "run", "training, profiling, actv_err, or check (of the site)"
    )
    out: str | None = _flag(
        None, _text, "run", "the run's folder (default: a new one under runs/)", layout=True
    )
    resume: bool = _flag(
        False, switch, "run", "go on from the folder's last checkpoint, if it holds a run", layout=True
    )
    overwrite: bool = _flag(
        False, switch, "run", "replace a run in the folder that is not resumed", layout=True
    )
    seed: int = _flag(
        0, partial(whole, least=0, most=2**32), "run", "of the weights, the data's order and dropout"
    )
    timeout: float = _flag(
        600.0, partial(real, least=0.1, most=1e8), "run", "seconds to wait for another rank", layout=True
    )
    device: str = _flag(
        "auto", _one_of("auto", "cpu", "cuda"), "run", "auto, cpu or cuda (also ROCm)", layout=True
    )
    threads: int | None = _flag(
        None, partial(whole, most=4096), "run", "CPU threads of each rank", layout=True
    )
    deterministic: bool | None = _flag(
        None,
        switch,
        "run",
        "on a GPU, use only kernels that repeat their bits (default: true, except when profiling)",
        layout=True,
    )

    par_mode: str = _flag("pp", _one_of(*_PAR_MODES), "parallelism", ", ".join(_PAR_MODES), layout=True)
    data_parallel: int | None = _flag(
        None, whole, "parallelism", "replicas under dp+pp (default: 2)", layout=True
    )
    batch_size: int | None = _flag(
        None, partial(whole, most=2**24), "parallelism", "samples a step, over all replicas (default: 64)"
    )
    microbatch_size: int | None = _flag(
        None, whole, "parallelism", "any two of the three sizes give the third"
    )
    num_microbatches: int | str | None = _flag(
        None, _microbatches, "parallelism", "over all replicas (default: 4), or auto"
    )
    schedule: str = _flag(
        "1f1b", _schedule, "parallelism", f"{', '.join(SCHEDULES)}, auto or a CSV file", layout=True
    )
    chunks_per_rank: int | None = _flag(
        None, whole, "parallelism", "stages a rank (default: 2 if interleaved or looped-bfs)", layout=True
    )
    partition: str | None = _flag(
        None,
        lambda _, v: ",".join(_items(v)),
        "parallelism",
        "cost (the default), even, parameters, time, layers a stage (5,4,5) or the names that begin stages",
        layout=True,
    )
    activations: str = _flag(
        "reverse",
        _one_of(*ACTIVATIONS, "auto", "offloaded"),
        "parallelism",
        f"{', '.join(ACTIVATIONS)} or auto; for torch's engines also offloaded",
        layout=True,
    )
    memory_budget: int | None = _flag(
        None, size, "parallelism", "activation memory a rank, such as 500MiB", layout=True
    )
    plan: str | None = _flag(None, _text, "parallelism", "follow this plan.json", layout=True)

    model: str = _flag(
        "revvit-tiny", model_named, "model", f"package.module:factory for your own, or {', '.join(MODELS)}"
    )
    ordinary: bool = _flag(False, switch, "model", "take the model's ordinary twin, if it has one")
    spec_files: tuple[str, ...] | None = _flag(
        None,
        _paths,
        "model",
        "files or folders that your spec reads; a change makes another run",
        layout=True,
    )
    depth: int | None = _flag(None, partial(whole, most=10_000), "model", "blocks, if not the named model's")
    width: int | None = _flag(None, partial(whole, most=2**20), "model", "channels, if not the named model's")
    heads: int | None = _flag(None, whole, "model", "attention heads, if not the named model's")
    patch: int | None = _flag(None, whole, "model", "a patch's side in pixels")
    tied: bool = _flag(True, switch, "model", "a GPT's head shares the embedding's weight")
    dropout: float = _flag(0.0, _rate, "model", "on each branch's output")
    drop_path: float = _flag(0.0, _rate, "model", "stochastic depth at the last block")
    stream: str = _flag("exact", _one_of(*STREAMS), "model", ", ".join(STREAMS))
    fraction_bits: int | str = _flag(
        "auto", _fraction_bits, "model", "of the exact stream, or auto to follow its size"
    )
    branch_chunks: int = _flag(
        1, whole, "model", "run each reversible branch on this many slices of a microbatch"
    )
    precision: str = _flag("fp32", _one_of("fp32", "bf16", "fp16"), "model", "fp32, or bf16 or fp16 autocast")
    compile: bool = _flag(False, switch, "model", "torch.compile each layer")
    weights: str | None = _flag(
        None, _text, "model", "start from a run folder, checkpoint or safetensors file"
    )
    weight_scale: float = _flag(
        1.0, partial(real, most=1e6), "model", "actv_err multiplies the branches' initial matrices by this"
    )

    dataset: str | None = _flag(
        None,
        dataset_named,
        "data",
        f"{', '.join(DATASETS)} (default: the spec's, digits, or for a GPT text)",
    )
    data_dir: str | None = _flag(None, _text, "data", "the data set's folder or file", layout=True)
    image_size: int = _flag(
        224, partial(whole, most=8192), "data", "side to which a folder's images are brought"
    )
    context: int = _flag(64, whole, "data", "tokens in a sample of text")
    token_type: str | None = _flag(
        None, _one_of(*TOKEN_TYPES), "data", f"of a .bin file: {', '.join(TOKEN_TYPES)} (default: uint16)"
    )
    vocabulary: int | None = _flag(
        None, partial(whole, most=2**24), "data", "size for the data set tokens (default: the largest plus 1)"
    )
    workers: int | None = _flag(
        None,
        partial(whole, least=0, most=256),
        "data",
        "processes that load samples (default: 4 for a folder of images, else 0)",
        layout=True,
    )
    augment: bool = _flag(True, switch, "data", "crop and flip CIFAR, and also RandAugment a folder's images")
    augment_magnitude: float = _flag(9.0, partial(real, most=10.0), "data", "RandAugment's, out of 10")
    augment_operations: int = _flag(2, partial(whole, least=0, most=100), "data", "RandAugment's draws")
    random_erasing: float = _flag(0.0, _share, "data", "share of a folder's images with a rectangle erased")
    mixup: float = _flag(0.0, real, "data", "mixup's alpha")
    cutmix: float = _flag(0.0, real, "data", "CutMix's alpha")
    label_smoothing: float = _flag(0.0, _share, "data", "of the training loss on images")

    steps: int | None = _flag(
        None, whole, "training", "optimizer steps; when profiling, timed steps (default: 5)"
    )
    epochs: float | None = _flag(
        None,
        partial(real, least=1e-9, most=1e9),
        "training",
        "instead of --steps (default: 20 on digits, else 1)",
    )
    accumulate: int = _flag(1, whole, "training", "batches in an optimizer step")
    lr: float = _flag(2e-3, real, "training", "AdamW's peak learning rate")
    weight_decay: float = _flag(0.05, real, "training", "on matrices and kernels")
    warmup: float = _flag(0.1, _share, "training", "share of the steps before the cosine decay")
    clip: float = _flag(1.0, real, "training", "limit of the global gradient norm; 0 for none")
    eval_every: int = _flag(0, _count0, "training", "steps between evaluations; 0 for the end only")
    eval_samples: int | None = _flag(None, whole, "training", "evaluate on at most this many samples")
    checkpoint_every: int | None = _flag(
        None,
        _count0,
        "training",
        "steps between checkpoints (default: 0, for the end only, or a resumed run's own)",
        layout=True,
    )
    keep_checkpoints: int | None = _flag(
        None,
        whole,
        "training",
        "how many of the newest stay (default: 2, or a resumed run's own)",
        layout=True,
    )
    stop_after: int | None = _flag(
        None, whole, "training", "save a checkpoint and stop at this step", layout=True
    )
    skip_steps: int = _flag(
        0, _count0, "training", "how many steps that fail, as on a NaN, may be left out", layout=True
    )
    time_limit: float | None = _flag(
        None, real, "training", "save a checkpoint and stop after this many minutes", layout=True
    )

    measure: str = _flag("memory,time,trace", _measures, "profiling", f"any of {', '.join(MEASURES)}")
    warmup_steps: int = _flag(1, _count0, "profiling", "untimed steps")
    engine: str = _flag(
        "revpipe",
        _one_of(*_ENGINES),
        "profiling",
        f"revpipe, or a peer: {', '.join(_ENGINES[1:])}",
    )

    @staticmethod
    def parsed(given: Mapping[str, Any]) -> "Settings":
        """From values as people write them; None leaves the default."""
        known = {item.name: item for item in fields(Settings)}
        values = {}
        for key, value in given.items():
            if (name := str(key).strip().lower().replace("-", "_")) not in known:
                raise ConfigError(f"unknown setting {key!r}; {suggestion(key, known)}")
            if value is not None:
                values[name] = known[name].metadata["parse"](name.replace("_", "-"), value)
        return Settings(**values)

    @property
    def architecture(self) -> Architecture:
        """Of a built-in model."""
        names = (
            "depth",
            "width",
            "heads",
            "patch",
            "tied",
            "dropout",
            "drop_path",
            "stream",
            "fraction_bits",
        )
        return architecture(self.model, **{name: getattr(self, name) for name in (*names, "branch_chunks")})

    @property
    def replica_microbatches(self) -> int:
        assert isinstance(self.num_microbatches, int) and self.data_parallel
        return -(-self.num_microbatches // self.data_parallel)

    @property
    def is_timed(self) -> bool:
        """Whether the run's results depend on the machine's speed."""
        return self.exp_mode == "profiling" and not {*self.measure.split(",")} <= {"memory", "prediction"}

    @property
    def asked_microbatches(self) -> int | str:
        """A Pipeline's `num_microbatches`."""
        return "auto" if self.num_microbatches == "auto" else self.replica_microbatches

    def with_microbatches(self, chosen: int | None) -> "Settings":
        """With the number that the planner chose for a replica, if it did."""
        if not chosen:
            return self
        assert self.batch_size and self.data_parallel
        number = min(chosen * self.data_parallel, self.batch_size)
        return replace(self, num_microbatches=number, microbatch_size=-(-self.batch_size // number))

    def identity(self) -> dict[str, Any]:
        """The settings that decide the result."""
        layout = {item.name for item in fields(self) if item.metadata["layout"]}
        if self.exp_mode == "profiling":  # it measures the layout
            layout = {"out", "resume", "overwrite", "timeout", "data_dir", "spec_files"}
        return {name: value for name, value in asdict(self).items() if name not in layout}

    def resolved(self, world: int) -> "Settings":
        """With what follows from other settings filled in, once they are found to fit together."""
        arch = None if is_spec(self.model) else self.architecture
        if arch and self.ordinary:
            return replace(self, model=ordinary_twin(self.model), ordinary=False).resolved(world)
        is_baseline = self.exp_mode == "profiling" and arch and not arch.reversible
        if self.par_mode in _DATA_PARALLEL_PEERS and self.engine == "revpipe" and is_baseline:
            policy = "checkpoint" if self.activations == "reverse" else self.activations
            return replace(self, engine=self.par_mode, activations=policy).resolved(world)
        looped = self.schedule in ("interleaved", "looped-bfs")
        done = replace(
            self,
            **self._sizes(),  # type: ignore[arg-type]
            data_parallel=self._replicas(world),
            chunks_per_rank=self.chunks_per_rank or 1 + looped,
        )
        if dataset := self.dataset or (arch and arch.dataset):  # else the user's spec will say
            if arch and (dataset in TEXTS) != (arch.family == "gpt"):
                raise ConfigError(f"the model {self.model} cannot learn from the data set {dataset}")
            done = done.with_dataset(dataset)
        assert done.data_parallel and done.batch_size and done.chunks_per_rank
        if self.schedule in SCHEDULES and self.engine == "revpipe":
            placement(self.schedule, world // done.data_parallel, done.chunks_per_rank)
        peer = self.engine != "revpipe"
        weights = Path(self.weights).resolve() if self.weights else None
        for wrong, message in (
            (self.steps and self.epochs, "give steps or epochs, not both"),
            (
                done.batch_size < done.data_parallel,
                f"a batch of {done.batch_size} cannot feed {done.data_parallel} replicas",
            ),
            (self.weights and self.exp_mode == "profiling", "profiling takes no --weights"),
            (
                weights
                and weights.is_dir()
                and self.out
                and weights.is_relative_to(Path(self.out).resolve()),
                f"--weights {self.weights} lies in --out, where this run would replace it",
            ),
            (self.resume and not self.out, "--resume needs --out, the folder of the run"),
            (
                self.exp_mode == "actv_err" and arch and not arch.reversible,
                f"actv_err needs a reversible model, not {self.model}",
            ),
            (peer and self.exp_mode != "profiling", f"the engine {self.engine} is for profiling only"),
            (peer and not arch, f"the engine {self.engine} takes only built-in models, not {self.model}"),
            (
                peer and any(name in self.measure for name in _OF_REVPIPE),
                f"only the engine revpipe can measure {', '.join(_OF_REVPIPE)}",
            ),
            (
                self.plan and any(name in self.measure for name in ("prediction", "bandwidth")),
                "to measure prediction or bandwidth, give the settings and no --plan",
            ),
            (
                self.weight_scale != 1 and (self.exp_mode != "actv_err" or self.weights),
                "weight-scale is for actv_err on initial weights",
            ),
            (peer and self.num_microbatches == "auto", "only revpipe can choose num-microbatches"),
            (
                not peer and self.activations == "offloaded",
                "offloaded is for the engines torch, ddp and fsdp",
            ),
            (
                self.exp_mode == "actv_err" and self.num_microbatches == "auto",
                "actv_err plans nothing, so num-microbatches cannot be auto",
            ),
            (arch and self.spec_files, f"spec-files is for a spec of your own, not {self.model}"),
            (
                self.schedule == "dualpipe-v" and self.engine != "torch",
                "dualpipe-v is a schedule of the engine torch only",
            ),
        ):
            if wrong:
                raise ConfigError(message)
        return done

    def with_dataset(self, name: str | None) -> "Settings":
        """With the built-in data set that the run reads, or None if the spec brings its own."""
        for wrong, message in (
            (name in NEED_A_PATH and not self.data_dir, f"the data set {name} needs --data-dir"),
            (
                name == "text" and not self.dataset and _looks_like_tokens(self.data_dir),
                f"{self.data_dir} does not look like text; pass --dataset=tokens, or --dataset=text if it is",
            ),
            (
                name in TEXTS and (self.mixup or self.cutmix or self.label_smoothing),
                "mixup, cutmix and label-smoothing are for images",
            ),
            (
                name not in FOLDERS and any(getattr(self, key) != getattr(Settings, key) for key in _RECIPE),
                "augment-magnitude, augment-operations and random-erasing are for a folder of images",
            ),
            (
                name not in ("tokens", None) and (self.token_type or self.vocabulary),
                f"token-type and vocabulary are for the data set tokens, not {name}",
            ),
        ):
            if wrong:
                raise ConfigError(message)
        workers = 4 * (name in FOLDERS) if self.workers is None else self.workers
        return replace(self, dataset=name, workers=workers)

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
