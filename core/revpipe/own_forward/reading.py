"""Reads from a forward's source whether it uses a module or tensor before, among or after the blocks.

Ranks need their parameters before any batch is seen, so forward cannot be watched for this. The order in
which modules were made says little: OPT makes its last norm before its blocks, and BART its first after them.

A mistake here cannot make a result wrong. What is not found is held at both ends, like a tied weight, and a
use that was missed is refused when it happens (`absent.py`).
"""

import ast
import inspect
import textwrap
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor, nn

from revpipe import _torch
from revpipe.layers.parts import joined
from revpipe.own_forward.lists import is_within

_DESCRIPTIONS = frozenset({"dtype", "device", "shape", "size", "ndim"})
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.GeneratorExp, ast.DictComp)


class _RunsBlocks(NamedTuple):
    """Code that runs those lists of blocks."""

    lists: tuple[int, ...]


class _Use(NamedTuple):
    part: str
    among: tuple[int, ...] = ()  # the lists in whose loop it stands


def places(
    parents: dict[str, nn.Module], lists: Sequence[str], parts: Collection[str]
) -> dict[str, set[int]]:
    """Return where each part is used: 2k is before list k, 2k + 1 among its blocks, and 2k + 2 after it."""
    found: dict[str, set[int]] = defaultdict(set)
    for path, parent in parents.items():
        events = _Reader(path, parent, lists, parts).forward()
        runs = [
            (position, event.lists) for position, event in enumerate(events) if isinstance(event, _RunsBlocks)
        ]
        for position, event in enumerate(events):
            if isinstance(event, _RunsBlocks):
                continue
            if event.among:
                found[event.part].update(range(2 * min(event.among), 2 * max(event.among) + 3))
                continue
            before = [2 * max(own) + 2 for at, own in runs if at < position]
            after = [2 * min(own) for at, own in runs if at > position]
            found[event.part].update(before[-1:] + after[:1] or range(0, 2 * len(lists) + 1, 2))
    return {part: found.get(part) or set(range(0, 2 * len(lists) + 1, 2)) for part in parts}


@lru_cache(maxsize=256)
def _parsed(function: Any) -> ast.FunctionDef | None:
    try:
        (tree,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, TypeError, SyntaxError, ValueError):  # it was typed at a prompt, say
        return None
    return tree if isinstance(tree, ast.FunctionDef) and tree.args.args else None


class _Reader:
    """It lists what one module's forward does, in the order in which Python would do it."""

    def __init__(self, path: str, module: nn.Module, lists: Sequence[str], parts: Collection[str]) -> None:
        self._path, self._module, self._lists, self._parts = path, module, lists, parts
        self._within: list[Any] = []  # the functions that are being read

    def forward(self) -> list[_RunsBlocks | _Use]:
        if getattr(type(self._module), "forward", None) is nn.Sequential.forward:
            return [
                event
                for name in _torch.children_of(self._module)
                for event in self._mention([name], runs=True)
            ]
        return self._method("forward")

    def _method(self, name: str, inherited: bool = False) -> list[_RunsBlocks | _Use]:
        """Read a method.

        With `inherited`, take the next definition that is not being read, as `super()` would.
        """
        for kind in type(self._module).__mro__:
            function = vars(kind).get(name)
            function = function.fget if isinstance(function, property) else function
            if function is None or (inherited and function in self._within):
                continue
            if kind is nn.Module or function in self._within or not inspect.isfunction(function):
                return []
            if not (tree := _parsed(function)):
                return []
            self._within.append(function)
            events = [
                e for statement in tree.body for e in self._read(statement, tree.args.args[0].arg, False)
            ]
            self._within.pop()
            return events
        return []

    def _read(self, node: ast.AST, own: str, runs: bool) -> list[_RunsBlocks | _Use]:
        """`own` is the name of `self`. With `runs`, to mention a list of blocks is to run it."""
        if (chain := _chain(node, own)) is not None:
            return self._mention(chain, runs)
        if isinstance(node, ast.Call):
            if isinstance(node.func, ast.Name) and node.func.id == "len":
                return []
            events = [e for argument in (*node.args, *node.keywords) for e in self._read(argument, own, runs)]
            if isinstance(node.func, ast.Attribute) and ast.unparse(node.func.value).startswith("super("):
                return events + self._method(node.func.attr, inherited=True)
            return events + self._read(node.func, own, True)
        loop = isinstance(node, _LOOPS)
        events = [e for child in ast.iter_child_nodes(node) for e in self._read(child, own, runs or loop)]
        if not (loop and (among := tuple(n for e in events if isinstance(e, _RunsBlocks) for n in e.lists))):
            return events
        return [_RunsBlocks(among), *(_Use(event.part, among) for event in events if isinstance(event, _Use))]

    def _mention(self, chain: list[str], runs: bool) -> list[_RunsBlocks | _Use]:
        """Return what a mention of `self.a.b` stands for. `chain` has its names."""
        if chain and chain[-1] in _DESCRIPTIONS:
            return []
        path: str = self._path
        item: Any = self._module
        for index, name in enumerate(chain):
            if hasattr(type(item), name):  # a method or a property
                if index == 0:
                    return self._method(name)
                break
            path, item = joined(path, name), getattr(item, name, None)
            if not (isinstance(item, nn.Module | Tensor) or callable(item)):
                return []
            if not isinstance(item, nn.Module):
                break
        if part := next((part for part in self._parts if is_within(path, part)), None):
            return [_Use(part)]
        lists = [n for n, own in enumerate(self._lists) if is_within(own, path) or is_within(path, own)]
        is_self = not chain and path not in self._lists
        return [_RunsBlocks(tuple(lists))] if runs and lists and not is_self else []


def _chain(node: ast.AST, own: str) -> list[str] | None:
    """Return the names in `self.a.b` or `self.a["b"]`."""
    if isinstance(node, ast.Name):
        return [] if node.id == own else None
    if isinstance(node, ast.Attribute) and (start := _chain(node.value, own)) is not None:
        return [*start, node.attr]
    key = (
        node.slice.value if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) else None
    )
    if isinstance(key, str) and (start := _chain(node.value, own)) is not None:  # type: ignore[attr-defined]
        return [*start, key]
    return None
