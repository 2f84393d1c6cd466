"""Weights from a run folder, a checkpoint or a safetensors file."""

import sys
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from revpipe.checkpoint.load import read_model
from revpipe.errors import ConfigError, NewerFormatError
from revpipe.experiments.folder import EXPORT_MARK, checkpoints
from revpipe.files import write_atomically
from revpipe.fingerprints import is_dense
from revpipe.pipeline import Pipeline

EXPORT_VERSION = 1


def check_exists(path: Path) -> None:
    if not path.exists():
        raise ConfigError(f"the weights {path} do not exist")


def read(path: Path) -> dict[str, Any]:
    """Of a run folder, its newest whole checkpoint's."""
    check_exists(path)
    if path.is_dir():
        saved = checkpoints(path) or checkpoints(path.parent if path.name == "checkpoints" else path)
        oldest, *newer = saved.values() or [path]
        for checkpoint in reversed(newer):
            try:
                return read_model(checkpoint)
            except NewerFormatError:
                raise
            except ConfigError as damage:
                print(f"revpipe: skipping a checkpoint: {damage}", file=sys.stderr)
        return read_model(oldest)
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise ConfigError(f"{path} is not a whole safetensors file: {error}") from None


def load(path: Path, pipe: Pipeline) -> None:
    with pipe.mesh.control.together():
        saved = read(path)
        shapes = {
            key: tuple(value.shape) if isinstance(value, Tensor) else None for key, value in saved.items()
        }
        pipe.model_state.check(shapes, path)
        pipe.model_state.load(saved, None, path)


def export(source: Path, out: Path) -> None:
    """A tied weight is written under each of its names, so that a strict `load_state_dict` takes the file."""
    state = read(source)
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor) and is_dense(value)}
    if left := sorted(state.keys() - tensors.keys()):
        print(
            f"revpipe: safetensors holds only plain tensors, so {len(left)} entries are left out, such as "
            f"{left[0]}; pipe.full_state_dict() has them all",
            file=sys.stderr,
        )
    content = safetensors.torch.save(tensors, {"format": "pt", EXPORT_MARK: str(EXPORT_VERSION)})
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, content)
