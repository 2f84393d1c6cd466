"""Gives a rank's layers their memory.

A model built on the meta device has none. Each layer is then initialised by its modules' own
`reset_parameters`, from a seed that depends on the layer alone, so no weight depends on the cut.
"""

import os
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from revpipe.errors import ConfigError
from revpipe.layers.layer import Layer
from revpipe.layers.random_state import random_state_kept, seed_of
from revpipe.tree import as_bytes

_CPU = torch.device("cpu")
_UNSET = 0xA5  # in each byte of a tensor that has no NaN


def materialize(layers: list[Layer], device: torch.device, seed: int) -> None:
    """Move or initialise the layers in place. A shared tensor keeps the values of its first user."""
    made: dict[Tensor, Tensor] = {}
    needed = sum(t.nbytes for t in {t for layer in layers for _, t in layer.named_tensors() if t.is_meta})
    # The system would grant the memory piece by piece, and then kill the process without a word.
    if device.type == "cpu" and needed > (room := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise MemoryError(
            f"the weights take {needed / 2**30:.1f} GiB, and this machine has {room / 2**30:.1f}"
        )
    for layer in layers:
        if any(tensor.is_meta for _, tensor in layer.named_tensors()):
            _initialise(layer, seed, made)
        for module, name, tensor in _held(layer.module):
            if isinstance(tensor, nn.Parameter) or tensor.device == device:
                continue
            if tensor not in made:
                made[tensor] = tensor.to(device)
            setattr(module, name, made[tensor])
        layer.module.to(device)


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
    return nn.Parameter(data, like.requires_grad) if isinstance(like, nn.Parameter) else data


def _is_blank(tensor: Tensor) -> bool:
    if tensor.is_floating_point() or not tensor.numel():
        return bool(tensor.isnan().any())
    marked = (as_bytes(tensor.detach().contiguous()).view(-1, tensor.itemsize) == _UNSET).all(1)
    # Among short integers the mark is also an ordinary value.
    return bool(marked.any() if tensor.dtype == torch.bool or tensor.itemsize > 2 else marked.all())


def _initialise(layer: Layer, seed: int, made: dict[Tensor, Tensor]) -> None:
    # Every tensor is replaced by a blank, so the layer draws the same numbers whatever it shares.
    places = list(_held(layer.module))
    blanks = {tensor: _blank(tensor) for _, _, tensor in places}
    for module, name, tensor in places:
        setattr(module, name, blanks[tensor])
    with random_state_kept(_CPU), torch.no_grad(), _CPU:
        torch.default_generator.manual_seed(seed_of((seed, "weights", layer.index)))
        _reset(layer.module)
    paths = {module: path for path, module in layer.module.named_modules(prefix=layer.name)}
    for module, name, tensor in places:
        if tensor.is_meta and tensor not in made:
            made[tensor] = getattr(module, name)
            if _is_blank(made[tensor]):
                for owner, attribute, original in places:
                    setattr(owner, attribute, original)
                raise ConfigError(
                    f"{paths[module]}.{name} is on the meta device and nothing initialises it; "
                    f"give {type(module).__name__} a reset_parameters() that does"
                )
        setattr(module, name, made.get(tensor, tensor))


def _reset(module: nn.Module) -> None:
    """Children first, as in construction, so that a parent may overrule them."""
    for child in module.children():
        _reset(child)
    # nn.MultiheadAttention has only the second spelling.
    if reset := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None):
        reset()
