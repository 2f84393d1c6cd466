"""Text files as one mapped array of UTF-8 bytes with `\\n` line ends.

They are read once into a temporary file, which the ranks of a node share. So a pipe works too, and editing
a file does not change the tokens of a run that is under way.
"""

import hashlib
import os
import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from revpipe.distributed.control import ControlPlane
from revpipe.errors import ConfigError
from revpipe.files import text_pieces


class Corpus(NamedTuple):
    tokens: np.ndarray
    digest: str


def _pieces(files: Sequence[Path]) -> Iterator[bytes]:
    for number, file in enumerate(files):
        if number:
            yield b"\n"
        yield from (piece.encode() for piece in text_pieces(file))


def _prepare(files: Sequence[Path], cleanup: ExitStack) -> tuple[str, str]:
    """Return the path of the file to map, and its digest."""
    digest = hashlib.sha256()
    try:
        copy = cleanup.enter_context(tempfile.NamedTemporaryFile(prefix="revpipe-corpus-", buffering=0))  # noqa: SIM115
        with open(copy.name, "wb") as stream:
            for piece in _pieces(files):
                digest.update(piece)
                stream.write(piece)
        return copy.name, digest.hexdigest()
    except OSError as error:
        raise ConfigError(
            f"cannot write the corpus to {tempfile.gettempdir()} ({error.strerror}); set TMPDIR to a folder "
            "with room"
        ) from None


def _mapped(path: str, digest: str) -> Corpus:
    return Corpus(np.memmap(path, np.uint8, "r") if os.path.getsize(path) else np.zeros(0, np.uint8), digest)


def corpus(files: Sequence[Path], control: ControlPlane) -> Corpus:
    """Every rank calls this. The temporary file loses its name once all have mapped it."""
    identity = socket.gethostname(), hashlib.sha256(repr([f.absolute() for f in files]).encode()).digest()
    leader = control.gather(identity).index(identity)
    with ExitStack() as cleanup:
        with control.together():
            own: Any = _prepare(files, cleanup) if control.rank == leader else None
        prepared = control.gather(own)[leader]
        with control.together():
            # Ranks in containers of their own may not see each other's temporary files.
            return _mapped(*(prepared if os.path.exists(prepared[0]) else _prepare(files, cleanup)))
