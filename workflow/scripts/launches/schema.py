"""The keys of config.yaml and profiles/slurm/site.yaml, with their types and defaults."""

from functools import partial
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, FiniteFloat, model_validator

from launches.slurm import commas, minutes, words
from revpipe.choices import choose, suggestion
from revpipe.errors import ConfigError
from revpipe.experiments.parsing import Amount, Count, Size, Whole, key_of


def _with_keys(change: Any, value: Any) -> Any:
    """Return a map with each key changed. An empty value stands for an empty map."""
    if isinstance(value, dict):
        return {change(key): item for key, item in value.items()}
    return value or {}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


Named = BeforeValidator(partial(_with_keys, lambda key: str(key).strip()))  # the user chooses its keys
Map = Annotated[dict[str, Any], BeforeValidator(partial(_with_keys, key_of))]
Texts = Annotated[list[str], BeforeValidator(_as_list)]
Words = Annotated[list[str], BeforeValidator(words)]
Names = Annotated[str | None, BeforeValidator(commas)]
Minutes = Annotated[Count, BeforeValidator(minutes)]
Accelerator = Annotated[
    str, BeforeValidator(lambda name: choose("accelerator", name, ("cpu", "cuda", "rocm")))
]


class Section(BaseModel):
    """Its keys may be in any letter case, and an empty value leaves the default."""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given := _with_keys(key_of, given), dict):
            return given
        if unknown := [key for key in given if key not in cls.model_fields]:
            raise ConfigError(f"unknown key {unknown[0]!r}; {suggestion(unknown[0], cls.model_fields)}")
        return {key: value for key, value in given.items() if value not in (None, "")}


class Claims(Section):
    memory_growth: Amount = 0.1
    gradient_error: Amount = 0.0
    accuracy_drop: FiniteFloat = 0.02
    language_loss_rise: FiniteFloat = 0.03
    throughput_share: Amount = 0.6
    rivals_growth: FiniteFloat = 0.25
    budget_speedup: Amount = 1.0
    context_gain: Amount = 1.05
    context_speed: Amount = 0.9
    bubble_speedup: Amount = 1.05
    bound_share: Amount = 0.9


class Tolerances(Section):
    memory_growth: Amount = 0.05
    gradient_error: Amount = 0.0
    accuracy_drop: Amount = 0.02
    language_loss_rise: Amount = 0.03
    throughput_share: Amount = 0.15
    rivals_growth: Amount = 0.15
    budget_speedup: Amount = 0.25
    context_gain: Amount = 0.1
    context_speed: Amount = 0.2
    bubble_speedup: Amount = 0.05
    bound_share: Amount = 0.05


class SimulationSettings(Section):
    most_ranks: Count = Field(1024, le=2048)
    latency: Amount = 1e-4
    bandwidth: FiniteFloat = Field(1e9, ge=1)
    memory: Size = 2**30


class Corpus(Section):
    texts: Texts = Field(min_length=1)  # paths or addresses
    vocabulary: Count = Field(32768, ge=257, le=2**24)


class Group(Section):
    settings: Map = {}  # flags of `revpipe`, and ranks, method, series, corpus and weights_of
    sweep: Annotated[list[Map], BeforeValidator(_as_list)] = [{}]
    together: Texts = []
    alternate: bool = False
    minutes: Minutes | None = None
    megabytes: Count | None = None


class Experiments(Section):
    """One scale."""

    needs_gpus: bool = False
    one_node: bool = False
    fit: bool = False
    simulation: Map = {}  # what it changes of the common one
    training: Annotated[dict[str, Group], Named] = {}
    profiling: Annotated[dict[str, Group], Named] = {}
    actv_err: Annotated[dict[str, Group], Named] = {}


class Site(Section):
    """profiles/slurm/site.yaml explains each key."""

    partition: Names = None
    account: str | None = None
    qos: Names = None
    constraint: str | None = None
    clusters: Names = None
    accelerator: Accelerator = "cpu"
    gpus_per_node: Count = 8
    gpu_type: str | None = Field(None, pattern="^[A-Za-z0-9_.]+$")
    cpus_per_gpu: Count = 8
    cpu_ranks_per_node: Count = 32
    data_dir: str | None = None
    cifar_dir: str | None = None
    tokens_dir: str | None = None
    token_type: str | None = None
    time_limit: Minutes = 1440
    retries: Whole = Field(3, ge=0, le=1000)
    binds: Texts = []
    sbatch_options: Texts = []
    image: str | None = None
    unpack_image: bool = True
    wrapper: Words = []
    exec_options: Words = []
    build_partition: Names = None
    build_megabytes: Count | None = None
    build_options: Words = []
    build_arguments: Annotated[dict[str, str], Named] = {}


class Project(Site):
    format_version: Count = Field(1, le=1)
    scale: str
    compare: str | None = None
    rehearse: bool = False
    claims: Claims = Claims()
    tolerances: Tolerances = Tolerances()
    simulation: SimulationSettings = SimulationSettings()
    corpora: Annotated[dict[str, Corpus], Named] = {}
    methods: Annotated[dict[str, Map], Named] = {}
    scales: Annotated[dict[str, Experiments], Named] = {}
