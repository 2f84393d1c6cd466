"""The pieces of a model that a layer holds: whole modules, and single tensors of the modules around them."""

from collections.abc import Iterator, MutableMapping
from typing import Any, NamedTuple

from torch import nn

from revpipe import _torch


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


class Part(NamedTuple):
    path: str  # what stands before the names of the module's tensors in the uncut model
    module: nn.Module

    @property
    def home(self) -> str:
        """With this begin all of its keys in the model's state dict, and no others."""
        return joined(self.path, self.module.key) if isinstance(self.module, OneTensor) else self.path


class _OneEntry(MutableMapping[str, Any]):
    def __init__(self, table: dict[str, Any], key: str) -> None:
        self._table, self._keys = table, [key] if key in table else []

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, key: str) -> Any:
        if key not in self._keys:
            raise KeyError(key)
        return self._table[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._table[key] = value

    def __delitem__(self, key: str) -> None:
        del self._table[key]


class OneTensor(nn.Module):
    """Its only parameter or buffer is `parent`'s under `key`. To replace it replaces the parent's."""

    def __init__(self, parent: nn.Module, key: str) -> None:
        super().__init__()
        self.key = key
        _torch.share_tables(self, parent, lambda table: _OneEntry(table, key))

    def put(self, tensor: Any) -> Any:
        """Replace its tensor, whatever the type, and return the one that it had."""
        table: Any = _torch.parameters_of(self) or _torch.buffers_of(self)
        before, table[self.key] = table[self.key], tensor
        return before
