"""One of torch's functions or a module's call, as a model's forward has asked for it."""

import re
import zlib
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from torch import Tensor

from revpipe.nests import ContextValues, Nest

# By a tensor's number: the check of the pure operation that made it, and which of its results it is.
Origins = dict[int | None, tuple[int, int]]
_IN_PLACE = re.compile(r"__(setitem|i(add|sub|mul|truediv|div|and|or|pow))__|.*[^_]_")
_RANDOM = re.compile("rand|dropout|bernoulli|normal|multinomial|poisson|gumbel|rrelu|empty")


@cache
def _nature(function: str) -> tuple[bool, bool]:
    """Say whether it writes to its first argument, and whether its arguments decide its result."""
    writes = bool(_IN_PLACE.fullmatch(function))
    return writes, not (writes or _RANDOM.search(function))


class Operation:
    """Its `check` finds it in the log.

    There a tensor stands for how it was computed, if that decides its values, and else for its number. So two
    equal computations may change places. A module's call has `variables`, and a function's has none.
    """

    __slots__ = ("arguments", "check", "is_pure", "name", "nest", "numbers", "skeleton", "writes")

    def __init__(
        self,
        name: str,
        args: Any,
        kwargs: Mapping[str, Any],
        variables: ContextValues | None,
        number_of: Callable[[Tensor], int | None],
        origins: Origins,
    ) -> None:
        self.name, self.nest = name, Nest()
        self.arguments = (args, kwargs) if variables is None else None  # a function changes no container
        self.skeleton = self.nest.flatten_call(args, kwargs, variables or {})
        self.numbers = numbers = list(map(number_of, self.nest.tensors))
        self.writes, self.is_pure = _nature(name) if variables is None else (False, False)
        if self.writes and numbers:
            origins.pop(numbers[0], None)
        self.check = zlib.crc32(repr((name, self.skeleton, *map(origins.get, numbers, numbers))).encode())
