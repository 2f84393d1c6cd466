"""A checkpoint's list of files and digests, by which it is known to be whole."""

import hashlib
from pathlib import Path

from revpipe.distributed.control import ControlPlane
from revpipe.errors import ConfigError
from revpipe.files import read_versioned

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"


def verify(path: Path, control: ControlPlane | None = None) -> Path:
    """Check this rank's share of the files against their digests, and return the folder to read."""
    if not path.exists() and replaced_path(path).exists():  # a save was killed between its two renames
        path = replaced_path(path)
    if not (path / MANIFEST).is_file():
        raise ConfigError(f"{path} is not a checkpoint: it has no {MANIFEST}")
    expected = read_versioned(path / MANIFEST, FORMAT_VERSION)["sha256"]
    for name, digest in digests_of(control, path, sorted(expected)).items():
        if digest != expected[name]:
            raise ConfigError(f"{path / name} is missing, damaged or cut short")
    return path


def replaced_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.replaced")


def digests_of(control: ControlPlane | None, folder: Path, names: list[str]) -> dict[str, str | None]:
    def digest(file: Path) -> str | None:
        if not file.is_file():
            return None
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    return {
        name: digest(folder / name) for name in (names[control.rank :: control.world] if control else names)
    }
