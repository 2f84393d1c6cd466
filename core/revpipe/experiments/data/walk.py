"""Lists the files below a folder, and counts what a data set leaves out."""

import os
from collections.abc import Iterator
from pathlib import Path

from revpipe.errors import ConfigError


class Skipped:
    def __init__(self) -> None:
        self._found: dict[str, tuple[int, str]] = {}  # by reason: how many, and the first

    def add(self, reason: str, path: str | Path) -> None:
        number, first = self._found.get(reason, (0, str(path)))
        self._found[reason] = number + 1, first

    def messages(self) -> tuple[str, ...]:
        return tuple(f"skipped {n} {reason}, such as {first}" for reason, (n, first) in self._found.items())


def visible(folder: str | Path) -> list[os.DirEntry[str]]:
    """List the folder by name, without hidden files, such as those that macOS leaves beside others."""
    with os.scandir(folder) as entries:
        return sorted(
            (entry for entry in entries if not entry.name.startswith(".")), key=lambda entry: entry.name
        )


def files_at(path: Path) -> list[Path]:
    """Return the file itself, or those below the folder."""
    if not path.exists():
        raise ConfigError(f"{path} does not exist")
    files = map(Path, files_below(path, Skipped())) if path.is_dir() else [path]
    return [file for file in files if "__pycache__" not in file.parts]


def files_below(folder: str | Path, skipped: Skipped, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the files in the order of their paths, through subfolders and links."""
    if (real := os.path.realpath(folder)) in above:
        skipped.add("link(s) that lead in a circle", folder)
        return
    try:
        entries = visible(folder)
    except PermissionError:
        if not above and Path(folder).name != "lost+found":
            raise ConfigError(f"cannot read {folder}: permission denied") from None
        skipped.add("folder(s) that cannot be read", folder)
        return
    for entry in entries:
        if entry.is_dir():
            yield from files_below(entry.path, skipped, (*above, real))
        elif entry.is_file():
            yield entry.path
        else:
            skipped.add("broken link(s) or special file(s)", entry.path)
