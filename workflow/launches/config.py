"""Reads the configuration as text, and gives each value the type that the schema names.

`configfile:` cannot do this. It lets YAML guess, which makes 83 of the account 0123 and 5400 minutes of the
time limit 90:00. Keys may also be in any letter case here, and one value may stand for a list.
"""

import re
from functools import reduce
from pathlib import Path
from typing import Any

import yaml
from snakemake.utils import validate

from launches.slurm import commas, minutes, sbatch_options
from revpipe.choices import choose, suggestion
from revpipe.errors import ConfigError
from revpipe.experiments.values import real, size, switch, whole
from revpipe.files import read_text

Config = dict[str, Any]
_SCHEMA_FILE = Path(__file__).parents[1] / "schemas" / "config.schema.yaml"
_SCHEMA = yaml.safe_load(_SCHEMA_FILE.read_text())


class _TextLoader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), {}
        for key, _ in node.value:
            if seen.setdefault(key_of(key.value), key) is not key:
                raise yaml.MarkedYAMLError(problem=f"found {key.value!r} twice", problem_mark=key.start_mark)
        return node


def read(path: str | Path) -> Config:
    try:
        return _typed(yaml.load(read_text(Path(path)), _TextLoader), {"type": "object"}, str(path))
    except yaml.YAMLError as error:
        raise ConfigError(f"{path}: {error}") from None


def checked(*layers: Config) -> Config:
    """Each layer overrides those before it."""
    config = _typed(reduce(_overlaid, layers), _SCHEMA, "")
    config |= sbatch_options(config["sbatch_options"])
    validate(config, str(_SCHEMA_FILE), set_default=False)
    return config


def key_of(text: object) -> str:
    return str(text).strip().lower().replace("-", "_")


def _overlaid(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    spelt = {key_of(key): key for key in base}
    changes = {spelt.get(key_of(key), key): value for key, value in changes.items()}
    return base | {key: _overlaid(base.get(key), value) for key, value in changes.items()}


def _typed(value: Any, schema: dict[str, Any], where: str) -> Any:
    schema = _SCHEMA["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    kind = schema["type"][0] if isinstance(schema["type"], list) else schema["type"]
    if value in (None, "") and (value := schema.get("default", {} if kind == "object" else "")) is None:
        return None
    if schema.get("format") == "commas" and not isinstance(value, dict):
        return commas(",".join(map(str, value)) if isinstance(value, list) else str(value)) or None
    if kind == "array":
        items = value if isinstance(value, list) else [value]
        if schema.get("format") == "words":  # "--bind /data" and "unshare -r" are two words each
            items = [w for i in items for w in re.split(r"^(--[\w-]+|\w+(?=\s+-))\s+", str(i or "")) if w]
        return [_typed(item, schema["items"], where) for item in items]
    if value == "" or isinstance(value, dict) != (kind == "object") or isinstance(value, list):
        raise ConfigError(f"{where} must be {'a map' if kind == 'object' else 'one value'}, not {value!r}")
    if kind == "object" and "properties" in schema:
        known, prefix = schema["properties"], f"{where}." * bool(where)
        if unknown := [str(key) for key in value if key_of(key) not in known]:
            raise ConfigError(f"unknown key {prefix + unknown[0]!r}; {suggestion(unknown[0], known)}")
        value = {key_of(key): item for key, item in value.items()}
        return {key: _typed(value.get(key), inner, prefix + key) for key, inner in known.items()}
    if kind == "object" and (inner := schema.get("additionalProperties")):  # names of the user's choosing
        return {str(key).strip(): _typed(item, inner, f"{where}.{key}") for key, item in value.items()}
    if kind == "object":
        return {key_of(key): item for key, item in value.items()}
    if "enum" in schema:
        return choose(f"{where}:", value, schema["enum"])
    if kind in ("integer", "number") and "format" not in schema:
        return {"integer": whole, "number": real}[kind](where, value, schema.get("minimum", -1e300))
    parse = {"minutes": minutes, "size": size, "boolean": switch}.get(schema.get("format", kind))
    return parse(where, value) if parse else str(value)
