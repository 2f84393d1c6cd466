"""Reads what people type in a flag or a file, by pydantic's types."""

import os
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import cache
from typing import Annotated, Any, get_args

from pydantic import BeforeValidator, Field, FiniteFloat, TypeAdapter, ValidationError

from revpipe.byte_sizes import size_reader
from revpipe.choices import choose, dataset_named, is_auto, suggestion
from revpipe.errors import ConfigError
from revpipe.experiments.settings import MEASURES, Settings
from revpipe.experiments.sources import model_named
from revpipe.schedule.generators import SCHEDULES
from revpipe.schedule.table import is_file

_adapter = cache(TypeAdapter)


# People write 1e5 for a whole number.
Whole = Annotated[int, BeforeValidator(_adapter(FiniteFloat).validate_python), Field(le=2**40)]
Count = Annotated[Whole, Field(ge=1)]
Amount = Annotated[FiniteFloat, Field(ge=0)]
Size = Annotated[int, Field(ge=1), BeforeValidator(size_reader())]


def parsed(kind: Any, value: Any, what: str = "") -> Any:
    """Return the value as that type, or raise an error that says where in it the first fault is."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(str(part) for part in (what, *fault["loc"]) if part != "")
        if "error" in fault.get("ctx", {}):  # one of our own validators has raised it
            raise ConfigError(f"{where}: {fault['ctx']['error']}".removeprefix(": ")) from None
        if fault["type"] == "missing":
            raise ConfigError(f"{where} is missing") from None
        raise ConfigError(
            f"{where} is {fault['input']!r}: {fault['msg'][0].lower()}{fault['msg'][1:]}"
        ) from None


def key_of(text: object) -> str:
    return str(text).strip().lower().replace("-", "_")


def _items(value: Any) -> list[str]:
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    return [str(item).strip() for item in items]


def _path(what: str, value: Any) -> str:
    if isinstance(value, list | dict) or value == "":
        raise ConfigError(f"{what} must be a path, not {value!r}")
    return os.path.expanduser(str(value))


def _schedule(what: str, value: Any) -> str:
    return str(value) if is_file(str(value)) else choose(what, value, (*SCHEDULES, "auto", "dualpipe-v"))


# The settings whose type does not say how they are spelt.
_READERS: dict[str, Callable[[str, Any], Any]] = {
    "model": model_named,
    "dataset": dataset_named,
    "schedule": _schedule,
    "memory_budget": lambda what, value: parsed(Size, value, what),
    "total_memory": lambda what, value: parsed(Size, value, what),
    "context_budget": lambda what, value: parsed(Size, value, what),
    "partition": lambda what, value: ",".join(_items(value)),
    "spec_files": lambda what, value: tuple(_path(what, item) for item in _items(value)),
    "measure": lambda what, value: ",".join(sorted({choose(what, item, MEASURES) for item in _items(value)})),
}
_TYPES = {int: Whole, float: FiniteFloat, bool: bool}
_FIELDS = {item.name: item for item in fields(Settings)}


@cache
def _type_of(name: str) -> Any:
    """Return the pydantic type of a number or a switch, with its bounds. For a path it is None."""
    item = _FIELDS[name]
    kind = (get_args(item.type) or [item.type])[0]
    return Annotated[_TYPES[kind], Field(**item.metadata["bounds"])] if kind in _TYPES else None


def _setting(name: str, value: Any) -> Any:
    item, what = _FIELDS[name], name.replace("_", "-")
    if name in _READERS:
        return _READERS[name](what, value)
    if item.metadata["options"]:
        return choose(what, value, item.metadata["options"])
    if _type_of(name) is None:
        return _path(what, value)
    if is_auto(value) and str in get_args(item.type):
        return "auto"
    return parsed(_type_of(name), str(value).strip(), what)  # as text, True is no number


def settings_from(given: Mapping[str, Any]) -> Settings:
    """Make settings of values as people write them. None leaves the default."""
    if unknown := [key for key in given if key_of(key) not in _FIELDS]:
        raise ConfigError(f"unknown setting {unknown[0]!r}; {suggestion(unknown[0], _FIELDS)}")
    values = {key_of(key): value for key, value in given.items() if value is not None}
    return Settings(**{name: _setting(name, value) for name, value in values.items()})
