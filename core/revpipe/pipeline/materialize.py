"""Gives a rank's layers their memory.

A model built on the meta device has none. Each layer is then initialised by its modules' own
`reset_parameters`, from a seed that depends on the layer alone, so no weight depends on the cut.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from revpipe.errors import ConfigError
from revpipe.pipeline.layers import Layer
from revpipe.reversible.replay import random_state_kept, reseed

_CPU = torch.device("cpu")


def materialize(layers: list[Layer], device: torch.device, seed: int) -> None:
    """Move or initialise the layers in place. A shared tensor keeps the values of its first user."""
    made: dict[Tensor, Tensor] = {}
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
    """NaN where possible, so that a tensor which nothing initialises is noticed."""
    data = torch.full(like.shape, torch.nan if like.is_floating_point() else 0, dtype=like.dtype, device=_CPU)
    return nn.Parameter(data, like.requires_grad) if isinstance(like, nn.Parameter) else data


def _initialise(layer: Layer, seed: int, made: dict[Tensor, Tensor]) -> None:
    # Every tensor is replaced by a blank, so the layer draws the same numbers whatever it shares.
    places = list(_held(layer.module))
    blanks = {tensor: _blank(tensor) for _, _, tensor in places}
    for module, name, tensor in places:
        setattr(module, name, blanks[tensor])
    covered: set[nn.Module] = set()
    with random_state_kept(_CPU), torch.no_grad(), _CPU:
        reseed(_CPU, seed, "weights", layer.index)
        _reset(layer.module, covered)
    paths = {module: path for path, module in layer.module.named_modules(prefix=layer.name)}
    for module, name, tensor in places:
        if tensor.is_meta and tensor not in made:
            made[tensor] = getattr(module, name)
            if module not in covered or made[tensor].isnan().any():
                for owner, attribute, original in places:
                    setattr(owner, attribute, original)
                raise ConfigError(
                    f"{paths[module]}.{name} is on the meta device and nothing initialises it; "
                    f"give {type(module).__name__} a reset_parameters() that does"
                )
        setattr(module, name, made.get(tensor, tensor))


def _reset(module: nn.Module, covered: set[nn.Module]) -> None:
    """Children first, as in construction, so that a parent may overrule them."""
    for child in module.children():
        _reset(child, covered)
    # nn.MultiheadAttention has only the second spelling.
    if reset := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None):
        reset()
        covered.update(module.modules())
