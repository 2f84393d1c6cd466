"""The digest of large files. The ranks share the reading, and the result does not depend on their number."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from revpipe.distributed.control import ControlPlane
from revpipe.errors import ConfigError
from revpipe.experiments.data.dataset import sha256

_PIECE = 2**22  # bytes


def shared_out(items: Sequence[Any], work: Callable[[Any], Any], control: ControlPlane) -> list[Any]:
    """Return what `work` gives for every item, of which each rank takes a share. Every rank calls this."""
    if len(set(control.gather(len(items)))) > 1:
        raise ConfigError("the ranks see different files; give every node the same copy")
    with control.together():
        own = [work(item) for item in items[control.rank :: control.world]]
    parts = control.gather(own)
    return [parts[number % control.world][number // control.world] for number in range(len(items))]


def pieces_of(files: Sequence[Path]) -> list[tuple[Path, int]]:
    return [(file, start) for file in files for start in range(0, file.stat().st_size + 1, _PIECE)]


def files_digest(pieces: Sequence[tuple[Path, int]], control: ControlPlane) -> str:
    """Return a digest of the files' contents, wherever they lie."""

    def digest(piece: tuple[Path, int]) -> bytes:
        try:
            with piece[0].open("rb") as file:
                file.seek(piece[1])
                return hashlib.sha256(file.read(_PIECE)).digest()
        except OSError as error:
            raise ConfigError(f"cannot read {piece[0]}: {error.strerror}") from None

    return sha256(*shared_out(pieces, digest, control))
