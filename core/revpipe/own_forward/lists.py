"""Finds a model's lists of blocks."""

from collections.abc import Iterator, Sequence

from torch import nn

from revpipe import _torch
from revpipe.choices import suggestion
from revpipe.errors import ConfigError
from revpipe.layers.parts import joined
from revpipe.own_forward.reversed_list import ReversedList
from revpipe.reversible.modules import ReversibleSequence

_LISTS = (nn.ModuleList, nn.Sequential, nn.ModuleDict, ReversibleSequence)
_MOST = 0.75  # a list with this share of all lists' weights leaves no doubt


def block_lists(model: nn.Module, blocks: str | Sequence[str] | None) -> list[str]:
    """Return the paths of the model's lists of blocks, in the order in which forward has to run them."""
    modules = model.named_modules(remove_duplicate=False)
    every: dict[str, nn.Module] = {path: module for path, module in modules if isinstance(module, _LISTS)}
    if blocks is None:
        return _found(model, every)
    paths = [blocks] if isinstance(blocks, str) else list(blocks) if isinstance(blocks, list | tuple) else []
    if not paths or not all(isinstance(path, str) for path in paths):
        raise ConfigError(
            "blocks must be the dotted path of a list of blocks, such as 'model.layers', or several"
        )
    for path in paths:
        if path not in every:
            known = _outermost(model, "") or list(every)
            hint = suggestion(path, known) if known else "the model has none"
            raise ConfigError(f"blocks names {path!r}, which is no ModuleList or Sequential; {hint}")
        if not blocks_in(path, every[path]):
            raise ConfigError(f"blocks names {path!r}, which is empty")
        if sum(is_within(path, other) for other in paths) > 1:
            raise ConfigError(f"blocks names {path!r} twice, or also a list around it")
    return paths


def is_within(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")


def blocks_in(path: str, listed: nn.Module) -> list[tuple[str, nn.Module]]:
    """Return the blocks with their paths. A list within the list cannot be called, so its entries count."""
    if isinstance(listed, ReversibleSequence):
        return [(path, listed)]
    found: list[tuple[str, nn.Module]] = []
    for name, entry in _torch.children_of(listed).items():
        if entry is not None:
            own = joined(path, name)
            found += [(own, entry)] if is_callable(entry) else blocks_in(own, entry)
    return found


def is_callable(module: nn.Module) -> bool:
    return getattr(type(module), "forward", None) is not nn.Module.forward


def _outermost(module: nn.Module, path: str) -> list[str]:
    """Return the lists that have weights. A ModuleDict of unlike entries, or of one, only groups them."""
    is_group = isinstance(module, nn.ModuleDict) and not (_is_alike(module) and len(module) > 1)
    if isinstance(module, _LISTS) and not is_group:
        return [path] if _size(module) else []
    return [
        found for name, child in module.named_children() for found in _outermost(child, joined(path, name))
    ]


def _is_alike(listed: nn.Module) -> bool:
    return len({type(entry) for entry in listed.children()}) == 1


def _size(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p))


def _reversible(module: nn.Module, path: str, every: dict[str, nn.Module]) -> Iterator[str]:
    if path in every and any(ReversedList.of(block) for _, block in blocks_in(path, module)):
        yield path
    else:
        for name, child in module.named_children():
            yield from _reversible(child, joined(path, name), every)


def _found(model: nn.Module, every: dict[str, nn.Module]) -> list[str]:
    if reversible := list(_reversible(model, "", every)):
        return reversible
    if not (paths := _outermost(model, "")):
        raise ConfigError(
            f"a {type(model).__name__} cannot be cut, since it has no list of blocks; keep the modules that "
            "its forward runs in turn in an nn.ModuleList, or list its layers in an nn.Sequential"
        )
    # A head or a stem is often a Sequential too, but of unlike entries.
    sizes = {path: _size(every[path]) for path in paths}
    sizes = {p: size for p, size in sizes.items() if _is_alike(every[p]) or 2 * size > max(sizes.values())}
    largest = max(sizes, key=lambda path: (_is_alike(every[path]), sizes[path]))
    alone = sum(_is_alike(every[path]) for path in sizes) == 1 and len(blocks_in(largest, every[largest])) > 1
    # Lists of one kind of block, such as a ResNet's four, belong together however their sizes differ.
    kinds = [type(next(every[path].children())) for path in sizes if _is_alike(every[path])]
    has_kin = kinds.count(
        kind := type(next(every[largest].children()))
    ) > 1 and not kind.__module__.startswith("torch.nn")
    if has_kin or not (alone or sizes[largest] >= _MOST * sum(sizes.values())):
        raise ConfigError(
            f"the model has several lists of blocks; pass blocks={list(sizes)}, or some of them, in the "
            "order in which forward runs them"
        )
    return [largest]
