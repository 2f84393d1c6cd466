"""Reads the configuration as people write it, by its schema.

Keys and names may be in any letter case, numbers may be quoted or written as 1e-3, and a single value
may stand for a list of one. Whatever is still wrong is reported with its key.
"""

import copy
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jsonschema
import yaml

from revpipe.choices import choose, suggestion
from revpipe.errors import ConfigError
from revpipe.experiments.values import real, size, switch, whole
from revpipe.files import read_text

SCHEMA = Path(__file__).parents[2] / "schemas" / "config.schema.yaml"
_SLURM_TIME = re.compile(r"(?:(\d{1,4})-)?(\d{1,4}):(\d\d):\d\d")


class _Loader(yaml.SafeLoader):
    """Leaves values as text for the schema to read. YAML's own guess makes 83 of the account 0123."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if key_of(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"found {key.value!r} twice", problem_mark=key.start_mark)
            seen.add(key_of(key.value))
        return node


def read_file(path: str | Path) -> dict[str, Any]:
    try:
        content = yaml.load(read_text(Path(path)), _Loader) or {}
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{path}: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must be a map of keys to values")
    return content


def as_typed(parsed: Mapping[str, Any], arguments: Iterable[str]) -> dict[str, Any]:
    """The values of --config, with the text again of those that Snakemake took for numbers."""
    texts = dict(argument.split("=", 1) for argument in arguments)
    return {
        key: texts[key].strip("'\"") if isinstance(value, int | float) else value
        for key, value in parsed.items()
    }


def overlaid(base: Any, changes: Any) -> Any:
    """`base` with `changes`, map by map."""
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    spelt, result = {key_of(key): key for key in base}, dict(base)
    for key, value in changes.items():
        own = spelt.get(key_of(key), key)
        result[own] = overlaid(base.get(own), value)
    return result


def key_of(text: object) -> str:
    return str(text).strip().lower().replace("-", "_")


def checked(config: dict[str, Any]) -> dict[str, Any]:
    schema = yaml.safe_load(SCHEMA.read_text())
    clean = _read(config, schema, schema["$defs"], "")
    if error := jsonschema.exceptions.best_match(
        jsonschema.Draft202012Validator(schema).iter_errors(_given(clean))
    ):
        raise ConfigError(f"{'.'.join(map(str, error.absolute_path)) or 'config'}: {error.message[:300]}")
    return clean


def _given(value: Any) -> Any:
    return {k: _given(v) for k, v in value.items() if v is not None} if isinstance(value, dict) else value


def _read(value: Any, schema: dict[str, Any], definitions: dict[str, Any], where: str) -> Any:
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    if value is None or value == "":
        if "default" in schema:
            return copy.deepcopy(schema["default"])
        if schema.get("type") != "object":
            raise ConfigError(f"{where} has no value")
        value = {}
    if "enum" in schema:
        return choose(f"{where}:", value, schema["enum"])
    if schema.get("format") == "size":
        size(where, value)
    if schema.get("format") == "minutes" and (clock := _SLURM_TIME.fullmatch(str(value).strip())):
        days, hours, minutes = (int(part or 0) for part in clock.groups())
        value = (days * 24 + hours) * 60 + minutes
    match schema["type"]:
        case "object":
            return _read_object(value, schema, definitions, where)
        case "array":
            items = value if isinstance(value, list | tuple) else [value]
            return [_read(item, schema["items"], definitions, where) for item in items]
        case "integer":
            return whole(where, value, schema.get("minimum", 0))
        case "number":
            return real(where, value, schema.get("minimum", -1e300))
        case "boolean":
            return switch(where, value)
    if isinstance(value, dict | list):
        raise ConfigError(f"{where} must be one value, not {value!r}")
    return str(value)


def _read_object(
    value: Any, schema: dict[str, Any], definitions: dict[str, Any], where: str
) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ConfigError(f"{where} must be a map of keys to values, not {value!r}")
    known, others = schema.get("properties"), schema.get("additionalProperties")
    prefix = f"{where}." if where else ""
    if known is None:  # names of the user's choosing, or settings
        if others is None:
            return {key_of(key): item for key, item in value.items()}
        return {
            str(key).strip(): _read(item, others, definitions, f"{prefix}{key}")
            for key, item in value.items()
        }
    given = {}
    for key, item in value.items():
        if key_of(key) not in known:
            raise ConfigError(f"unknown key {prefix + str(key)!r}; {suggestion(key, known)}")
        given[key_of(key)] = item
    return {key: _read(given.get(key), inner, definitions, prefix + key) for key, inner in known.items()}
