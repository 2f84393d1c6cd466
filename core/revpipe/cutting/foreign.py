"""The layers that other ranks train. This rank's copies of them stay as they were built.

A step may reach them all the same, through a closure or `model.parameters()`. So while it runs, their tensors
are of a class that notices every use. And the caller may save them, so taking their state gives a warning.
So does running a model with a forward of its own, as `generate` does.
"""

import re
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from revpipe import tree
from revpipe.cutting.weights import Usage, holder
from revpipe.errors import ConfigError, RevpipeWarning
from revpipe.layers.layer import Layer
from revpipe.layers.state import version

# These look at a tensor's shape, type or device, and not at its values.
_HARMLESS = re.compile(
    r"__(len|hash|repr)__|dim|numel|size|stride|element_size|is_\w+|type_as|\w+_like|new_\w+"
)
_STALE = (
    "this rank trained only a part of the model, and its other layers are as they were built; "
    "use pipe.full_state_dict() for the whole trained model"
)


def misuse_message(name: str, rank: int) -> str:
    return (
        f"{name} is used on rank {rank}, outside the layers that hold it, and that rank does not keep it up "
        "to date; make it an attribute of the layer that uses it, and take a penalty on the weights from "
        "pipe.parameters() after the step"
    )


class _Noticing:
    """Mixed into a tensor's class."""

    notice: ClassVar[Callable[[Tensor], None]]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = getattr(func, "__name__", ""), tree.flatten([list(args), kwargs or {}])[0]
        used = [] if _HARMLESS.fullmatch(name) else given[:1] if name == "to" else given
        with torch._C.DisableTorchFunctionSubclass():
            if name == "__get__" and func.__self__ not in (Tensor.data, Tensor.T, Tensor.mT):
                used = []
            for tensor in used:
                if isinstance(tensor, _Noticing):
                    type(tensor).notice(tensor)
            return func(*args, **kwargs or {})


class Foreign:
    """`own` are the indices of this rank's layers."""

    def __init__(
        self, usages: Sequence[Usage], layers: Sequence[Layer], own: Collection[int], rank: int
    ) -> None:
        self._rank = rank
        self._holders = {
            usage.name: holder(layers[usage.layers[0]], usage)
            for usage in usages
            if not any(index in own for index in usage.layers)
        }
        self._names: dict[int, str] = {}
        self.read: dict[str, Tensor] = {}  # the buffers and frozen parameters that the last step used
        notice = partial(_notice, self._names, self.read, rank)
        self._classes: dict[type, type] = {
            kind: type(kind.__name__, (_Noticing, kind), {"notice": notice})
            for kind in (Tensor, nn.Parameter)
        }
        modules = {module for module, _ in self._holders.values()}
        inside = {inner for index in own for inner in layers[index].whole().modules()}
        self._alarms = [
            _Stale(module, when_run=layers[0].host is not None)
            for module in dict.fromkeys(part.module for layer in layers for part in layer.parts)
            if module not in inside and not modules.isdisjoint(module.modules())
        ]

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Using a trained parameter is an error. Other tensors that are used go into `read`."""
        self.read.clear()
        self._names.clear()
        swapped, trained = [], []
        for name, (module, attribute) in self._holders.items():
            tensor = (
                module._parameters[attribute]
                if attribute in module._parameters
                else getattr(module, attribute, None)
            )
            if isinstance(tensor, Tensor) and tensor.requires_grad and tensor.is_leaf:
                trained.append((name, tensor, tensor.grad))
            if (kind := type(tensor)) in self._classes:
                self._names[id(tensor)] = name
                swapped.append((tensor, kind))
        try:
            for tensor, kind in swapped:
                tensor.__class__ = self._classes[kind]
            yield
        finally:
            for tensor, kind in swapped:
                tensor.__class__ = kind
        for name, tensor, grad in trained:  # compiled and scripted code does not look at the class
            if tensor.grad is not grad:
                tensor.grad = grad
                raise ConfigError(misuse_message(name, self._rank))

    def name_of(self, tensor: Tensor) -> str | None:
        return next((name for name, place in self._holders.items() if getattr(*place, None) is tensor), None)

    def outdate(self) -> None:
        """Their owners' weights have moved on."""
        for alarm in self._alarms:
            alarm.arm()


def _notice(names: dict[int, str], read: dict[str, Tensor], rank: int, tensor: Tensor) -> None:
    if tensor.requires_grad or tensor.is_meta:
        raise ConfigError(misuse_message(names[id(tensor)], rank))
    read[names[id(tensor)]] = tensor


class _Stale:
    """A hook on a layer's `state_dict`. It falls silent when the caller has loaded weights into the layer."""

    def __init__(self, module: nn.Module, when_run: bool) -> None:
        self._armed_at: int | None = None
        self.handles = [nn.Module.register_state_dict_pre_hook(module, self)]  # a scripted one hides it
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self._tensor = next(chain(trained, module.parameters(), module.buffers()))
        if when_run and trained:
            self.handles.append(nn.Module.register_forward_pre_hook(module, _StaleWhenRun(self)))

    def arm(self) -> None:
        self._armed_at = version(self._tensor)

    def is_stale(self) -> bool:
        return self._armed_at == version(self._tensor)

    def __call__(self, *hook_arguments: Any) -> None:
        if self.is_stale():
            warnings.warn(_STALE, RevpipeWarning, stacklevel=1)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copying or pickling the model takes its state too. The copy gets a hook that does nothing."""
        self()
        return partial, (slice,)


class _StaleWhenRun:
    def __init__(self, alarm: _Stale) -> None:
        self._alarm = alarm

    def __call__(self, *hook_arguments: Any) -> None:
        self._alarm()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy's hook returns the arguments as they are."""
        return getattr, ({}, "get")


@contextmanager
def silent_about_stale_layers() -> Iterator[None]:
    """For code that copies the model, and knows which layers are whose."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", re.escape(_STALE))
        yield


def take_over(layers: Sequence[Layer]) -> list[int]:
    """Remove the hooks that an earlier Pipeline left, and return the layers that it left stale."""
    stale = []
    for layer in layers:
        hooks = [hook for _, module in layer.parts for hook in module._state_dict_pre_hooks.values()]
        for hook in (hook for hook in hooks if isinstance(hook, _Stale)):
            stale += [layer.index] * hook.is_stale()
            for handle in hook.handles:
                handle.remove()
    return stale
