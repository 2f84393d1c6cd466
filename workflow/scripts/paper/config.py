"""Reads the configuration as people write it, by its schema.

Keys and names may be in any letter case, numbers may be quoted or written as 1e-3, and a single value
may stand for a list of one. Whatever is still wrong is reported with its key.
"""

import copy
from pathlib import Path
from typing import Any

import jsonschema
import yaml

from revpipe.choices import choose, suggestion
from revpipe.errors import ConfigError
from revpipe.experiments.settings import real, switch, whole

SCHEMA = Path(__file__).parents[2] / "schemas" / "config.schema.yaml"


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
