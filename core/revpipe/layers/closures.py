"""The state that a function can reach: its closure, the globals that it names, and the object that it is."""

import inspect
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, ModuleType
from typing import Any

from torch import Tensor, nn


def names_in(code: CodeType) -> set[str]:
    """Return the global and attribute names in that code, and in the comprehensions within it."""
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


class Variables:
    """It notes the variables that a callable can reach, with their present values."""

    def __init__(self, given: Any) -> None:
        self.function = function = given.func if isinstance(given, partial) else given
        self.cells: dict[str, tuple[CellType, Any]] = {}
        self.names: dict[str, Any] = {}
        function = getattr(function, "__func__", function)
        self._globals = function.__globals__ if inspect.isfunction(function) else {}
        if inspect.isfunction(function):
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                with suppress(ValueError):  # it is not yet assigned
                    self.cells[name] = cell, cell.cell_contents
            self.names = {n: self._globals[n] for n in names_in(function.__code__) if n in self._globals}
        self.bound = [*given.args, *given.keywords.values()] if isinstance(given, partial) else []

    def by_name(self) -> dict[str, Any]:
        return {**self.names, **{name: value for name, (_, value) in self.cells.items()}}

    def reached(self) -> list[Any]:
        return [getattr(self.function, "__self__", self.function), *self.bound, *self.by_name().values()]

    def modules(self) -> nn.Module:
        return nn.ModuleList([item for item in self.reached() if isinstance(item, nn.Module)])

    @property
    def package(self) -> str:
        return str(getattr(self.function, "__module__", "")).partition(".")[0]

    def put_back(self) -> None:
        for cell, value in self.cells.values():
            cell.cell_contents = value
        self._globals.update(self.names)


def closures_in(module: nn.Module) -> list[Any]:
    """Return the functions with a closure that the module, or one within it, holds in an attribute."""
    held = (item for inner in module.modules() for item in vars(inner).values())
    return list(dict.fromkeys(item for item in held if inspect.isfunction(item) and item.__closure__))


def reads_only_its_arguments(given: Any, depth: int = 4) -> bool:
    """Say whether that callable reaches nothing in which a layer could leave a tensor for it."""
    if given is None or isinstance(given, bool | int | float | str | Tensor | ModuleType):
        return True
    kind = given if inspect.isroutine(given) else type(given)
    if str(kind.__module__).partition(".")[0] in ("torch", "revpipe", "math"):
        return not isinstance(given, nn.Module) or not any(given.children())
    if not depth or not (inspect.isfunction(given) or isinstance(given, partial)):
        return False
    others = (item for item in Variables(given).reached() if item is not given)
    return all(reads_only_its_arguments(item, depth - 1) for item in others)
