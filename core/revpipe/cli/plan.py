"""`revpipe plan`: the planner's choice for a model and a budget, without training."""

import argparse
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from revpipe.choices import choose
from revpipe.cli.main import COMMANDS
from revpipe.cli.parser import Parser, given_settings
from revpipe.errors import ConfigError
from revpipe.experiments.parsing import Amount, Count, Size, parsed, settings_from
from revpipe.experiments.settings import Settings
from revpipe.files import check_writable
from revpipe.schedule.transfers import Link

if TYPE_CHECKING:
    from revpipe.plan.plan import Plan

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_OF_A_CONFIG = ("dtype", "lora_rank", "reversible", "flops", "host_memory")
# The run's settings that mean something for a Hugging Face config.
_ALSO_OF_A_CONFIG = (
    *("context", "batch_size", "microbatch_size", "num_microbatches", "precision", "out", "timeout"),
    *("schedule", "chunks_per_rank", "partition", "activations", "memory_budget", "total_memory"),
)


def _parser() -> Parser:
    parser = Parser(
        "revpipe plan",
        f"{COMMANDS['plan']}. Takes a run's flags; --schedule and --activations default to auto, and "
        "--out is a file for --plan to read. Under torchrun it also measures the link between the ranks.",
    )
    parser.add_argument("--ranks", metavar="X", help="plan for this many ranks from one process")
    parser.add_argument("--latency", metavar="X", default="0", help="seconds a message, with --ranks")
    parser.add_argument("--bandwidth", metavar="X", help="bytes a second, with --ranks")
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    group = parser.add_argument_group("a Hugging Face language model of any size, on GPUs")
    group.add_argument(
        "--hf-config", metavar="X", help="its config.json, folder or name; also give --context"
    )
    group.add_argument(
        "--dtype", metavar="X", help=f"of its weights: {', '.join(_DTYPES)} (default: the config's)"
    )
    group.add_argument("--lora-rank", metavar="X", help="train only LoRA adapters on all linear layers")
    group.add_argument("--reversible", action="store_true", help="pass it through make_reversible")
    group.add_argument("--flops", metavar="X", help="a GPU's operations a second (default: 4e14)")
    group.add_argument("--host-memory", metavar="X", help="that each rank may offload to (default: none)")
    parser.add_settings()
    return parser


def main(arguments: list[str]) -> None:
    given = _parser().parse(arguments)
    started = int(os.environ.get("WORLD_SIZE", "1"))
    world = parsed(Count, given.ranks, "ranks") if given.ranks else started
    if started not in (1, world):
        raise ConfigError(f"--ranks is {world}, but {started} were started")
    asked = given_settings(given)
    if given.hf_config:
        asked = _for_a_config(asked, world, started)
    elif stray := [name for name in _OF_A_CONFIG if getattr(given, name)]:
        raise ConfigError(f"--{stray[0].replace('_', '-')} needs --hf-config")
    settings = settings_from({"schedule": "auto", "activations": "auto", **asked}).resolved(world)
    if settings.out:
        check_writable(Path(settings.out))
    latency = parsed(Amount, given.latency, "latency")
    bandwidth = parsed(Size, given.bandwidth, "bandwidth") if given.bandwidth else float("inf")
    link = Link(latency, bandwidth, serial=True)
    if given.hf_config:
        plan: Plan | None = _plan_a_config(given, settings, world, link)
    else:
        plan = _plan_a_run(settings, world, link if started == 1 else None)
    if plan:
        print(json.dumps(plan.to_dict()) if given.json else plan)
        if settings.out:
            plan.save(settings.out)


def _for_a_config(asked: dict[str, Any], ranks: int, started: int) -> dict[str, Any]:
    """Check those settings, and fill in the batch: microbatches of one sample, four for each rank."""
    if stray := [name for name in asked if name not in _ALSO_OF_A_CONFIG]:
        raise ConfigError(f"--{stray[0].replace('_', '-')} does not go with --hf-config")
    if started > 1:
        raise ConfigError("--hf-config plans in one process, so start it without torchrun and pass --ranks")
    if "context" not in asked:
        raise ConfigError("--hf-config needs --context, the number of tokens in a sample")
    if "batch_size" not in asked:
        return {"microbatch_size": 1, "num_microbatches": 4 * ranks} | asked
    return asked if "num_microbatches" in asked else {"microbatch_size": 1} | asked


def _plan_a_config(given: argparse.Namespace, settings: Settings, ranks: int, link: Link) -> "Plan":
    dtype = given.dtype and _DTYPES[choose("dtype", given.dtype, _DTYPES)]
    lora_rank = given.lora_rank and parsed(Count, given.lora_rank, "lora-rank")
    flops = parsed(Annotated[Amount, Field(gt=0)], given.flops or "4e14", "flops")
    host_bytes = parsed(Size, given.host_memory, "host-memory") if given.host_memory else 0

    from revpipe.experiments.fit import LanguageModel, plan_for_gpus
    from revpipe.plan.elsewhere import Gpus

    model = LanguageModel(given.hf_config, dtype, lora_rank, given.reversible)
    return plan_for_gpus(model, settings, ranks, link, Gpus(settings.context, flops, host_bytes))


def _plan_a_run(settings: Settings, world: int, link: Link | None) -> "Plan | None":
    """Return it on rank 0."""
    from revpipe.experiments import setup
    from revpipe.experiments.launch import ranks_started
    from revpipe.experiments.task import Task

    assert settings.data_parallel
    with ranks_started(settings) as mesh:
        task = Task(settings, mesh.control, {})
        planner = setup.planner(task, mesh, world // settings.data_parallel, link)
        with setup.autocast(settings, mesh.device):
            plan = planner.plan((*setup.sample(task), {}))
    return None if mesh.rank else plan
