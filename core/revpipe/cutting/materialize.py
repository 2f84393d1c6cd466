"""Gives a rank's layers their memory.

A model built on the meta device has none. What no file holds is then initialised by the modules' own
`reset_parameters`, from a seed that depends on the layer alone, so no weight depends on the cut.
"""

import os
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from revpipe import shards
from revpipe.cutting import huggingface
from revpipe.cutting.pretrained import Pretrained
from revpipe.errors import ConfigError
from revpipe.layers.layer import Layer
from revpipe.layers.parts import joined
from revpipe.layers.random_state import random_state_kept, seed_of
from revpipe.tree import as_bytes

_CPU = torch.device("cpu")
_UNSET = 0xA5  # in each byte of a tensor that has no NaN


def materialize(
    layers: list[Layer],
    device: torch.device,
    seed: int,
    pretrained: Pretrained | None = None,
    model: nn.Module | None = None,
) -> None:
    """Move, read or initialise the layers in place. A shared tensor keeps the values of its first user.

    It also stays shared with the other layers of `model`.
    """
    made: dict[Tensor, Tensor] = {}
    tensors = list(dict.fromkeys(tensor for layer in layers for _, tensor in layer.named_tensors()))
    needed = sum(shards.local(tensor).nbytes for tensor in tensors if tensor.is_meta)
    # The system would grant the memory piece by piece, and then kill the process without a word.
    if device.type == "cpu" and needed > (room := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise MemoryError(
            f"the weights take {needed / 2**30:.1f} GiB, and this machine has {room / 2**30:.1f}"
        )
    stored = {tensor for tensor in tensors if pretrained and tensor in pretrained}
    for layer in layers:
        whole = layer.whole()
        if any(tensor.is_meta and tensor not in stored for _, tensor in layer.named_tensors()):
            _initialise(layer, seed, made, stored)
        for module, name, tensor in _held(whole):
            if pretrained and tensor in stored and tensor not in made:
                values = shards.sharded_like(tensor, pretrained.read(tensor, device))
                if not tensor.is_meta:
                    tensor.detach().copy_(values)
                made[tensor] = _in_place_of(tensor, values) if tensor.is_meta else tensor
            tensor = made.get(tensor, tensor)
            if not (isinstance(tensor, nn.Parameter) or tensor.device == device):
                tensor = made.setdefault(tensor, tensor.to(device))
            _put(module, name, tensor)
        whole.to(device)
    for module, name, tensor in () if model is None else _held(model):
        if tensor.is_meta:
            _put(module, name, made.get(tensor, tensor))


def _put(module: nn.Module, name: str, tensor: Tensor) -> None:
    if getattr(module, name) is not tensor:
        setattr(module, name, tensor)


def _in_place_of(tensor: Tensor, values: Tensor) -> Tensor:
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


def _held(root: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    for module in root.modules():
        own = [
            *module.named_parameters(recurse=False, remove_duplicate=False),
            *module.named_buffers(recurse=False, remove_duplicate=False),
        ]
        yield from ((module, name, tensor) for name, tensor in own)


def _blank(like: Tensor) -> Tensor:
    """Marked, so that a tensor which nothing initialises is noticed."""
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


def _initialise(layer: Layer, seed: int, made: dict[Tensor, Tensor], stored: Collection[Tensor]) -> None:
    # Every tensor is replaced by a blank, so the layer draws the same numbers whatever it shares. The modules
    # around the layer may initialise it too, and must find nothing else that they could overwrite.
    host, places = layer.host, list(_held(layer.whole()))
    around = [place for place in _held(host.model) if not place[2].is_meta] if host else []
    blanks = {tensor: _blank(tensor) for _, _, tensor in places if tensor not in stored}
    try:
        for module, name, tensor in (*around, *places):
            _put(
                module,
                name,
                _in_place_of(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")),
            )
        for module, name, tensor in places:
            _put(module, name, blanks.get(tensor, getattr(module, name)))
        more = huggingface.initialisers(host.model if host else layer.module)
        with random_state_kept(_CPU), torch.no_grad(), _CPU:
            torch.default_generator.manual_seed(seed_of((seed, "weights", layer.index)))
            for module in (*_children_first(layer.whole()), *reversed(host.parents.values() if host else ())):
                _reset(module)
                more.get(module, bool)()
        values = [getattr(module, name) for module, name, _ in places]
    finally:
        for module, name, tensor in (*around, *places):
            _put(module, name, tensor)
    paths = {
        module: path for part in layer.parts for path, module in part.module.named_modules(prefix=part.path)
    }
    for (module, name, tensor), own in zip(places, values, strict=True):
        if tensor.is_meta and tensor in blanks and tensor not in made:
            if _is_blank(own):
                owner = host.model.get_submodule(paths[module]) if host else module
                raise ConfigError(
                    f"{joined(paths[module], name)} is on the meta device and nothing initialises it; "
                    f"give {type(owner).__name__} a reset_parameters() that does"
                )
            made[tensor] = (
                _in_place_of(tensor, shards.sharded_like(tensor, own)) if shards.is_sharded(tensor) else own
            )


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    """As in construction, so that a parent may overrule them."""
    for child in module.children():
        yield from _children_first(child)
    yield module


def _reset(module: nn.Module) -> None:
    # nn.MultiheadAttention has only the second spelling.
    if reset := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None):
        reset()
