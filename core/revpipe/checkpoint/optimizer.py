"""An optimizer's state by parameter name, so that it loads on any cut."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from revpipe.checkpoint.merging import Differs, RankState, equal, merged
from revpipe.checkpoint.protocols import Trained
from revpipe.errors import ConfigError
from revpipe.fingerprints import is_dense
from revpipe.shards import local

Packed = dict[str, Any]  # its class, its parameters' names, its state dict, and the tensors taken out of that
_POSITIONAL = ("params", "param_names")


def group_names(pipe: Trained, optimizer: Optimizer) -> list[list[str | None]]:
    """Return the names of each group's parameters. None stands for one that is not this rank's."""
    names = {id(parameter): name for name, parameter in pipe.weights.named(parameters=True)}
    return [[names.get(id(parameter)) for parameter in group["params"]] for group in optimizer.param_groups]


def has_groups(item: Any) -> bool:
    """Say whether it is an optimizer with a state dict in torch's layout."""
    return isinstance(item, Optimizer) and {"state", "param_groups"} <= item.state_dict().keys()


def _key(keyword: str, name: str, entry: str) -> str:
    return f"{'optimizer' if keyword == 'optimizer' else f'optimizer:{keyword}'}/{name}/{entry}"


def packed(pipe: Trained, keyword: str, optimizer: Optimizer) -> tuple[Packed, dict[str, Tensor]]:
    """Return the optimizer's state, and apart from it the tensors that are saved by parameter name."""
    names = [name for group in group_names(pipe, optimizer) for name in group]
    tensors: dict[str, Tensor] = {}
    state_dict, taken = optimizer.state_dict(), {}
    state = dict(state_dict["state"])
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    foreign = pipe.model_state.foreign_parameters()
    for index, name in enumerate(names):
        if parameters[index] in foreign:  # Adagrad makes state even for what it never steps
            state.pop(index, None)
        elif name and isinstance(own := state.get(index), dict):
            taken[index] = [
                entry for entry, value in own.items() if isinstance(value, Tensor) and is_dense(local(value))
            ]
            tensors |= {_key(keyword, name, entry): own[entry] for entry in taken[index]}
            state[index] = {entry: value for entry, value in own.items() if entry not in taken[index]}
    kind = type(optimizer).__name__
    return {
        "class": kind,
        "names": names,
        "tensors": taken,
        "state_dict": {**state_dict, "state": state},
    }, tensors


def unpacked(
    path: Path,
    pipe: Trained,
    keyword: str,
    optimizer: Optimizer,
    saved: Sequence[Packed],
    own: Packed | None,
    blank: Callable[[str, Tensor | None], Tensor],
) -> dict[str, Any]:
    """Return the state dict to load, with tensors from `blank`.

    `own` is this rank's, if the cut is the same.
    """
    groups = group_names(pipe, optimizer)
    names = [name for group in groups for name in group]

    parameters = dict(pipe.weights.named(parameters=True))

    def state_of(source: Packed, index: int) -> Any:
        if source["class"] != type(optimizer).__name__:
            raise ConfigError(
                f"{path} holds the state of {source['class']}, not of {type(optimizer).__name__}"
            )
        rest, entries = source["state_dict"]["state"].get(index), source["tensors"].get(index)
        name = source["names"][index]
        tensors = {entry: blank(_key(keyword, name, entry), parameters.get(name)) for entry in entries or ()}
        return {**rest, **tensors} if tensors else rest

    sizes = own and [len(group["params"]) for group in own["state_dict"]["param_groups"]]
    if own and own["names"] == names and sizes == list(map(len, groups)):
        states = {index: state for index in range(len(names)) if (state := state_of(own, index))}
        return {**own["state_dict"], "state": {**_unnumbered(own), **states}}

    sources: dict[str | None, tuple[Packed, int, dict[str, Any]]] = {}
    for source in saved:
        for group in source["state_dict"]["param_groups"]:
            options = {key: value for key, value in group.items() if key not in _POSITIONAL}
            for index in group["params"]:
                if source["names"][index] is None and source["state_dict"]["state"].get(index):
                    raise ConfigError(
                        f"{path}: {keyword} has the state of a parameter that is not the model's, so it "
                        "loads only on the same cut and with the same groups"
                    )
                sources.setdefault(source["names"][index], (source, index, options))
    result, used = optimizer.state_dict(), []
    result["state"] = {}
    for group in result["param_groups"]:
        members = [(index, name) for index in group["params"] if (name := names[index])]
        for index, name in members:
            if name not in sources:
                raise ConfigError(f"{path} holds no {keyword} state for {name}")
            source, saved_index, options = sources[name]
            _refuse_other_options(path, members[0][1], sources[members[0][1]][2], name, options)
            group.update(options)
            if state := state_of(source, saved_index):
                result["state"][index] = state
            used.append(source)
    rest = [
        {
            **{k: v for k, v in source["state_dict"].items() if k != "param_groups"},
            "state": _unnumbered(source),
        }
        for source in {id(source): source for source in used or saved}.values()
    ]
    try:
        shared = merged([RankState(state, ()) for state in rest], None, (), ())
    except Differs as entry:
        raise ConfigError(
            f"{path}: the ranks' {keyword}{entry} differ, so it loads only on the same cut"
        ) from None
    return {**result, **shared, "state": {**shared["state"], **result["state"]}}


def _unnumbered(source: Packed) -> dict[Any, Any]:
    """Return the state that belongs to no one parameter."""
    return {key: value for key, value in source["state_dict"]["state"].items() if not isinstance(key, int)}


def _refuse_other_options(
    path: Path, first: str, its: dict[str, Any], second: str, other: dict[str, Any]
) -> None:
    for option in sorted(its.keys() | other.keys(), key=lambda option: option != "lr"):
        if not equal(its.get(option), other.get(option)):
            raise ConfigError(
                f"{path} has {option} {its.get(option)} for {first} and {other.get(option)} for {second}, "
                "which are in one group here; give the optimizer its groups as they were saved"
            )
