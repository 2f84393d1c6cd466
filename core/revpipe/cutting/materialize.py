"""Gives a rank's layers their memory.

A model built on the meta device has none. What no file holds is then initialised by the modules' own
`reset_parameters`, from a seed that depends on the layer alone, so no weight depends on the cut.
"""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor, nn

from revpipe import _torch, shards
from revpipe._torch import version
from revpipe.cutting import absent, constructors
from revpipe.cutting.model import LayeredModel
from revpipe.errors import ConfigError
from revpipe.layers.layer import Layer
from revpipe.layers.parts import joined
from revpipe.layers.random_state import random_state_kept, seed_of
from revpipe.tree import as_bytes

Place = tuple[nn.Module, str, Tensor]
_CPU = torch.device("cpu")
_UNSET = 0xA5  # in each byte of a tensor that has no NaN


Initialisers = Callable[[nn.Module], Mapping[nn.Module, Callable[[], None]]]


class Stored(Protocol):
    """Files that have the values of some of the model's tensors."""

    def __contains__(self, tensor: Tensor) -> bool: ...
    def read(self, like: Tensor, device: torch.device) -> Tensor: ...


def materialize(
    model: LayeredModel,
    layers: Sequence[Layer],
    device: torch.device,
    seed: int,
    initialisers: Initialisers = lambda module: {},
    pretrained: Stored | None = None,
) -> None:
    """Move, read or initialise those layers of the model in place. Each parameter stays the object it was.

    A shared tensor keeps the values of its first user. `initialisers(module)` gives what the constructors
    did to the modules within it beyond their `reset_parameters`.
    """
    tensors = {tensor: name for layer in reversed(layers) for name, tensor in layer.named_tensors()}
    needed = sum(shards.local(tensor).nbytes for tensor in tensors if tensor.is_meta)
    # The system would grant the memory piece by piece, and then kill the process without a word.
    if device.type == "cpu" and needed > (room := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise MemoryError(
            f"the weights take {needed / 2**30:.1f} GiB, and this machine has {room / 2**30:.1f}"
        )
    stored = {tensor for tensor in tensors if pretrained and tensor in pretrained}
    for tensor, name in tensors.items():
        if absent.name_of(tensor) and tensor not in stored:
            raise ConfigError(
                f"another rank held {name} in an earlier Pipeline, and this one has no values for it; keep "
                "that cut, or build the model again and load a checkpoint or pipe.full_state_dict()"
            )
    for tensor in filter(absent.name_of, stored):
        absent.give_memory(tensor)
    blank = {tensor for tensor in tensors if tensor.is_meta and tensor not in stored}
    if blank:
        more = initialisers(nn.ModuleList([model.module, *(layer.module for layer in layers)]))
        for tensor, values in _initial_values(model, layers, seed, blank, stored, device, more).items():
            _take(tensor, values)
    for tensor in (tensor for tensor in tensors if tensor in stored):
        assert pretrained
        values = shards.sharded_like(tensor, pretrained.read(tensor, device))
        if tensor.is_meta:
            _take(tensor, values)
        else:
            tensor.detach().copy_(values)
    moved: dict[Tensor, Tensor] = {}
    for layer in layers:
        for module, name, tensor in _held(whole := layer.whole()):
            if not (isinstance(tensor, nn.Parameter) or tensor.device == device):
                _put(module, name, moved.setdefault(tensor, tensor.to(device)))
        whole.to(device)


def _take(tensor: Tensor, values: Tensor) -> None:
    """Give a meta tensor those values. It keeps its attributes and hooks, and its place in any optimizer."""
    _torch.swap_contents(tensor, _in_place_of(tensor, values.detach()))


def _put(module: nn.Module, name: str, tensor: Tensor) -> None:
    if getattr(module, name) is not tensor:
        setattr(module, name, tensor)


def _in_place_of(tensor: Tensor, values: Tensor) -> Tensor:
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


def _held(root: nn.Module) -> Iterator[Place]:
    for module in root.modules():
        own = [
            *module.named_parameters(recurse=False, remove_duplicate=False),
            *module.named_buffers(recurse=False, remove_duplicate=False),
        ]
        yield from ((module, name, tensor) for name, tensor in own)


def _blank(like: Tensor) -> Tensor:
    """Return a tensor like that one with a mark for its values, which shows if nothing initialises it."""
    data = torch.empty(like.shape, dtype=like.dtype, device=_CPU)
    if like.is_floating_point():
        data.fill_(torch.nan)
    else:
        as_bytes(data).fill_(_UNSET)
    return _in_place_of(like, data)


def _is_blank(tensor: Tensor) -> bool:
    if tensor.is_floating_point() or not tensor.numel():
        return bool(tensor.isnan().any())
    marked = (as_bytes(tensor.detach().contiguous()).view(-1, tensor.itemsize) == _UNSET).all(1)
    # Among short integers the mark is also an ordinary value.
    return bool(marked.any() if tensor.dtype == torch.bool or tensor.itemsize > 2 else marked.all())


@contextmanager
def _replaced(places: Sequence[Place], blanks: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Put blanks in those places for a while. A tensor that has none gets one on the meta device."""
    try:
        for module, name, tensor in places:
            if (blank := blanks.get(tensor)) is None:
                blank = _in_place_of(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
            _put(module, name, blank)
        yield
    finally:
        for module, name, tensor in places:
            _put(module, name, tensor)


def _initial_values(
    model: LayeredModel,
    layers: Sequence[Layer],
    seed: int,
    wanted: set[Tensor],
    stored: Collection[Tensor],
    device: torch.device,
    more: Mapping[nn.Module, Callable[[], None]],
) -> dict[Tensor, Tensor]:
    """Return the values for the `wanted` tensors. Refuse one that more was done to than can be done again."""
    constructors.refuse_initialising(model.module, wanted)
    counted = constructors.counted(model.module)
    found: dict[Tensor, Tensor] = {}
    places = [list(_held(layer.whole())) for layer in layers]
    # The modules around a layer may initialise it too, and must find nothing else that they could overwrite.
    with _replaced(list(_held(nn.ModuleList(model.parents.values()))), {}):
        for layer, own in zip(layers, places, strict=True):
            if wanted.isdisjoint(tensor for _, _, tensor in own):
                continue
            for tensor, (name, values, writes) in _initialised(model, layer, own, seed, stored, more).items():
                if tensor not in wanted or tensor in found:
                    continue
                if tensor in counted and version(tensor) > writes:
                    raise constructors.lost_values(name, "it was given after its module was made")
                found[tensor] = shards.sharded_like(tensor, values).to(device)
    return found


def _initialised(
    model: LayeredModel,
    layer: Layer,
    places: Sequence[Place],
    seed: int,
    stored: Collection[Tensor],
    more: Mapping[nn.Module, Callable[[], None]],
) -> dict[Tensor, tuple[str, Tensor, int]]:
    """Return each meta tensor's name, its values, and how often a `reset_parameters` wrote to it.

    Every tensor is replaced by a blank, so the layer draws the same numbers whatever it shares.
    """
    found = {}
    blanks = {tensor: _blank(tensor) for _, _, tensor in places if tensor not in stored}
    paths = {
        module: path for part in layer.parts for path, module in part.module.named_modules(prefix=part.path)
    }
    now = [(module, name, getattr(module, name)) for module, name, _ in places]
    in_place = {
        own: blanks[tensor] for (*_, own), (*_, tensor) in zip(now, places, strict=True) if tensor in blanks
    }
    writes = dict.fromkeys(blanks, 0)
    with _replaced(now, in_place), random_state_kept(_CPU), torch.no_grad(), _CPU:
        torch.default_generator.manual_seed(seed_of((seed, "weights", layer.index)))
        for module in (*_children_first(layer.whole()), *reversed(list(model.parents.values()))):
            if reset := _torch.reset_of(module):
                before = list(map(version, blanks.values()))
                reset()
                for (tensor, blank), earlier in zip(blanks.items(), before, strict=True):
                    writes[tensor] += version(blank) - earlier
            if module in more:
                more[module]()
        values = [getattr(module, name) for module, name, _ in places]
    for (module, name, tensor), own in zip(places, values, strict=True):
        if tensor.is_meta and tensor in blanks and tensor not in found:
            if _is_blank(own):
                owner = model.parents.get(paths[module], module)
                raise ConfigError(
                    f"{joined(paths[module], name)} is on the meta device and nothing initialises it; "
                    f"give {type(owner).__name__} a reset_parameters() that does"
                )
            found[tensor] = joined(paths[module], name), own.detach(), writes[tensor]
    return found


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the modules in the order of their construction, so that a parent may overrule its children."""
    for child in module.children():
        yield from _children_first(child)
    yield module
