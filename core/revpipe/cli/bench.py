"""`revpipe bench`: revpipe beside its peers, on the CPU or on GPUs."""

from importlib import import_module
from pathlib import Path
from typing import Annotated

from pydantic import Field

from revpipe.choices import choose, count
from revpipe.cli.main import COMMANDS
from revpipe.cli.parser import Parser
from revpipe.errors import ConfigError
from revpipe.experiments.bench.setups import ONE_RANK, SETUPS
from revpipe.experiments.parsing import Amount, Count, parsed
from revpipe.log import logger

# Their models and budgets are too small for a GPU.
_ON_CPUS = ("language", "sft", "generation", "context", "emulated")


def main(arguments: list[str]) -> None:
    known = ["overhead", "unmodified", *SETUPS, *_ON_CPUS]
    parser = Parser(
        "revpipe bench", f"{COMMANDS['bench']}. It starts its own ranks; nothing else should run meanwhile."
    )
    parser.add_argument("setups", nargs="*", metavar="SETUP", help=f"of {', '.join(known)} (default: all)")
    parser.add_argument("--out", type=Path, default=Path("results/bench"), help="default: results/bench")
    parser.add_argument("--ranks", metavar="X", help="default: 2, and for emulated 4, 8 and 16")
    parser.add_argument("--rounds", metavar="X", help="timed steps of each contestant")
    parser.add_argument(
        "--scale",
        default="1",
        metavar="X",
        help="a factor on the tokens of the language models, or on emulated waits",
    )
    parser.add_argument("--device", default="auto", metavar="X", help="auto, cpu or cuda")
    parser.add_argument("--compile", action="store_true", help="compile all contestants")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="change a setting of every run"
    )
    given = parser.parse(arguments)
    names = [choose("set-up", name, known) for name in given.setups or known]
    changes = {"device": choose("device", given.device, ("auto", "cpu", "cuda")), "compile": given.compile}
    rounds = parsed(Count, given.rounds, "rounds") if given.rounds else None
    if rounds:
        changes["steps"] = rounds
    scale = parsed(Annotated[Amount, Field(ge=0.05)], given.scale, "scale")
    ranks = count("ranks", parsed(Count, given.ranks or "2", "ranks"), least=2)
    changes |= dict(change.partition("=")[::2] for change in given.set)

    import torch

    from revpipe.experiments.bench import overhead, scripts
    from revpipe.experiments.bench.contest import Contest

    gpus = torch.cuda.device_count() if changes["device"] != "cpu" and torch.cuda.is_available() else 0
    names = _possible(names, bool(given.setups), gpus, ranks)
    for name in names:
        if name == "overhead":
            overhead.run(changes["device"], rounds or overhead.ROUNDS, given.out)
        elif name not in SETUPS:
            script = import_module(f"revpipe.experiments.bench.{name}")
            device = "cpu" if name in _ON_CPUS else changes["device"]
            for world in [ranks] if given.ranks else getattr(script, "RANKS", [ranks]):
                scripts.launch(name, device, world, rounds or script.ROUNDS, scale, given.out)
        else:
            Contest(name, {**SETUPS[name], **changes}, ranks, given.out).run()


def _possible(names: list[str], named: bool, gpus: int, ranks: int) -> list[str]:
    """Keep the set-ups that this machine can run. Those that the user has `named` are refused instead.

    Ranks that share a GPU talk over gloo, on which torch's pipeline cannot send, and time nothing useful.
    """
    if not gpus:
        return [name for name in names if named or name != "one-gpu"]
    names = [name for name in names if named or name not in _ON_CPUS]
    unfit = [name for name in names if gpus < ranks and name not in ("overhead", *ONE_RANK, *_ON_CPUS)]
    if unfit:
        reason = f"{ranks} ranks need {ranks} GPUs, and this machine has {gpus}"
        if named:
            raise ConfigError(f"cannot run {unfit[0]}: {reason}; pass --device=cpu, or choose one-gpu")
        logger.warning("leaving out %s: %s", ", ".join(unfit), reason)
    return sorted((name for name in names if name not in unfit), key=lambda name: name != "one-gpu")
