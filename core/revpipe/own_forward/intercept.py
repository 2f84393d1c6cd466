"""Hands a listener the operations and module calls of a model's forward, but not what happens within them."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, handle_torch_function

from revpipe import _torch

_CALL = _torch.OUTER_CALL  # torch leaves it out of a module's copies
_PLACES = frozenset(
    {
        Tensor.get_device,
        *(getattr(Tensor, name).__get__ for name in ("device", "is_cpu", "is_cuda", "is_meta")),
    }
)
# A placeholder answers these as its tensor would.
_DESCRIPTIONS = _PLACES | {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "requires_grad", "itemsize")),
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "__len__", "is_floating_point", "__hash__")),
    *(torch.numel, torch.is_floating_point, _torch.set_grad_enabled),
}


class Listener(Protocol):
    def operation(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any: ...
    def module_call(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any: ...


class _Listening(threading.local):
    mode: "_Mode | None" = None
    busy = False


_listening = _Listening()


def is_within_call() -> bool:
    """Say whether a module that forward has called is running, and not forward's own code."""
    return _listening.busy


def _module_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    mode = _listening.mode
    if mode is None or _listening.busy:
        return ((mode and mode.calls.get(module)) or getattr(module, _torch.INNER_CALL))(*args, **kwargs)
    return handle_torch_function(_module_call, (), module, *args, **kwargs)


class _Mode(TorchFunctionMode):
    def __init__(self, listener: Listener, modules: Iterable[nn.Module], device: torch.device) -> None:
        super().__init__()
        self._listener, self._device = listener, device
        self.calls = {module: vars(module).get(_CALL) for module in modules}

    def take_over(self, module: nn.Module) -> None:
        vars(module)[_CALL] = partial(_module_call, module)

    def give_back(self, module: nn.Module) -> None:
        if (call := self.calls[module]) is None:
            del vars(module)[_CALL]
        else:
            vars(module)[_CALL] = call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DESCRIPTIONS:
            if func in _PLACES and isinstance(args[0], nn.Parameter):  # it may be another rank's
                return func(torch.empty(0, device=self._device))
            return func(*args, **kwargs or {})
        _listening.busy = True
        try:
            if func is not _module_call:
                return self._listener.operation(func, args, kwargs or {})
            self.give_back(args[0])
            try:
                return self._listener.module_call(args[0], args[1:], kwargs)
            finally:
                self.take_over(args[0])
        finally:
            _listening.busy = False


@contextmanager
def intercepted(listener: Listener, modules: Iterable[nn.Module], device: torch.device) -> Iterator[None]:
    mode = _listening.mode = _Mode(listener, modules, device)
    for module in mode.calls:
        mode.take_over(module)
    try:
        with mode:
            yield
    finally:
        _listening.mode = None
        for module in mode.calls:
            mode.give_back(module)
