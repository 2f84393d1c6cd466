"""A checkpoint's list of files and digests, by which it is known to be whole."""

import hashlib
from pathlib import Path

from revpipe.distributed.control import ALONE, ControlPlane
from revpipe.errors import ConfigError, NewerFormatError
from revpipe.files import read_versioned

FORMAT_VERSION = 3
MANIFEST = "checkpoint.json"
PLAN = "plan.json"  # there only if the planner chose the number of microbatches
# All that a checkpoint of any version may hold, also one that was cut off.
PATTERNS = (MANIFEST, PLAN, ".metadata", ".metadata.tmp", "*.distcp", "state.pt", "rank-*.pt")


def listed(path: Path) -> dict[str, str]:
    """Return the checkpoint's other files, with their digests."""
    if not (path / MANIFEST).is_file():
        raise ConfigError(f"{path} is not a checkpoint: it has no {MANIFEST}")
    files = read_versioned(path / MANIFEST, FORMAT_VERSION).get("sha256")
    if not (
        isinstance(files, dict) and ".metadata" in files and all(Path(name).name == name for name in files)
    ):
        raise ConfigError(f"{path / MANIFEST} is damaged: it does not list the checkpoint's files")
    return files


def verify(path: Path, control: ControlPlane = ALONE) -> Path:
    """Check this rank's share of the files against their digests, and return the folder to read."""
    if not path.exists() and replaced_path(path).exists():  # a save was killed between its two renames
        path = replaced_path(path)
    expected = listed(path)
    for name, digest in digests_of(control, path, sorted(expected)).items():
        if digest is None or digest != expected[name]:
            raise ConfigError(f"{path / name} is missing, damaged or cut short")
    return path


def damage(path: Path, control: ControlPlane = ALONE) -> ConfigError | None:
    """Return what is wrong with the checkpoint. With a `control`, every rank calls this."""
    try:
        with control.together():
            verify(path, control)
    except NewerFormatError:
        raise
    except ConfigError as error:
        return error
    return None


def replaced_path(path: Path) -> Path:
    path = path.resolve()
    return path.with_name(f".{path.name}.replaced")


def digests_of(control: ControlPlane, folder: Path, names: list[str]) -> dict[str, str | None]:
    def digest(file: Path) -> str | None:
        if not file.is_file():
            return None
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    return {name: digest(folder / name) for name in names[control.rank :: control.world]}
