"""Makes one rank's state from what the ranks of another cut saved.

What all saved alike is taken as it is. An entry that is named after one of the model's tensors comes from a
rank that held that tensor. Any other difference is refused.
"""

from collections.abc import Collection, Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from revpipe import _torch

# The lists in which torch's schedulers have an item for each group of parameters.
_BY_GROUP = frozenset(
    {"base_lrs", _torch.LAST_RATES, "lr_lambdas", "max_lrs", "min_lrs", "base_momentums", "max_momentums"}
)


class Differs(Exception):
    """Its argument is the path of the entry."""


class RankState(NamedTuple):
    state: Any
    tensors: Collection[str]  # the names of those that its rank held


def equal(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return isinstance(first, int | float) and isinstance(second, int | float) and first == second
    if isinstance(first, Tensor):
        return first.to_dense().equal(second.to_dense())
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second)
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(equal(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(equal, first, second))
    if hasattr(first, "__dict__") and type(first).__eq__ is object.__eq__:
        return equal(vars(first), vars(second))
    return bool(first == second or (first != first and second != second))


def _tensor_named(key: Any, names: Collection[str]) -> str | None:
    """A wrapper, such as AveragedModel, puts its own path before the name."""
    parts = key.split(".") if isinstance(key, str) else []
    return next((name for start in range(len(parts)) if (name := ".".join(parts[start:])) in names), None)


def merged(
    saved: Sequence[RankState], present: Any, names: Collection[str], own: Collection[str], path: str = ""
) -> Any:
    """`present` is the object's state now, `names` are all the model's tensors, and `own` this rank's."""
    first = saved[0].state
    if not all(isinstance(state, dict) for state, _ in saved):
        if not all(equal(first, state) for state, _ in saved[1:]):
            raise Differs(path)
        return first
    result, present = copy(first), present if isinstance(present, dict) else {}
    result.clear()
    for key in dict.fromkeys(key for state, _ in saved for key in state):
        holders = [RankState(state[key], tensors) for state, tensors in saved if key in state]
        if name := _tensor_named(key, names):
            if key not in present and name not in own:
                continue
            holders = [holder for holder in holders if name in holder.tensors] or holders
        elif len(holders) < len(saved):
            raise Differs(f"{path}[{key!r}]")
        result[key] = merged(holders, present.get(key), names, own, f"{path}[{key!r}]")
    return result


def misplaced(state: Any, present: Any, path: str) -> str | None:
    """Return the path of a list that may go by the position of the saving rank's parameters or groups.

    That is one whose length or shapes are not the object's present ones, unless the object has an empty
    list there and the saved one holds no tensors, as with a history of losses.
    """
    if isinstance(state, dict) and not (state and all(isinstance(key, int) for key in state)):
        present = present if isinstance(present, dict) else {}
        found = (misplaced(item, present.get(key), f"{path}[{key!r}]") for key, item in state.items())
        return next(filter(None, found), None)
    if not (saved := _items(state)):
        return None
    if not (now := _items(present)):
        return path if any(map(_shape, saved)) else None
    if list(map(_shape, saved)) != list(map(_shape, now)):
        return path
    found = (
        misplaced(*pair, f"{path}[{number}]") for number, pair in enumerate(zip(saved, now, strict=True))
    )
    return next(filter(None, found), None)


def _items(value: Any) -> list[Any]:
    return list(
        value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    )


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(value.shape) if isinstance(value, Tensor) else ()


def regrouped(state: Any, groups: Sequence[int]) -> Any:
    """Return a scheduler's state with only those of its optimizer's groups."""
    if isinstance(state, list):
        return [regrouped(item, groups) for item in state]
    if type(state) is not dict:
        return state
    return {
        key: [item[group] for group in groups] if key in _BY_GROUP else regrouped(item, groups)
        for key, item in state.items()
    }


def joined_groups(states: Sequence[Any]) -> Any:
    """Undo `regrouped`, for states of one group each."""
    first = states[0]
    if isinstance(first, list) and all(
        isinstance(state, list) and len(state) == len(first) for state in states
    ):
        return [joined_groups(column) for column in zip(*states, strict=True)]
    if all(type(state) is dict and state.keys() == first.keys() for state in states):
        return {
            key: [state[key][0] for state in states]
            if key in _BY_GROUP
            else joined_groups([s[key] for s in states])
            for key in first
        }
    return merged([RankState(state, ()) for state in states], None, (), ())
