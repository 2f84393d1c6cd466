"""Loads the workflow's tidy tables into pandas. results/README.md describes them."""

import re
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from revpipe.errors import ConfigError

FORMAT_VERSION = 3
_LABELS = ("run", "group", "method", "series", "alternated_in")
_DIGESTS = ("revision", "source_sha256", "image_digest", "data_sha256")
_TEXT = (*_LABELS, *_DIGESTS, "python", "torch", "revpipe", "step_seconds")
_FORMULA = r"'*[-=+@\t\r]"  # a spreadsheet would run a cell that begins so, but for the apostrophes


def load(
    *scales: str, tables: Iterable[str] | None = None, root: str | Path | None = None
) -> dict[str, pd.DataFrame]:
    """Return the tidy tables by name, with a `scale` column: `load("quick", "reference")["memory"]`.

    With no scales, all that have tables. `root` is by default the nearest `results` folder at or above
    the working directory.
    """
    folders = (folder / "results" for folder in (Path.cwd(), *Path.cwd().parents))
    root = Path(root) if root else next((folder for folder in folders if folder.is_dir()), Path("results"))
    found: dict[str, list[pd.DataFrame]] = {}
    for scale in scales or sorted({file.parent.name for file in root.glob("*/*.csv")}):
        files = (
            sorted((root / scale).glob("*.csv"))
            if tables is None
            else [root / scale / f"{n}.csv" for n in tables]
        )
        if (tables is None and not files) or not all(file.exists() for file in files):
            raise ConfigError(
                f"{root / scale} lacks tidy tables; run `snakemake --config scale={scale}` first"
            )
        for file in files:
            frame = pd.read_csv(file, dtype=dict.fromkeys(_TEXT, str), keep_default_na=False, na_values=[""])
            if "format_version" not in frame or (frame["format_version"] > FORMAT_VERSION).any():
                raise ConfigError(f"{file} is not a tidy table of format version {FORMAT_VERSION} or older")
            if (frame.pop("format_version") > 2).any():
                frame = _with_cells(frame, rf"^'(?={_FORMULA})", "")
            frame.insert(0, "scale", scale)
            frame = _with_later_columns(frame)
            if file.stem in ("runs", "site") and "kernels" not in frame:  # before version 3
                frame["kernels"] = None
            if "samples_per_second" in frame and "emulate" not in frame:  # likewise
                frame[["total_memory", "emulate"]] = float("nan")
            found.setdefault(file.stem, []).append(
                frame.fillna({name: "" for name in _LABELS if name in frame})
            )
    return {name: pd.concat(frames, ignore_index=True) for name, frames in found.items()}


def as_text(frame: pd.DataFrame) -> pd.DataFrame:
    """Put an apostrophe before each text that looks like a formula. `load` takes it off again."""
    return _with_cells(frame, rf"^(?={_FORMULA})", "'")


def _with_cells(frame: pd.DataFrame, pattern: str, replacement: str) -> pd.DataFrame:
    def changed(cell: object) -> object:
        return re.sub(pattern, replacement, cell) if isinstance(cell, str) else cell

    texts = (name for name in frame if pd.api.types.is_string_dtype(frame[name].dtype))
    return frame.assign(**{name: frame[name].map(changed).astype(frame[name].dtype) for name in texts})


def _with_later_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Version 1 says neither what was swept, nor how long each timed step took."""
    if "swept" in frame:
        return frame
    if "samples_per_second" in frame:
        median = (frame["batch_size"] / frame["samples_per_second"]).map(str, na_action="ignore")
        unknown = dict.fromkeys(("state_bytes", "predicted_activation_bytes"), float("nan"))
        frame = frame.assign(step_seconds=median, alternated_in="", **unknown)
    return frame.assign(swept="{}")
