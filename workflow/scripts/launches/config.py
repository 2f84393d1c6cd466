"""Reads the configuration as text, and gives each value the type that `schema.py` names.

`configfile:` cannot do this. It lets YAML guess, which makes 83 of the account 0123 and 5400 minutes of the
time limit 90:00.
"""

from functools import reduce
from pathlib import Path
from typing import Any

import yaml

from launches.schema import Map, Project
from launches.slurm import sbatch_options
from revpipe.errors import ConfigError
from revpipe.experiments.parsing import key_of, parsed
from revpipe.files import read_text

Config = dict[str, Any]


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
        return parsed(Map, yaml.load(read_text(Path(path)), _TextLoader), str(path))
    except yaml.YAMLError as error:
        raise ConfigError(f"{path}: {error}") from None


def checked(*layers: Config) -> Config:
    """Return the configuration with its types and defaults. Each layer overrides those before it."""
    config = parsed(Project, reduce(_overlaid, layers)).model_dump()
    return config | sbatch_options(config["sbatch_options"])


def _overlaid(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    spelt = {key_of(key): key for key in base}
    changes = {spelt.get(key_of(key), key): value for key, value in changes.items()}
    return base | {key: _overlaid(base.get(key), value) for key, value in changes.items()}
