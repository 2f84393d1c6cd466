"""A run's folder. One process writes it; docs/formats.md describes it.

`run.json` has an `identity`, which a resumed run must share: the settings that decide the result, the data's
digest, and those of the digests in `_CHANGES` that apply. It also has a random `token` that the run's
checkpoints repeat, so that one from another run is refused. What a user's spec leaves unknown is null there.
Under `--num-microbatches=auto`, its `settings` have the number that was chosen, which a resumed run keeps.

`checkpoints/rows.jsonl` is a second copy of the metrics, from which a cut file is mended. A checkpoint
without a readable `checkpoint.json` is renamed to `damaged-step-N-1` when its step is saved again.
"""

import errno
import fcntl
import json
import math
import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from revpipe.checkpoint.manifest import PATTERNS
from revpipe.errors import ConfigError
from revpipe.experiments.settings import FORMAT_VERSION, LASTING, Settings
from revpipe.files import read_versioned, unused, write_atomically, write_json
from revpipe.streams.grid import USUAL_BITS

_OURS = ("summary.json", "run.json", "metrics.jsonl", "plan.json", "checkpoints", "traces", "tensorboard")
EXPORT_MARK = "revpipe_format_version"  # in the metadata of exported weights
_CHANGES = {
    "spec_code": "the spec's file, or one that it imports, has changed",
    "spec_parameters": "the spec's model has other parameters",
    "spec_files": "the spec's data file, weights or spec-files have changed",
    "spec_samples": "the samples of the spec's data have changed",
    "images": "the contents of the images have changed",
}
_LOCK_SECONDS = 3.0  # a killed run's workers may hold on for a moment


def checkpoints(run: Path) -> dict[int, Path]:
    """Return a run's checkpoints by step, oldest first."""
    # Pruning leaves a folder in which the user has put a file, and that is no checkpoint.
    steps = (run / "checkpoints").glob("step-*")
    held = (path for path in steps if (path / "checkpoint.json").exists() or any(path.glob("*.distcp")))
    found = (re.fullmatch(r"step-(\d+)", path.name) for path in held)
    return dict(sorted((int(match[1]), run / "checkpoints" / match[0]) for match in found if match))


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08d}"


def _is_export(file: Path) -> bool:
    try:
        with safe_open(file, "numpy") as opened:
            return EXPORT_MARK in (opened.metadata() or {})
    except (OSError, SafetensorError):
        return False


def _make_room(aside: Path) -> None:
    """Delete the run in that folder. If anything else is in it, the folder gets a number."""
    if any(aside.glob("*")) and not any((aside / name).exists() for name in _OURS):
        raise ConfigError(f"{aside} is not from a revpipe run; move it, or choose another --out")
    if not aside.is_symlink():
        for file in filter(_is_export, list(aside.glob("*.safetensors"))):
            file.unlink()
        discard(aside)
    if aside.is_symlink() or any(aside.glob("*")):
        aside.rename(unused(aside))
    aside.mkdir(exist_ok=True)


def finite(value: Any) -> Any:
    """JSON has no NaN or inf, so they are written as null."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_summary(run: Path, summary: dict[str, Any]) -> None:
    write_json(
        run / "summary.json", {"format_version": FORMAT_VERSION, "status": "finished", **finite(summary)}
    )


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """A failed write, on a full disk say, does not tell which file it was."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, error.filename or str(path)) from None


def _changes(earlier: dict[str, Any], record: dict[str, Any]) -> list[str]:
    """Say how the run of `record` differs from the earlier one."""
    # A setting that is newer than the run had its default in it.
    before, now = {**Settings().identity(), **earlier["identity"]}, record["identity"]
    if (before["fraction_bits"], now["fraction_bits"]) == (USUAL_BITS, "auto"):  # which begins at that number
        del before["fraction_bits"]
    changes = [
        _CHANGES.get(key) or f"{key} was {value!r} and is {now[key]!r}"
        for key, value in before.items()
        if now.get(key, value) != value
    ]
    if (had := earlier["data"]["classes"]) != (has := record["data"]["classes"]):
        changes.append(f"the data had {had} classes and has {has} (an empty folder is no class)")
    return changes


class RunFolder:
    def __init__(self, out: str | None, experiment: str) -> None:
        try:
            if out is None:
                Path("runs").mkdir(exist_ok=True)
                out = tempfile.mkdtemp(prefix=time.strftime(f"{experiment}-%Y%m%d-%H%M%S-"), dir="runs")
                os.chmod(out, Path("runs").stat().st_mode)
            self.path = Path(out)
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = (self.path / ".lock").open("a")
        except OSError as error:
            raise ConfigError(f"cannot use {out or 'runs'} as a run's folder: {error.strerror}") from None
        self._copies = [self.path / "metrics.jsonl"]
        self.lasting = dict(LASTING)
        self.token: str | None = None  # which the run's checkpoints have too, unless it is an old one
        deadline = time.monotonic() + _LOCK_SECONDS
        while not self._locked():
            if time.monotonic() > deadline:
                raise ConfigError(
                    f"another run is writing into {self.path}; wait for it or choose another --out"
                )
            time.sleep(0.1)

    def _locked(self) -> bool:
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.EAGAIN, errno.EACCES)  # some file systems have no locks
        return True

    def close(self) -> None:
        self._lock.close()

    def claim(self, record: dict[str, Any], resume: bool, overwrite: bool) -> str:
        """Decide what becomes of the folder's contents: "fresh", "resumed" or "finished" (nothing to do).

        Nothing is written for "resumed" until `go_on` or `start` is called.
        """
        finished, saved = (self.path / "summary.json").exists(), bool(checkpoints(self.path))
        if resume and (finished or saved):
            self._earlier = earlier = read_versioned(self.path / "run.json", FORMAT_VERSION)
            changes = _changes(earlier, record)
            same_code = earlier["source"]["sha256"] == record["source"]["sha256"]
            if not changes and (same_code or not overwrite):
                self.token = earlier.get("token")
                return "finished" if finished else "resumed"
            if not overwrite:
                raise ConfigError(
                    f"cannot resume {self.path}: {changes[0]}; choose another --out, or --overwrite"
                )
        elif finished and not overwrite:
            raise ConfigError(f"{self.path} holds a finished run; choose another --out, or --overwrite")
        elif saved and not overwrite:
            raise ConfigError(f"{self.path} holds an unfinished run; pass --resume, or --overwrite")
        elif not overwrite and self._has_trained():
            raise ConfigError(
                f"{self.path} holds the metrics of a run that left no checkpoint; choose another --out, or "
                "pass --overwrite to start again"
            )
        self.start(record)
        return "fresh"

    def _has_trained(self) -> bool:
        rows = self.path / "checkpoints" / "rows.jsonl"  # only training keeps this copy
        return rows.is_file() and rows.stat().st_size > 0

    def start(self, record: dict[str, Any]) -> None:
        self._clear(record["settings"]["weights"])
        self.token = os.urandom(8).hex()
        self._describe(record, {})

    def go_on(self, record: dict[str, Any]) -> None:
        earlier = self._earlier
        attempt = {key: earlier.get(key) for key in ("started", "source", "kernels", "ranks")}
        attempts = [*earlier.get("earlier_attempts", []), attempt]
        self._describe({**record, "earlier_attempts": attempts}, earlier["settings"])

    def _clear(self, weights: str | None) -> None:
        """Checkpoints and exports may stand for days of work, so the last run that had any is moved aside."""
        present = [self.path / name for name in _OURS if (self.path / name).exists()]
        if present and not (self.path / "run.json").exists():
            raise ConfigError(f"{present[0]} is not from a revpipe run; choose another --out")
        exports = [
            file
            for file in (self.path.glob("*.safetensors") if present else ())
            if _is_export(file) and not (weights and file.samefile(weights))
        ]
        saved = [path for path in (self.path / "checkpoints").glob("[!.]*") if path.name != "rows.jsonl"]
        if not (saved or exports):
            (self.path / "summary.json").unlink(missing_ok=True)
            discard(self.path)
            return
        _make_room(aside := self.path / "superseded")
        (self.path / "summary.json").unlink(missing_ok=True)
        for path in sorted([*present, *exports], key=lambda path: path.name == "run.json"):
            if path.exists():
                path.rename(aside / path.name)

    def _describe(self, record: dict[str, Any], earlier: dict[str, Any]) -> None:
        """`earlier` are the settings of the attempt that this one resumes."""
        given = record["settings"]
        self.lasting = {
            name: earlier.get(name, default) if given[name] is None else given[name]
            for name, default in LASTING.items()
        }
        record = {
            "format_version": FORMAT_VERSION,
            **record,
            "token": self.token,
            "settings": {**given, **self.lasting},
        }
        with naming(self.path / "run.json"):
            write_json(self.path / "run.json", record)

    def log(self, row: dict[str, Any]) -> None:
        line = json.dumps(finite(row)) + "\n"
        for copy in self._copies:
            with naming(copy), copy.open("a") as file:
                file.write(line)

    def secure_rows(self) -> None:
        """Before a checkpoint, force the rows to disk."""
        with naming(self._copies[-1]), self._copies[-1].open("a") as file:
            os.fsync(file.fileno())

    def rewind(self, step: int) -> list[dict[str, Any]]:
        """Leave the rows up to `step` and return them. From here on a second copy is kept, to mend from."""
        self._copies, rows = [self.path / "metrics.jsonl", self.path / "checkpoints" / "rows.jsonl"], {}
        for copy in (copy for copy in self._copies if copy.exists()):
            for line in copy.read_bytes().splitlines():
                try:
                    row = json.loads(line)
                    rows[int(row["step"])] = row
                except (ValueError, TypeError, KeyError):  # cut off in mid-write
                    continue
        kept = [rows[number] for number in sorted(rows) if number <= step]
        for copy in self._copies:
            with naming(copy):
                copy.parent.mkdir(exist_ok=True)
                write_atomically(copy, "".join(json.dumps(row) + "\n" for row in kept))
        return kept


_FILES = {
    "checkpoints/step-*": PATTERNS,
    "checkpoints/.step-*": PATTERNS,
    "checkpoints/damaged-step-*": PATTERNS,
    "checkpoints": ("rows.jsonl", ".step-*.lock"),
    "traces": ("rank*.0.pt.trace.json.gz", "merged.json.gz", ".*.partial*"),
    "tensorboard": ("events.out.tfevents.*",),
}


def discard(run: Path) -> None:
    """Delete the files that a run wrote, and none of the user's. `run.json` marks them, and so goes last."""
    for folders, patterns in _FILES.items():
        for folder in list(run.glob(folders)):
            if folder.is_dir() and folder.resolve() == run.resolve() / folder.relative_to(run):  # no link
                for file in [file for pattern in patterns for file in folder.glob(pattern)]:
                    file.unlink()
                if not any(folder.iterdir()):
                    folder.rmdir()
    for name in ("summary.json", "metrics.jsonl", "plan.json", "run.json"):
        (run / name).unlink(missing_ok=True)
