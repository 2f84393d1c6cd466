"""Any UTF-8 text as bytes, so that there is no tokenizer to fit or fetch. The last tenth is held out."""

import ast
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from revpipe.distributed.control import ALONE, ControlPlane
from revpipe.errors import ConfigError
from revpipe.experiments.data.corpus import corpus
from revpipe.experiments.data.dataset import Arrays, sha256
from revpipe.experiments.data.walk import Skipped, files_below


def language_reference() -> str:
    """Return the English prose behind Python's `help()`, about half a megabyte."""
    from pydoc_data.topics import topics

    return "\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))


def docstrings(packages: tuple[str, ...] = ("numpy", "scipy", "sklearn")) -> str:
    """Return several megabytes of technical English that are installed anyway."""
    found: dict[str, None] = {}
    for package in packages:
        spec = find_spec(package)
        assert spec and spec.origin
        for file in sorted(Path(spec.origin).parent.rglob("*.py")):
            if "tests" in file.relative_to(Path(spec.origin).parent).parts:
                continue
            with warnings.catch_warnings(action="ignore"):
                nodes = ast.walk(ast.parse(file.read_bytes()))
            kinds = (ast.Module, ast.ClassDef, ast.FunctionDef)
            found |= dict.fromkeys(ast.get_docstring(node) or "" for node in nodes if isinstance(node, kinds))
    # In the order of their digests, so that the held-out end is like the rest.
    return "\n\n".join(
        sorted((text for text in found if len(text) > 200), key=lambda t: sha256(ascii(t).encode()))
    )


def text_files(path: Path, skipped: Skipped) -> list[Path]:
    """`path` itself, or the .txt files below it."""
    if not path.exists():
        raise ConfigError(f"data-dir {path} does not exist")
    if not path.is_dir():
        return [path]
    files = []
    for file in map(Path, files_below(path, skipped)):
        if file.suffix.lower() == ".txt":
            files.append(file)
        else:
            skipped.add("file(s) that are not .txt", file)
    if not files:
        raise ConfigError(f"{path} holds no .txt files; for .bin or .npy files, pass --dataset=tokens")
    return files


def text(path: Path | None, context: int, control: ControlPlane = ALONE) -> Arrays:
    """`path` is a file, or a folder whose .txt files are joined. Every rank calls this."""
    skipped = Skipped()
    if path is None:
        raw = language_reference().encode()
        tokens, digest = np.frombuffer(raw, np.uint8), sha256(raw)
    else:
        with control.together():
            files = text_files(path, skipped)
        tokens, digest = corpus(files, control)
    windows = (len(tokens) - 1) // context
    if windows < 2:
        raise ConfigError(
            f"{path or 'the text'} has {len(tokens)} bytes; a context of {context} needs {2 * context + 1}"
        )
    inputs, targets = (
        tokens[shift : shift + windows * context].reshape(windows, context) for shift in (0, 1)
    )
    cut = windows - max(windows // 10, 1)
    return Arrays(
        {"train": (inputs[:cut], targets[:cut]), "test": (inputs[cut:], targets[cut:])},
        256,
        digest,
        skipped=skipped.messages(),
    )
