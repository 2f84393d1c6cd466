"""`revpipe [flags]`: one experiment, or several variants of it in one launch."""

import argparse
import gc
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from revpipe import __version__
from revpipe.choices import count
from revpipe.cli.main import COMMANDS
from revpipe.cli.parser import Parser, given_settings
from revpipe.errors import ConfigError
from revpipe.experiments import sources
from revpipe.experiments.parsing import settings_from
from revpipe.files import read_json

MAX_VARIANTS = 10_000
_STATUSES = (
    "A rank's exit status is 2 for bad input, 75 for a run that saved and stopped,\n"
    "and 1 for any other failure. torchrun itself then exits with 1."
)


def main(arguments: list[str]) -> None:
    commands = "\n".join(f"  {name:10}{text}" for name, text in COMMANDS.items())
    parser = Parser(
        "revpipe",
        "Train or measure a model through a reversible pipeline.\n"
        "For several ranks: torchrun --nproc_per_node=N -m revpipe [flags]",
        usage="revpipe [flags] | revpipe COMMAND --help",
        epilog=f"commands:\n{commands}\n\n{_STATUSES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"revpipe {__version__}")
    parser.add_argument(
        "--variants", metavar="FILE", help="a JSON list of settings that override the flags; each is a run"
    )
    parser.add_argument(
        "--variant",
        metavar="JSON",
        action="append",
        default=[],
        help="""one such run, as in '{"depth": 6, "out": "runs/a"}'; it may be repeated""",
    )
    parser.add_argument(
        "--alternate", action="store_true", help="keep all variants in memory; time them a step each in turn"
    )
    parser.add_settings()
    given = parser.parse(arguments)

    variants = _variants(Path(given.variants).expanduser()) if given.variants else []
    variants = variants + list(map(_variant, given.variant)) or [{}]
    world = int(os.environ.get("WORLD_SIZE", "1"))
    runs = [settings_from({**given_settings(given), **variant}).resolved(world) for variant in variants]
    folders = [os.path.realpath(settings.out) for settings in runs if settings.out]
    if len(set(folders)) < len(folders):
        raise ConfigError("each variant needs an out of its own")
    if given.alternate and any(settings.exp_mode != "profiling" for settings in runs):
        raise ConfigError("--alternate is for exp-mode profiling")
    if given.alternate and len({bool(settings.deterministic) for settings in runs}) > 1:
        raise ConfigError("variants that alternate must agree on deterministic")
    for model in filter(sources.is_spec, dict.fromkeys(settings.model for settings in runs)):
        sources.locate(model)

    # Loading torch makes many objects that stay. Searching them for garbage takes a third of its time.
    gc.disable()
    from revpipe.experiments.launch import launch

    gc.freeze()
    gc.enable()
    launch(runs, given.alternate)


def _variant(text: str) -> dict[str, Any]:
    with suppress(json.JSONDecodeError):
        if isinstance(variant := json.loads(text), dict):
            return variant
    raise ConfigError(f"--variant must be a JSON object such as '{{\"seed\": 1}}', not {text!r}")


def _variants(path: Path) -> list[dict[str, Any]]:
    variants = read_json(path)
    if not isinstance(variants, list) or not all(isinstance(variant, dict) for variant in variants):
        raise ConfigError(f"{path} must hold a list of objects")
    count(f"the number of variants in {path}", len(variants), MAX_VARIANTS)
    return variants
