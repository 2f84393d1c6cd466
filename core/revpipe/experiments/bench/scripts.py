"""Starts a benchmark that is a script of its own on each rank, and writes the table that it makes."""

import subprocess
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import torch

from revpipe.distributed.launch import init_distributed
from revpipe.distributed.mesh import Mesh
from revpipe.errors import RevpipeError
from revpipe.experiments.bench.contest import torchrun
from revpipe.experiments.markdown import table
from revpipe.files import write_atomically
from revpipe.log import logger
from revpipe.measure.resident import keep_freed_memory

Table = list[dict[str, str]]
_TIMEOUT = 3600.0  # seconds, since the other ranks wait while rank 0 runs transformers


def launch(name: str, device: str, ranks: int, rounds: int, scale: float, out: Path) -> None:
    """`scale` is a factor on its numbers of tokens, on the memory that they may take, or on its waits."""
    needed = () if name == "emulated" else ("transformers", "trl" if name == "sft" else "peft")
    if lacking := [package for package in needed if not find_spec(package)]:
        logger.warning("%s is not installed, so `%s` is left out", lacking[0], name)
        return
    out.mkdir(parents=True, exist_ok=True)
    module, path = (
        f"{__package__}.{name}",
        out / (f"{name}-{ranks}.md" if name == "emulated" else f"{name}.md"),
    )
    if subprocess.call(torchrun(ranks, module, device, str(rounds), str(scale), str(path))):
        raise RevpipeError(f"the launch of `{name}` failed")


def on_each_rank(make_table: Callable[[Mesh, int, float], Table]) -> None:
    device, rounds, scale, path = sys.argv[1:]
    torch.set_num_threads(1)
    keep_freed_memory()
    mesh = Mesh(1, init_distributed(device, _TIMEOUT), _TIMEOUT)
    rows = make_table(mesh, int(rounds), float(scale))
    if mesh.rank == 0:
        text = "\n".join([f"## {Path(path).stem}", "", *table(rows), ""])
        write_atomically(Path(path), text)
        print(text, flush=True)
