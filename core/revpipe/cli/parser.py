"""An argument parser whose errors are one line, and the flags of a run."""

import argparse
from dataclasses import fields
from typing import Any, NoReturn

from revpipe.choices import suggestion
from revpipe.errors import ConfigError
from revpipe.experiments.settings import Settings


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str, **options: Any) -> None:
        super().__init__(prog, description=description, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(message)

    def parse(self, arguments: list[str]) -> argparse.Namespace:
        given, unknown = self.parse_known_args(arguments)
        if unknown:
            name = unknown[0].partition("=")[0]
            hint = suggestion(name, (flag for action in self._actions for flag in action.option_strings))
            raise ConfigError(
                f"unknown argument {name!r}; {hint if hint.startswith('did') else 'see --help'}"
            )
        return given

    def add_settings(self) -> None:
        """Values stay text, and None where not given. `settings_from` reads them."""
        groups: dict[str, Any] = {}
        for item in fields(Settings):
            title, text = item.metadata["group"], item.metadata["help"]
            if title not in groups:
                groups[title] = self.add_argument_group(title)
            if item.default is not None and item.default is not False:
                text += f" (default: {item.default})"
            is_switch = item.type in (bool, bool | None)
            shape = {"nargs": "?", "const": "true", "metavar": "BOOL"} if is_switch else {"metavar": "X"}
            groups[title].add_argument(f"--{item.name.replace('_', '-')}", help=text, **shape)


def given_settings(given: argparse.Namespace) -> dict[str, Any]:
    return {item.name: value for item in fields(Settings) if (value := getattr(given, item.name)) is not None}
