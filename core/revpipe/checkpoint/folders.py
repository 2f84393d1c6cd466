"""Replaces and removes checkpoints. Only the files that a checkpoint's manifest lists are ever deleted."""

import os
from pathlib import Path

from revpipe.checkpoint.manifest import MANIFEST, PATTERNS, listed, replaced_path
from revpipe.errors import ConfigError, NewerFormatError
from revpipe.files import sync, unused


def own_files(path: Path) -> list[str] | None:
    """Return the names of the checkpoint's files, or None if it has no manifest that can be read."""
    try:
        return [*listed(path), MANIFEST]
    except NewerFormatError:
        raise
    except ConfigError:
        return None


def refuse_working_directory(path: Path) -> None:
    if path == Path.cwd():
        raise ConfigError(f"a checkpoint cannot replace the working directory {path}; name a folder in it")


def prepare(path: Path) -> None:
    """Finish a replacement that was cut off. Refuse a folder that holds no checkpoint, whole or broken."""
    if (replaced := replaced_path(path)).exists():
        if path.exists():
            _empty(replaced, into=path)
        else:
            replaced.rename(path)
    if not path.exists() or (path.is_dir() and (not any(path.iterdir()) or own_files(path))):
        return
    is_broken = any(path.glob("*.distcp")) and any(
        (path / name).exists() for name in ("state.pt", "rank-0.pt")
    )
    if not is_broken:
        raise ConfigError(f"{path} exists and is not a checkpoint; choose another path")


def replace(path: Path, new: Path) -> None:
    """Put the folder `new` in the place of `path`. Whatever else was in `path` stays there."""
    if path.exists():
        path.rename(replaced_path(path))
    new.rename(path)
    sync(path.parent)
    if replaced_path(path).exists():
        _empty(replaced_path(path), into=path)


def remove(path: Path) -> None:
    """The folder stays if anything else is in it. The manifest goes last, so that a retry knows the rest."""
    if path.is_symlink():  # the user has put it away somewhere
        return
    for name in own_files(path) or ():
        (path / name).unlink(missing_ok=True)
    if not any(path.iterdir()):
        path.rmdir()


def _empty(old: Path, into: Path) -> None:
    """What is left of a broken checkpoint, and anything whose name is taken, goes into a subfolder."""
    broken = own_files(old) is None
    remove(old)
    if not old.exists():
        return
    for entry in list(old.iterdir()):
        if not (os.path.lexists(into / entry.name) or (broken and any(map(entry.match, PATTERNS)))):
            entry.rename(into / entry.name)
    if any(old.iterdir()):
        old.rename(unused(into / "set-aside"))
    else:
        old.rmdir()
