"""An optimizer's state by parameter name, so that it loads on any cut."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from revpipe.checkpoint.protocols import Trained
from revpipe.checkpoint.reader import blank, read_into
from revpipe.errors import ConfigError


def _names(pipe: Trained, optimizer: Optimizer) -> list[str]:
    names = {id(parameter): name for name, parameter in pipe.weights.named(parameters=True)}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if any(id(parameter) not in names for parameter in parameters):
        raise ConfigError("the optimizer has parameters that are not among pipe.parameters()")
    return [names[id(parameter)] for parameter in parameters]


def optimizer_state(pipe: Trained, optimizer: Optimizer) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Its tensors, and for each parameter its group's options and the rest of its state."""
    names, packed = _names(pipe, optimizer), optimizer.state_dict()
    tensors: dict[str, Tensor] = {}
    options, kind = {}, type(optimizer).__name__
    for group in packed["param_groups"]:
        shared = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        for index in group["params"]:
            state = packed["state"].get(index, {})
            held = [key for key, value in state.items() if isinstance(value, Tensor)]
            tensors |= {f"optimizer/{names[index]}/{key}": state[key] for key in held}
            plain = {key: value for key, value in state.items() if key not in held}
            options[names[index]] = {"group": shared, "plain": plain, "tensors": held, "class": kind}
    return tensors, options


def load_optimizer(
    path: Path, saved: Mapping[str, Any], options: dict[str, Any], pipe: Trained, optimizer: Optimizer
) -> None:
    names, packed = _names(pipe, optimizer), optimizer.state_dict()
    tensors: dict[str, Tensor] = {}
    packed["state"] = {}
    for group in packed["param_groups"]:
        for index in group["params"]:
            if (entry := options.get(names[index])) is None:
                raise ConfigError(f"{path} holds no optimizer state for {names[index]}")
            if entry["class"] != (kind := type(optimizer).__name__):
                raise ConfigError(f"{path} holds the state of {entry['class']}, not of {kind}")
            group.update(entry["group"])
            state = dict(entry["plain"])
            for key in entry["tensors"]:
                full = f"optimizer/{names[index]}/{key}"
                state[key] = tensors[full] = blank(saved[full])
            if state:
                packed["state"][index] = state
    read_into(path, tensors)
    optimizer.load_state_dict(packed)
