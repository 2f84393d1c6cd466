"""What a transformers model knows of itself: how it starts, and how files name its tensors."""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from revpipe.errors import ConfigError
from revpipe.huggingface import adapters
from revpipe.huggingface.adapters import unwrapped
from revpipe.layers.parts import joined

Read = Callable[[], Tensor]


def is_model(module: nn.Module) -> bool:
    loaded = sys.modules.get("transformers.modeling_utils")
    return loaded is not None and isinstance(module, loaded.PreTrainedModel)


def models_within(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield the transformers models in it with their paths, outermost first."""
    return ((path, module) for path, module in model.named_modules() if is_model(module))


def is_by_token(model: nn.Module, tensor: Tensor) -> bool:
    """Say whether it has a row for each token of the vocabulary."""
    configs = (inner.config.get_text_config() for _, inner in models_within(model))
    return any(tensor.shape[:1] == (getattr(config, "vocab_size", None),) for config in configs)


def keep_in_fp32(model: nn.Module) -> None:
    """Widen the parameters that `from_pretrained` never loads in sixteen bits."""
    if (inner := next((inner for _, inner in models_within(model)), None)) is None:
        return
    patterns = [pattern.replace("*", ".*") for pattern in inner._get_dtype_plan(inner.dtype)]
    for name, parameter in inner.named_parameters():
        if parameter.is_floating_point() and any(re.search(pattern, unwrapped(name)) for pattern in patterns):
            parameter.data = parameter.data.float()


def load_generation_config(model: nn.Module, folder: Path) -> None:
    """Whatever the user has already changed in the model's own stays."""
    inner = next((inner for _, inner in models_within(model)), None)
    if inner is None or not inner.can_generate() or not (folder / "generation_config.json").is_file():
        return
    kind = type(inner.generation_config)
    usual, present = vars(kind.from_model_config(inner.config)), vars(inner.generation_config)
    try:
        loaded = kind.from_pretrained(folder)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {folder / 'generation_config.json'}: {error}") from None
    changed = {key: value for key, value in present.items() if key[0] != "_" and value != usual.get(key)}
    changed.pop("use_cache", None)  # `make_reversible` has changed the usual one
    present.update(vars(loaded) | changed)


def initialisers(model: nn.Module) -> dict[nn.Module, Callable[[], None]]:
    """Return for each module what the constructor would have done to it beyond `reset_parameters`."""
    adapters.refuse_adapters_of_other_weights(model)
    found: dict[nn.Module, Callable[[], None]] = {}
    for _, owner in models_within(model):  # an inner model overrules an outer one
        found |= {module: partial(owner._init_weights, module) for module in owner.modules()}
    return found | adapters.initialisers(model)


def is_expected_extra(model: nn.Module, key: str) -> bool:
    """Say whether the model says that files may have that key, though it has no use for it."""
    patterns = (
        p for _, inner in models_within(model) for p in inner._keys_to_ignore_on_load_unexpected or ()
    )
    return any(re.search(pattern, key) for pattern in patterns)


def renamed(
    model: nn.Module, stored: Mapping[str, Read], blank: Mapping[str, Read]
) -> Iterator[tuple[str, list[str], Read | None, Tensor]]:
    """Find the model's tensors in files that name or divide them otherwise, as `from_pretrained` does.

    `blank` gives each stored tensor on the meta device. Yields a tensor's name, the keys that it is made of,
    how to make it unless it is one of them, and its likeness on the meta device.
    """
    path, inner = next(models_within(model), ("", None))
    if inner is None:
        return
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    names = defaultdict(list)
    for name, _ in (
        *inner.named_parameters(remove_duplicate=False),
        *inner.named_buffers(remove_duplicate=False),
    ):
        names[unwrapped(name)].append(joined(path, name))
    rules: list[Any] = get_model_conversion_mapping(inner)
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings = [rule for rule in rules if rule not in converters]
    pieces: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for key in sorted(stored, key=dot_natural_key):
        target, pattern = rename_source_key(key, renamings, converters, inner.base_model_prefix, names)
        if target not in names:
            target, pattern = rename_source_key(key, [], [], inner.base_model_prefix, names)
        if pattern is not None:
            pieces[target].append((key, pattern))
        else:
            yield from ((name, [key], None, blank[key]()) for name in names.get(target, ()))

    def converted(target: str, readers: Mapping[str, Read]) -> dict[str, Tensor]:
        rule: Any = deepcopy(
            next(rule for rule in converters if pieces[target][0][1] in rule.source_patterns)
        )
        for key, pattern in pieces[target]:
            rule.add_tensor(target, key, pattern, readers[key])
        made = rule.convert(target, model=inner, config=inner.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    for target, own in pieces.items():
        for made, likeness in converted(target, blank).items():
            read = partial(lambda target, made: converted(target, stored)[made], target, made)
            yield from ((name, [key for key, _ in own], read, likeness) for name in names.get(made, ()))
