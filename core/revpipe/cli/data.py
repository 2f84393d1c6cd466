"""`revpipe data`: data as plain files, for machines and containers that cannot fetch it themselves."""

from pathlib import Path

from revpipe.choices import choose
from revpipe.cli.main import COMMANDS
from revpipe.cli.parser import Parser
from revpipe.errors import ConfigError
from revpipe.files import write_atomically

_NAMES = ("fashion-mnist", "language-reference", "docstrings", "stand-in")


def main(arguments: list[str]) -> None:
    parser = Parser("revpipe data", COMMANDS["data"])
    parser.add_argument("name", help=", ".join(_NAMES))
    parser.add_argument("out", type=Path, help="a folder for fashion-mnist and stand-in, else a file")
    given = parser.parse(arguments)
    name = choose("data", given.name, _NAMES)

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
