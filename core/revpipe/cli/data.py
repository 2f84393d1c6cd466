"""`revpipe data`: data as plain files, for machines and containers that cannot fetch it themselves."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from revpipe.choices import choose
from revpipe.cli.main import COMMANDS
from revpipe.cli.parser import Parser
from revpipe.errors import ConfigError
from revpipe.experiments.parsing import Whole, parsed
from revpipe.files import write_atomically

_NAMES = ("fashion-mnist", "language-reference", "docstrings", "stand-in", "tokens")


def main(arguments: list[str]) -> None:
    parser = Parser("revpipe data", COMMANDS["data"])
    parser.add_argument("name", help=", ".join(_NAMES))
    parser.add_argument("out", type=Path, help="a folder for fashion-mnist and stand-in, else a file")
    parser.add_argument(
        "texts", type=Path, nargs="*", help="for tokens: UTF-8 files, or Parquet with a column text"
    )
    parser.add_argument("--vocabulary", metavar="X", help="for tokens: the most subwords (default: 32768)")
    given = parser.parse(arguments)
    name = choose("data", given.name, _NAMES)
    if name == "tokens":
        _tokenise(given.texts, given.vocabulary or "32768", given.out)
        return
    if given.texts or given.vocabulary:
        raise ConfigError(f"further files and --vocabulary are for tokens, not {name}")

    from revpipe.experiments.data import fashion, stand_in, text

    if name == "stand-in":
        if any(given.out.glob("*")):
            raise ConfigError(f"{given.out} is not empty; name a new folder")
        stand_in.write(given.out)
        return
    if name == "fashion-mnist":
        source = fashion.locate()
        given.out.mkdir(parents=True, exist_ok=True)
        for file in (f"{stem}.gz" for stem in fashion.DIGESTS):
            write_atomically(given.out / file, (source / file).read_bytes())
        return
    content = text.docstrings() if name == "docstrings" else text.language_reference()
    given.out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(given.out, content.encode(errors="replace"))


def _tokenise(texts: list[Path], vocabulary: str, out: Path) -> None:
    # Each byte is a token, and so is the end of a document.
    size = parsed(Annotated[Whole, Field(ge=257, le=2**24)], vocabulary, "vocabulary")
    if out.suffix != ".npy" or not texts:
        raise ConfigError(
            "name the .npy file to write, and then the texts: revpipe data tokens OUT.npy TEXT..."
        )
    if absent := [file for file in texts if not file.is_file()]:
        raise ConfigError(f"{absent[0]} is not a file")
    try:
        from revpipe.experiments.data.subwords import tokenise
    except ModuleNotFoundError as error:
        raise ConfigError(f'{error.name} is not installed; pip install "revpipe[tokens]" brings it') from None
    out.parent.mkdir(parents=True, exist_ok=True)
    print(f"{out}: {tokenise(texts, size, out):,} tokens")
