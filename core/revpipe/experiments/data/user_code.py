"""Turns an exception in a user's spec into one line that says where it was raised."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from revpipe.errors import ConfigError, RevpipeError, is_out_of_memory

_PACKAGE, _STANDARD = Path(__file__).parents[2], Path(traceback.__file__).parent


def is_library(file: Path) -> bool:
    installed = {"site-packages", "dist-packages"} & set(file.parts)
    return bool(installed) or file.is_relative_to(_PACKAGE) or file.is_relative_to(_STANDARD)


@contextmanager
def blamed(what: str) -> Iterator[None]:
    try:
        yield
    except RevpipeError:
        raise
    except (Exception, SystemExit) as error:  # a script that parses its arguments on import exits
        if is_out_of_memory(error):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if not (f.filename.startswith("<") or is_library(Path(f.filename)))]
        place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
        raise ConfigError(f"{what} raised {type(error).__name__}: {error}{place}") from error
