"""Weights from a run folder, a checkpoint or a safetensors file."""

from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from revpipe.checkpoint.load import read_model, was_made_reversible
from revpipe.checkpoint.manifest import damage
from revpipe.cutting import kinds
from revpipe.errors import ConfigError
from revpipe.experiments.folder import EXPORT_MARK, checkpoints
from revpipe.files import write_atomically
from revpipe.fingerprints import is_dense
from revpipe.huggingface.tensors import StoredTensors
from revpipe.log import logger
from revpipe.pipeline import Pipeline

EXPORT_VERSION = 2


def check_exists(path: Path) -> None:
    if not path.exists():
        raise ConfigError(f"the weights {path} do not exist")


def _newest(run: Path) -> Path:
    """Return the run's last checkpoint, or `run` itself if it has none."""
    saved = checkpoints(run) or checkpoints(run.parent if run.name == "checkpoints" else run)
    *earlier, last = saved.values() or [run]
    if earlier and (found := damage(last)):
        whole = next((path for path in reversed(earlier) if not damage(path)), None)
        raise ConfigError(
            f"{found}; " + (f"name {whole} for its earlier weights" if whole else "no earlier one is whole")
        )
    return last


def read(path: Path) -> tuple[dict[str, Any], bool | None]:
    """Return the state dict, and whether `make_reversible` had changed its model, if that is known."""
    check_exists(path)
    if path.is_dir():
        checkpoint = _newest(path)
        return read_model(checkpoint), was_made_reversible(checkpoint)
    stored = StoredTensors(path)
    return {key: stored.whole(key) for key in stored.shapes}, stored.made_reversible


def load(path: Path, pipe: Pipeline) -> None:
    with pipe.mesh.control.together():
        saved, mark = read(path)
        pipe.model_state.check_kind(mark, path)
        shapes = {
            key: tuple(value.shape) if isinstance(value, Tensor) else None for key, value in saved.items()
        }
        pipe.model_state.check(shapes, path)
        pipe.model_state.load(saved, None, path)


def export(source: Path, out: Path) -> None:
    """A tied weight is written under each of its names, so that a strict `load_state_dict` takes the file."""
    state, mark = read(source)
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor) and is_dense(value)}
    if left := sorted(state.keys() - tensors.keys()):
        logger.warning(
            f"revpipe: safetensors holds only plain tensors, so {len(left)} entries are left out, such as "
            f"{left[0]}; pipe.full_state_dict() has them all"
        )
    content = safetensors.torch.save(tensors, {**kinds.metadata(mark), EXPORT_MARK: str(EXPORT_VERSION)})
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, content)
