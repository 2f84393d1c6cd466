"""`revpipe export`: a checkpoint's weights as one safetensors file."""

from pathlib import Path

from revpipe.cli.main import COMMANDS
from revpipe.cli.parser import Parser
from revpipe.errors import ConfigError


def main(arguments: list[str]) -> None:
    parser = Parser("revpipe export", f"{COMMANDS['export']}, which load into the plain model")
    parser.add_argument("source", type=Path, help="a checkpoint, or a run's folder for its newest")
    parser.add_argument("file", type=Path, nargs="?", help="default: SOURCE/model.safetensors")
    parser.add_argument("--overwrite", action="store_true", help="replace the file if it exists")
    given = parser.parse(arguments)
    out = given.file or given.source / "model.safetensors"
    if out.is_dir():
        out /= "model.safetensors"
    if out.exists() and not given.overwrite:
        raise ConfigError(f"{out} exists; choose another name, or --overwrite")

    from revpipe.experiments.weights import export

    export(given.source, out)
    print(out)
