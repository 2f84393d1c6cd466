"""Refuses a model on the meta device whose constructor chose initial values that cannot be made again.

A meta tensor keeps no values, and only `reset_parameters` can be run a second time.
"""

import inspect
from collections import Counter
from functools import lru_cache

from torch import Tensor, nn

from revpipe._torch import reset_of
from revpipe.errors import ConfigError
from revpipe.layers.closures import names_in

_WRITES = frozenset(
    {
        *(name for name in dir(nn.init) if name.endswith("_") and name[0] != "_"),
        "zero_",
        "fill_",
        "mul_",
        "div_",
    }
)
_REPEATED = ("torch", "transformers", "peft", "revpipe")  # the packages whose constructors are known


def lost_values(name: str, cause: str) -> ConfigError:
    return ConfigError(
        f"{name} is on the meta device, which has lost the initial values that {cause}; set them in a "
        "reset_parameters() of the module that holds it, or after making the Pipeline"
    )


def refuse_initialising(model: nn.Module, blank: set[Tensor]) -> None:
    """A write through `.data` leaves no trace in a meta tensor, so the constructors' code is read."""
    for path, module in model.named_modules():
        kind: type = type(module)
        if (write := _write_in(kind)) and not blank.isdisjoint(module.parameters()):
            raise lost_values(path or "the model", f"{kind.__name__}'s constructor gave it with {write}")


def counted(model: nn.Module) -> set[Tensor]:
    """Return the tensors to which only `reset_parameters` should have written.

    A shared tensor is left out, since each of its modules may have. So is one that a constructor of
    transformers writes, whose `_init_weights` has the last word.
    """
    uses = Counter(tensor for _, tensor in model.named_parameters(remove_duplicate=False))
    kinds: dict[nn.Module, type] = {module: type(module) for module in model.modules()}
    written = (module for module, kind in kinds.items() if _write_in(kind, known=("torch",)))
    return {*model.buffers(), *(tensor for tensor, count in uses.items() if count == 1)} - {
        tensor for module in written for tensor in (*module.parameters(), *module.buffers())
    }


@lru_cache
def _write_in(kind: type, known: tuple[str, ...] = _REPEATED) -> str | None:
    if reset_of(kind) or hasattr(kind, "post_init"):  # transformers has `_init_weights` in its place
        return None
    waiting, seen = [vars(base).get("__init__") for base in kind.__mro__], set()
    while waiting:
        function = waiting.pop()
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        if str(function.__module__).partition(".")[0] not in known:
            names = names_in(function.__code__)
            if found := names & _WRITES:
                return min(found)
            waiting += [getattr(kind, name, None) or function.__globals__.get(name) for name in names]
    return None
