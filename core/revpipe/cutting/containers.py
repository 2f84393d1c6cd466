"""The state-dict methods and hooks of the modules around the layers, such as the model's own Sequential.

They may rename any entry, so a checkpoint keeps the layers' entries under their plain names, and what the
containers add as an object of its own.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from revpipe import _torch, tree
from revpipe.cutting import absent
from revpipe.layers.parts import OneTensor, Part, joined


def has_logic(container: nn.Module) -> bool:
    def methods(kind: type[nn.Module]) -> tuple[Any, ...]:
        return kind.state_dict, kind.load_state_dict, _torch.own_state_loader(kind)

    has_hooks = _torch.has_saving_hooks(container) or _torch.has_loading_hooks(container)
    return has_hooks or methods(type(container)) != methods(nn.Module)


class ContainerLogic:
    def __init__(self, model: nn.Module, parts: Sequence[Part]) -> None:
        self._model, self._parts = model, parts

    def state_dict(self) -> dict[str, Any]:
        """Return the entries of the model's state dict that are no layer's, under any name."""
        with absent.as_blanks():
            whole = self._model.state_dict()
            plain = {
                joined(path, key): value
                for path, module in self._parts
                for key, value in module.state_dict().items()
            }
        storages = set(map(tree.storage_id, plain.values())) - {None}
        return {
            k: value
            for k, value in whole.items()
            if k not in plain and tree.storage_id(value) not in storages
        }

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
        """Return what the model's `state_dict` would give if its layers had the state `plain`."""
        modules = {part.module for part in self._parts}
        single = {part.home: part.module for part in self._parts if isinstance(part.module, OneTensor)}
        with ExitStack() as undo:
            for module in modules:
                vars(module)["state_dict"] = partial(_copy_entries, plain)
                undo.callback(vars(module).pop, "state_dict")
            for home in single.keys() & plain.keys():
                undo.callback(single[home].put, single[home].put(plain[home]))
            return self._model.state_dict()


def _copy_entries(plain: Any, *, destination: Any, prefix: str, keep_vars: bool) -> None:
    destination.update((key, value) for key, value in plain.items() if key.startswith(prefix))
    _torch.versions_in(destination).update(
        (path, version)
        for path, version in _torch.versions_in(plain).items()
        if f"{path}.".startswith(prefix)
    )
