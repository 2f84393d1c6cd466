"""What is particular to transformers and peft, though to no one family of models.

Neither is imported unless the user has: without that, no model is theirs.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

from torch import Tensor, nn

from revpipe.layers.parts import joined

REVERSIBLE = "revpipe_reversible"  # a key in the config.json of a model that was trained on two streams
NOT_REVERSIBLE = (
    "pretrained weights do not survive make_reversible, since two streams compute another function; train "
    "this model from scratch, or give the unchanged one to Pipeline"
)
WAS_REVERSIBLE = (
    "these weights were trained on two streams, so pass any model that loads them through "
    "revpipe.make_reversible"
)
LOST_ADAPTER = (
    "peft drops an adapter that it loads on the meta device, so this one starts untrained; to go on from the "
    "saved one, call model.load_adapter(folder, 'default', is_trainable=True) after building the pipeline"
)
# What peft puts into the names of the modules that it wraps.
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+|token_adapter)(?=\.)")

Read = Callable[[], Tensor]


def is_model(module: nn.Module) -> bool:
    loaded = sys.modules.get("transformers.modeling_utils")
    return loaded is not None and isinstance(module, loaded.PreTrainedModel)


def is_adapted(module: nn.Module) -> bool:
    """Whether peft has added layers to this very module."""
    loaded = sys.modules.get("peft.tuners.tuners_utils")
    return loaded is not None and isinstance(module, loaded.BaseTunerLayer)


def models_within(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """With their paths, outermost first."""
    return ((path, module) for path, module in model.named_modules() if is_model(module))


def is_pretrained(model: nn.Module) -> bool:
    """Whether `from_pretrained` has loaded weights into it that were trained on one stream."""
    return any(
        not getattr(inner.config, REVERSIBLE, False)
        and any(getattr(parameter, "_is_hf_initialized", False) for parameter in inner.parameters())
        for _, inner in list(models_within(model))[:1]
    )


def stop_caching(model: nn.Module) -> None:
    """By default such a model keeps keys and values even in training. `generate` asks for them itself."""
    for _, inner in models_within(model):
        if getattr(inner.config, "use_cache", False):
            inner.config.use_cache = False


def adapter_tensors(model: nn.Module) -> set[Tensor]:
    """Those that peft has added, and that the base model's weights therefore lack."""
    added = [
        getattr(module, name)
        for module in model.modules()
        for name in (module.adapter_layer_names if is_adapted(module) else ())  # type: ignore[union-attr]
    ]
    added += [model.prompt_encoder] if hasattr(model, "prompt_encoder") else []
    return {tensor for module in added for tensor in module.state_dict(keep_vars=True).values()}


def has_lost_an_adapter(model: nn.Module) -> bool:
    """Whether peft has read one from a folder, and dropped its values since the model had none."""
    configs = getattr(model, "peft_config", {}).values()
    was_read = any("_peft_version_missing" in vars(config) for config in configs)  # only reading sets it
    return was_read and any(tensor.is_meta for tensor in adapter_tensors(model))


def trained_copies(model: nn.Module) -> set[Tensor]:
    """Those of peft's `modules_to_save` that have values of their own, as after loading an adapter."""
    return {
        tensor
        for module in model.modules()
        if {"original_module", "modules_to_save"} <= dict(module.named_children()).keys()
        for copy in module.get_submodule("modules_to_save").children()
        for original, tensor in zip(_tensors(module.original_module), _tensors(copy), strict=True)
        if not tensor.is_meta and (original.is_meta or not tensor.equal(original))
    }


def _tensors(module: Any) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def unwrapped(name: str) -> str:
    """A tensor's name as it was before peft wrapped or copied its module."""
    return _WRAPPERS.sub("", f".{name}")[1:]


def initialisers(model: nn.Module) -> dict[nn.Module, Callable[[], None]]:
    """How the model's constructor would have initialised each module, beyond its `reset_parameters`."""
    found: dict[nn.Module, Callable[[], None]] = {}
    for _, owner in models_within(model):  # an inner model overrules an outer one
        found |= {module: partial(owner._init_weights, module) for module in owner.modules()}
    return found | {
        module: partial(_reset_adapters, module) for module in model.modules() if is_adapted(module)
    }


def _reset_adapters(layer: Any) -> None:
    """LoRA starts as the identity. Other adapters stay blank, and are refused."""
    for name in layer.adapter_layer_names:
        for parameter in getattr(layer, name).parameters():
            parameter.detach().fill_(float("nan"))
    if hasattr(layer, "reset_lora_parameters"):
        for adapter in layer.r:
            layer.reset_lora_parameters(adapter, True)


def is_expected_extra(model: nn.Module, key: str) -> bool:
    """Whether the model says that files may have that key, though it has no use for it."""
    patterns = (
        p for _, inner in models_within(model) for p in inner._keys_to_ignore_on_load_unexpected or ()
    )
    return any(re.search(pattern, key) for pattern in patterns)


def renamed(
    model: nn.Module, stored: Mapping[str, Read], blank: Mapping[str, Read]
) -> Iterator[tuple[str, list[str], Read | None, Tensor]]:
    """The model's tensors in files that name or divide them otherwise, as `from_pretrained` finds them.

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
