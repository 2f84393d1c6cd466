"""`revpipe export`: a checkpoint's weights as one safetensors file, or as a Hugging Face model's folder."""

from pathlib import Path

from revpipe.cli.main import COMMANDS
from revpipe.cli.parser import Parser
from revpipe.errors import ConfigError


def main(arguments: list[str]) -> None:
    parser = Parser("revpipe export", f"{COMMANDS['export']}.")
    parser.add_argument("source", type=Path, help="a checkpoint, or a run's folder for its newest")
    parser.add_argument(
        "target",
        type=Path,
        nargs="?",
        help="a file that ends in .safetensors (default: SOURCE/model.safetensors). If the run's spec has a "
        "Hugging Face model, any other name is a folder for from_pretrained",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace what is there")
    parser.add_argument(
        "--changed-spec",
        action="store_true",
        help="write a folder although the spec was edited since the run",
    )
    given = parser.parse(arguments)
    out = given.target or given.source / "model.safetensors"
    if out.suffix != ".safetensors":
        from revpipe.experiments.pretrained import export_folder

        if export_folder(given.source, out, given.overwrite, given.changed_spec):
            print(out)
            return
    if out.is_dir():
        out /= "model.safetensors"
    if out.exists() and not given.overwrite:
        raise ConfigError(f"{out} exists; choose another name, or --overwrite")

    from revpipe.experiments.weights import export

    export(given.source, out)
    print(out)
