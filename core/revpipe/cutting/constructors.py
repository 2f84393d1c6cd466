"""Refuses a model on the meta device whose constructor chose initial values that cannot be made again.

A meta tensor keeps no values, and only `reset_parameters` can be run a second time.
"""

import inspect
from collections import Counter
from typing import Any

from torch import Tensor, nn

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


def reset_of(module: Any) -> Any:
    """nn.MultiheadAttention has only the second spelling."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def lost_values(name: str, cause: str) -> ConfigError:
    return ConfigError(
        f"{name} is on the meta device, which has lost the initial values that {cause}; set them in a "
        "reset_parameters() of the module that holds it, or after making the Pipeline"
    )


def initialises(module: nn.Module) -> bool:
    """A write through `.data` leaves no trace in a meta tensor, so the constructor's code is read."""
    return _write_in(type(module)) is not None


def counted(model: nn.Module) -> set[Tensor]:
    """Return the tensors to which only `reset_parameters` should have written.

    A shared tensor is left out, since each of its modules may have. So is one that a constructor of
    transformers writes, whose `_init_weights` has the last word.
    """
    uses = Counter(tensor for _, tensor in model.named_parameters(remove_duplicate=False))
    written = (module for module in model.modules() if _write_in(type(module), known=("torch",)))
    return {*model.buffers(), *(tensor for tensor, count in uses.items() if count == 1)} - {
        tensor for module in written for tensor in (*module.parameters(), *module.buffers())
    }


def refusal(path: str, module: nn.Module) -> ConfigError:
    kind = type(module)
    return lost_values(path or "the model", f"{kind.__name__}'s constructor gave it with {_write_in(kind)}")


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
