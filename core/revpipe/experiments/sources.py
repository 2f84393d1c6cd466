"""Finds the files of a user's spec without running them, so that the workflow can do it too.

They are the spec's module and all that it imports, directly or not, except installed libraries.
"""

import ast
import hashlib
import os
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NamedTuple

from revpipe.choices import choose
from revpipe.errors import ConfigError
from revpipe.experiments.data.user_code import is_library
from revpipe.models.catalog import MODELS

_NEVER_OWN = ("revpipe", "torch")  # even where they are installed from a checkout


class Module(NamedTuple):
    file: Path | None  # a package may have no __init__.py
    folders: tuple[Path, ...]  # of a package


def is_spec(model: object) -> bool:
    return ":" in str(model)


def model_named(what: str, value: Any) -> str:
    """Return a built-in model's name, or `package.module:factory`, which is case-sensitive."""
    if isinstance(value, dict | list):
        raise ConfigError(f"{what} must be one name, with no space after its colon, not {value!r}")
    if not is_spec(value):
        try:
            return choose(what, value, MODELS)
        except ConfigError as error:
            raise ConfigError(f"{error} (a model of your own is package.module:factory)") from None
    module, _, factory = (part.strip() for part in str(value).rpartition(":"))
    module = module.removeprefix("./").removesuffix(".py").replace("/", ".")  # as the shell completes it
    if not all(part.replace("-", "_").isidentifier() for part in f"{module}.{factory}".split(".")):
        raise ConfigError(
            f"{what} {value!r} is not package.module:factory, with a module that lies below the working "
            "directory or on PYTHONPATH"
        )
    return f"{module}:{factory}"


def _top_level(name: str) -> Module | None:
    # The finders before PathFinder know Python's own modules. Those after it know editable installs.
    for finder in sys.meta_path[sys.meta_path.index(PathFinder) :]:
        if found := finder.find_spec(name, [os.getcwd(), *sys.path] if finder is PathFinder else None):
            places = found.submodule_search_locations or ()
            # A namespace's list would be computed again from sys.path, which may lack the working directory.
            folders = dict.fromkeys(Path(p).absolute() for p in getattr(places, "_path", places))
            file = Path(found.origin).absolute() if found.has_location and found.origin else None
            return Module(file, tuple(folder for folder in folders if folder.is_dir()))
    return None


def find(name: str) -> Module | None:
    """Return where `import name` would look, with the working directory first."""
    parent, _, last = name.rpartition(".")
    if not parent:
        return _top_level(name)
    folders = [folder / last for folder in package.folders] if (package := find(parent)) else []
    for folder in folders:
        if (folder / "__init__.py").is_file():
            return Module(folder / "__init__.py", (folder,))
        if folder.with_name(f"{last}.py").is_file():
            return Module(folder.with_name(f"{last}.py"), ())
    return Module(None, plain) if (plain := tuple(filter(Path.is_dir, folders))) else None


def locate(model: str) -> Path:
    """Return the file of the module in `package.module:factory`."""
    name = model.partition(":")[0]
    if (module := find(name)) and module.file:
        return module.file
    if module:
        raise ConfigError(f"{name} is a folder without an __init__.py; name a module in it")
    parent, _, last = name.rpartition(".")
    package = find(parent) if parent else None
    folders = package.folders if package else (Path.cwd(),)
    alike = [p.stem for folder in folders for p in folder.glob("*.py") if p.stem.lower() == last.lower()]
    where = f"in {folders[0]}" if package and folders else f"in {Path.cwd()} or on Python's path"
    hint = f"; names are case-sensitive, and there is {alike[0]}.py" if alike and last not in alike else ""
    raise ConfigError(f"the spec's module {name} is not {where}{hint}")


def _imports(name: str, module: Module) -> Iterator[str]:
    """Yield every name that may be a module which this one imports, in a function or not."""
    if not module.file or module.file.suffix != ".py":
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = ast.walk(ast.parse(_content(module.file)))
    except (SyntaxError, ValueError):  # importing it will say so
        return
    package = name.split(".") if module.folders else name.split(".")[:-1]
    for node in nodes:
        if isinstance(node, ast.Import):
            names, level = [alias.name for alias in node.names], 0
        elif isinstance(node, ast.ImportFrom):
            base, level = f"{node.module}." if node.module else "", node.level
            names = [base.rstrip("."), *(base + alias.name for alias in node.names)]
        else:
            continue
        # A file may put its own folder on sys.path, so an absolute name may also be a neighbour's.
        for above in [package[: len(package) + 1 - level]] if level else ([], package):
            yield from (".".join(filter(None, [*above, own])) for own in names)


def _content(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None


def modules(model: str) -> dict[str, Module]:
    """Return the user's own modules behind `package.module:factory`, by name."""
    locate(model)
    waiting, seen, found = [model.partition(":")[0]], {""}, {}
    home = waiting[0].partition(".")[0]
    while waiting:
        name = waiting.pop()
        top = name.partition(".")[0]
        if name in seen or top in _NEVER_OWN:
            continue
        seen.add(name)
        module = find(name)
        place = module and (module.file or next(iter(module.folders), None))
        if module and place and (top == home or not is_library(place)):
            found[name] = module
            waiting += [name.rpartition(".")[0], *_imports(name, module)]
    return dict(sorted(found.items()))


def digest(own: dict[str, Module]) -> str:
    """Return a digest that is the same wherever the files lie, and whichever line ends they have."""
    total = hashlib.sha256()
    for name, module in own.items():
        if module.file:
            total.update(name.encode() + b"\0" + _content(module.file).replace(b"\r\n", b"\n") + b"\0")
    return total.hexdigest()
