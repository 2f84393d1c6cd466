"""Reading files as people save them, and writing files that are whole or absent."""

import fcntl
import glob
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from revpipe.errors import ConfigError, NewerFormatError

ERROR_FILE = "TORCHELASTIC_ERROR_FILE"


def text_pieces(path: Path) -> Iterator[str]:
    """Yield a UTF-8 file's text with `\\n` line ends, a piece at a time."""
    try:
        with path.open(encoding="utf-8-sig") as text:
            yield from iter(lambda: text.read(2**20), "")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 20]
        raise ConfigError(f"{path} is not UTF-8 (near {near!r}); save it as UTF-8") from None


def read_text(path: Path) -> str:
    return "".join(text_pieces(path))


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path} is damaged or cut short: {error}") from None


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """Return a JSON object whose `format_version` this release can read."""
    record = read_json(path)
    found = record.get("format_version") if isinstance(record, dict) else None
    if not isinstance(found, int):
        raise ConfigError(f"{path} was not written by revpipe: it has no format_version")
    if found > version:
        raise NewerFormatError(f"{path} has format version {found}, newer than {version}; upgrade revpipe")
    return record


def source_digest(package: Path) -> str:
    digest = hashlib.sha256()
    for file in sorted(package.rglob("*.py")):
        digest.update(file.relative_to(package).as_posix().encode() + b"\0" + file.read_bytes())
    return digest.hexdigest()


def check_writable(path: Path) -> None:
    if not path.parent.is_dir():
        raise ConfigError(f"cannot write {path}: there is no folder {path.parent}")
    if path.is_dir():
        raise ConfigError(f"cannot write {path}: it is a folder; name a file")


def unused(path: Path) -> Path:
    """`path` with the first number that is not taken."""
    return next(free for n in count(1) if not os.path.lexists(free := path.with_name(f"{path.name}-{n}")))


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once it is whole."""
    check_writable(path)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def sync(path: Path) -> None:
    """Force a file, or a folder's list of files, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def staging(place: Path) -> Iterator[Path]:
    """Yield a new folder whose name begins as that of `place`. Only one process at a time gets one.

    Those of killed processes are deleted. Their other ranks may still be writing, so no name is used twice.
    """
    place.parent.mkdir(parents=True, exist_ok=True)
    with _locked(place.with_name(f"{place.name}.lock")):
        for old in place.parent.glob(f"{glob.escape(place.name)}*"):
            if re.fullmatch(r"(-[0-9a-f]{8})?", old.name.removeprefix(place.name)):
                shutil.rmtree(old, ignore_errors=True)
        (folder := place.with_name(f"{place.name}-{os.urandom(4).hex()}")).mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The file is deleted afterwards, so a process that has waited for it has to look again."""
    while True:
        with path.open("a") as file:
            with suppress(OSError):  # some file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            if _is_at(file.fileno(), path):
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def write_json(path: Path, record: Any) -> None:
    write_atomically(path, json.dumps(record, indent=2) + "\n")


def leave_for_torchrun(error_file: str | None, message: str) -> None:
    """Write the message with which torchrun ends its report, into the file that a rank's ERROR_FILE names.

    torch's `record` would put a traceback there, and cannot speak for another rank that hangs.
    """
    if error_file:
        details = {"py_callstack": f"revpipe: {message}", "timestamp": str(int(time.time()))}
        with suppress(OSError, ConfigError):
            write_json(Path(error_file), {"message": {"message": message, "extraInfo": details}})
