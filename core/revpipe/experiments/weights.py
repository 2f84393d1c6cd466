"""Weights from a run folder, a checkpoint or a safetensors file."""

from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from revpipe.checkpoint.load import read_model
from revpipe.errors import ConfigError
from revpipe.experiments.folder import checkpoints
from revpipe.files import write_atomically
from revpipe.pipeline import Pipeline

EXPORT_VERSION = 1


def check_exists(path: Path) -> None:
    if not path.exists():
        raise ConfigError(f"the weights {path} do not exist")


def read(path: Path) -> dict[str, Tensor]:
    """Of a run folder, its newest checkpoint's."""
    check_exists(path)
    if path.is_dir():
        saved = checkpoints(path) or checkpoints(path.parent if path.name == "checkpoints" else path)
        return read_model(saved[max(saved)] if saved else path)
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise ConfigError(f"{path} is not a whole safetensors file: {error}") from None


def load(path: Path, pipe: Pipeline) -> None:
    with pipe.mesh.control.together(), torch.no_grad():
        saved = read(path)
        for name, tensor in pipe.state_dict().items():
            if name not in saved or saved[name].shape != tensor.shape:
                raise ConfigError(
                    f"{path} is of another model: it has no {name} of shape {tuple(tensor.shape)}"
                )
            tensor.copy_(saved[name])
        if surplus := saved.keys() - {name for usage in pipe.weights.usages for name in usage.names}:
            raise ConfigError(f"{path} is of another model: it has {min(surplus)}, which this one lacks")


def export(source: Path, out: Path) -> None:
    """A tied weight is written under each of its names, so that a strict `load_state_dict` takes the file."""
    metadata = {"format": "pt", "revpipe_format_version": str(EXPORT_VERSION)}
    content = safetensors.torch.save(read(source), metadata)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, content)
