"""Attributes that a block sets as it runs, such as a statistic. A later stage's copy of the block lacks them.

A model's forward may read them, and would get an old value there. So a stage watches what its calls set, in
the first step and in evaluation, and the log names those attributes. Later stages put alarms in their place.
"""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any, NoReturn

from torch import nn

from revpipe import _torch
from revpipe.errors import ConfigError
from revpipe.layers.closures import Variables
from revpipe.layers.contents import Contents
from revpipe.layers.parts import joined

Attribute = tuple[str, str]  # a module's path, and a name
_TORCHS_OWN = frozenset(vars(nn.Module())) | {_torch.OUTER_CALL}
_NOTHING = nn.Module()


def _look(modules: Iterable[tuple[str, nn.Module]]) -> dict[Attribute, list[Any]]:
    """Return each attribute's value, followed by its items."""
    return {
        (path, name): [value, *(value.values() if isinstance(value, dict) else value)]
        if isinstance(value, list | dict)
        else [value]
        for path, module in modules
        for name, value in vars(module).items()
        if name not in _TORCHS_OWN
    }


@contextmanager
def noting(modules: list[tuple[str, nn.Module]], found: set[Attribute], end: ExitStack) -> Iterator[None]:
    """Add those to `found` that are assigned or filled. The hooks have to last beyond forward's `end`."""
    before = _look(modules)
    try:
        yield
    finally:  # the stage may end within the call
        for key, now in _look(modules).items():
            if list(map(id, now)) != list(map(id, before.get(key, ()))):
                found.add(key)
        for path, module in modules:
            if hooks := _torch.forward_hooks(module):
                end.callback(_refuse_removed_hooks, path, module, hooks)


@contextmanager
def variables_unchanged(parents: Iterable[nn.Module], path: str) -> Iterator[None]:
    """Wrap the call of the module at `path`, and refuse a write to a global that a parent's forward names."""
    forwards = [inspect.unwrap(type(parent).forward) for parent in parents]
    before = {forward: Variables(forward).by_name() for forward in forwards}
    contents = {
        name: Contents(_NOTHING, [value], forward.__module__.partition(".")[0])
        for forward, named in before.items()
        for name, value in named.items()
        if not (callable(value) or isinstance(value, ModuleType))
    }
    classes = {
        name: (own, dict(vars(own)))
        for named in before.values()
        for name, own in named.items()
        if type(own) is type
    }
    changed = []
    try:
        yield
    finally:  # the stage may end within the call
        for forward, named in before.items():
            changed += [
                name for name, now in Variables(forward).by_name().items() if now is not named.get(name)
            ]
        changed += [name for name, own in contents.items() if not own.unchanged()]
        for name, (kind, held) in classes.items():
            changed += [
                f"{name}.{key}"
                for key, now in vars(kind).items()
                if key[0] != "_" and now is not held.get(key)
            ]
        if changed:
            raise ConfigError(
                f"{path} changes {changed[0]}, which the model's forward uses, and no other rank would see "
                "that; let it return that value, or give an extra loss to revpipe.add_loss"
            )


def _refuse_removed_hooks(path: str, module: nn.Module, hooks: set[int]) -> None:
    if hooks - _torch.forward_hooks(module):
        raise ConfigError(
            f"the model's forward puts a hook on {path or 'itself'} and removes it again, so neither a rerun "
            "nor another rank sees what it does; let the block return what forward needs"
        )


class _Alarm:
    __slots__ = ("_name",)

    def __init__(self, name: str) -> None:
        self._name = name

    def _raise(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise ConfigError(
            f"the model uses {self._name}, which was set as an earlier stage ran its layers; let the block "
            "return that value, or give an extra loss to revpipe.add_loss"
        )

    __getattr__ = _raise


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"):
    for _side in ("", "r"):
        setattr(_Alarm, f"__{_side}{_name}__", _Alarm._raise)
for _name in "bool int float index len iter getitem setitem call neg abs eq ne lt le gt ge".split():  # noqa: SIM905
    setattr(_Alarm, f"__{_name}__", _Alarm._raise)


def set_alarm(module: nn.Module, attribute: Attribute, undo: ExitStack) -> None:
    held, name = vars(module), attribute[1]
    if name in held:
        undo.callback(held.update, {name: held[name]})
    else:
        undo.callback(held.pop, name, None)
    held[name] = _Alarm(joined(*attribute))
