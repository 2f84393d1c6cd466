"""The state-dict methods and hooks of the modules around the layers, such as the model's own Sequential.

They may rename any entry, so a checkpoint keeps the layers' entries under their plain names, and what the
containers add as an object of its own.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn, strided

from revpipe.cutting import absent
from revpipe.layers.parts import OneTensor, Part, joined

_METHODS = ("state_dict", "load_state_dict", "_load_from_state_dict")
_HOOKS = (
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


def any_has_logic(containers: Iterable[nn.Module]) -> bool:
    return any(
        any(getattr(container, hooks) for hooks in _HOOKS)
        or any(getattr(type(container), name) is not getattr(nn.Module, name) for name in _METHODS)
        for container in containers
    )


class ContainerLogic:
    def __init__(self, model: nn.Module, parts: Sequence[Part]) -> None:
        self._model, self._parts = model, parts

    def state_dict(self) -> dict[str, Any]:
        """The entries of the model's state dict that are no layer's, under any name."""
        with absent.as_blanks():
            whole = self._model.state_dict()
            plain = {
                joined(path, key): value
                for path, module in self._parts
                for key, value in module.state_dict().items()
            }
        storages = set(map(_storage, plain.values())) - {None}
        return {k: value for k, value in whole.items() if k not in plain and _storage(value) not in storages}

    def load_state_dict(self, added: Mapping[str, Any]) -> None:
        """Call this once the layers are loaded. They take their own state again."""
        with absent.as_blanks():
            whole = self._model.state_dict()
        whole.update(added)
        if type(self._model).load_state_dict is nn.Module.load_state_dict:
            self._model.load_state_dict(whole, strict=False)  # a hook may leave out frozen weights
        else:
            self._model.load_state_dict(whole)

    def applied_to(self, plain: Mapping[str, Any]) -> Any:
        """What the model's `state_dict` would give if its layers had the state `plain`."""
        modules = {part.module for part in self._parts}
        single = {part.home: part.module for part in self._parts if isinstance(part.module, OneTensor)}
        with ExitStack() as undo:
            for module in modules:
                vars(module)["state_dict"] = partial(_copy_entries, plain)
                undo.callback(vars(module).pop, "state_dict")
            for home in single.keys() & plain.keys():
                undo.callback(single[home].put, single[home].put(plain[home]))
            return self._model.state_dict()


def _storage(value: Any) -> int | None:
    return id(value.untyped_storage()) if isinstance(value, Tensor) and value.layout == strided else None


def _copy_entries(plain: Any, *, destination: Any, prefix: str, keep_vars: bool) -> None:
    destination.update((key, value) for key, value in plain.items() if key.startswith(prefix))
    destination._metadata.update(
        (path, version) for path, version in plain._metadata.items() if f"{path}.".startswith(prefix)
    )
