"""Loads a checkpoint into a pipeline of any cut, or reads its model in one process."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from revpipe.checkpoint.manifest import verify
from revpipe.checkpoint.optimizer import load_optimizer
from revpipe.checkpoint.protocols import Stateful, Trained
from revpipe.checkpoint.reader import Reader, blank, read_into
from revpipe.errors import ConfigError


def load_checkpoint(
    path: str | Path, pipe: Trained, optimizer: Optimizer | None = None, **stateful: Stateful
) -> Any:
    """Restore what `save_checkpoint` wrote, on any number of ranks, and return its `extra`."""
    control = pipe.mesh.control
    with control.together():
        path = verify(Path(path), control)
    with control.together():
        try:
            state = torch.load(path / "state.pt", map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:  # torch's message would advise running the file's code
            raise ConfigError(f"{path / 'state.pt'} holds something that is not data") from None
        saved = Reader(path).read_metadata().state_dict_metadata
        weights = {f"model/{name}": tensor for name, tensor in pipe.state_dict().items()}
        for key, tensor in weights.items():
            found = getattr(saved.get(key), "size", None)
            if found != tensor.shape:
                has = "lacks it" if found is None else f"has {tuple(found)}"
                raise ConfigError(
                    f"{path} is of another model: {key[6:]} is {tuple(tensor.shape)} here, but it {has}"
                )
        known = {name for usage in pipe.weights.usages for name in usage.names}
        if surplus := [key[6:] for key in saved if key.startswith("model/") and key[6:] not in known]:
            raise ConfigError(f"{path} is of another model: it has {surplus[0]}, which this one lacks")
        held = {*state["stateful"], *(["optimizer"] if state["optimizer"] is not None else [])}
        if lacking := {*stateful, *(["optimizer"] if optimizer else [])} - held:
            raise ConfigError(f"{path} holds no {min(lacking)}")
    with control.together():
        if optimizer:
            load_optimizer(path, saved, state["optimizer"], pipe, optimizer)
        read_into(path, weights)
        for name, item in stateful.items():
            item.load_state_dict(state["stateful"][name])
    pipe.steps = state["steps"]
    torch.set_rng_state(state["random"][control.rank if len(state["random"]) == control.world else 0])
    return state["extra"]


def read_model(path: str | Path) -> dict[str, Tensor]:
    """The uncut model's state dict, in one process."""
    path = verify(Path(path))
    saved = Reader(path).read_metadata().state_dict_metadata
    tensors = {key: blank(entry) for key, entry in saved.items() if key.startswith("model/")}
    read_into(path, tensors)
    return {key.removeprefix("model/"): tensor for key, tensor in tensors.items()}
