"""The digest of large files. The ranks share the reading, and the result does not depend on their number."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from revpipe.errors import ConfigError
from revpipe.experiments.data.corpus import Gather
from revpipe.experiments.data.dataset import sha256

_PIECE = 2**22  # bytes


def shared_out(items: Sequence[Any], work: Callable[[Any], Any], gather: Gather, rank: int) -> list[Any]:
    """`work` on every item, each done by one rank. Every rank calls this, and an error is raised on all."""
    counts = gather(len(items))
    if len(set(counts)) > 1:
        raise ConfigError("the ranks see different files; give every node the same copy")
    world, own = len(counts), None
    try:
        own = [work(item) for item in items[rank::world]]
    except (OSError, ConfigError) as error:
        failure = ConfigError(str(error))
    parts = gather(failure if own is None else own)
    if failures := [part for part in parts if isinstance(part, ConfigError)]:
        raise failures[0]
    return [parts[number % world][number // world] for number in range(len(items))]


def pieces_of(files: Sequence[Path]) -> list[tuple[Path, int]]:
    return [(file, start) for file in files for start in range(0, file.stat().st_size + 1, _PIECE)]


def files_digest(pieces: Sequence[tuple[Path, int]], gather: Gather, rank: int) -> str:
    """Of the files' contents, wherever they lie."""

    def digest(piece: tuple[Path, int]) -> bytes:
        with piece[0].open("rb") as file:
            file.seek(piece[1])
            return hashlib.sha256(file.read(_PIECE)).digest()

    return sha256(*shared_out(pieces, digest, gather, rank))
