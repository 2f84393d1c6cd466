"""What is particular to transformers and peft, though to no one family of models.

Neither is imported unless the user has: without that, no model is theirs.
"""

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
from revpipe.layers.parts import joined

LOST_ADAPTER = (
    "peft drops an adapter that it loads on the meta device, so this one would start untrained; call "
    "model.load_adapter(folder, 'default', is_trainable=True) after building the pipeline"
)
_FROM_NOTHING = (True, False, "gaussian")  # the ways to start a LoRA that do not read the base model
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


def was_loaded(parameter: Tensor) -> bool:
    """Whether `from_pretrained` has read its values."""
    return getattr(parameter, "_is_hf_initialized", False) and not parameter.is_meta


def pretrained_within(model: nn.Module) -> Any:
    """Return the outermost model that `from_pretrained` has loaded, or None."""
    return next(
        (inner for _, inner in models_within(model) if any(map(was_loaded, inner.parameters()))), None
    )


def is_by_token(model: nn.Module, tensor: Tensor) -> bool:
    """Whether it has a row for each token of the vocabulary."""
    configs = (inner.config.get_text_config() for _, inner in models_within(model))
    return any(tensor.shape[:1] == (getattr(config, "vocab_size", None),) for config in configs)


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


def lost_adapter(model: nn.Module) -> set[Tensor]:
    """Return the tensors of one that peft has read from a folder, and dropped since they had no memory."""
    configs = getattr(model, "peft_config", {}).values()
    was_read = any("_peft_version_missing" in vars(config) for config in configs)  # only reading sets it
    return {tensor for tensor in adapter_tensors(model) if tensor.is_meta} if was_read else set()


def refuse_adapters_of_other_weights(model: nn.Module) -> None:
    """Call this if the base model's values are yet to come."""
    for config in getattr(model, "peft_config", {}).values():
        start = getattr(config, "init_lora_weights", True)
        if start not in _FROM_NOTHING or getattr(config, "use_dora", False):
            what = "DoRA" if start in _FROM_NOTHING else f"init_lora_weights={start!r}"
            raise ConfigError(
                f"{what} starts from the base model's values, which peft did not have; load the base model "
                "with from_pretrained, and leave out the meta device and weights="
            )


def keep_in_fp32(model: nn.Module) -> None:
    """Widen the parameters that `from_pretrained` never loads in sixteen bits."""
    for _, inner in list(models_within(model))[:1]:
        patterns = [pattern.replace("*", ".*") for pattern in inner._get_dtype_plan(inner.dtype)]
        for name, parameter in inner.named_parameters() if patterns else ():
            if parameter.is_floating_point() and re.search("|".join(patterns), unwrapped(name)):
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
    changed.pop("use_cache", None)  # `stop_caching` has changed the usual one
    present.update(vars(loaded) | changed)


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
    configs = (own for module in model.modules() for own in vars(module).get("peft_config", {}).items())
    starts = {name: getattr(config, "init_lora_weights", True) for name, config in configs}
    return found | {
        module: partial(_reset_adapters, module, starts) for module in model.modules() if is_adapted(module)
    }


def _reset_adapters(layer: Any, starts: Mapping[str, Any]) -> None:
    """LoRA starts as its config says. Other adapters stay blank, and are refused."""
    for name in layer.adapter_layer_names:
        for parameter in getattr(layer, name).parameters():
            parameter.detach().fill_(float("nan"))
    if hasattr(layer, "reset_lora_parameters"):
        for adapter in layer.r:
            layer.reset_lora_parameters(adapter, starts.get(adapter, True) or True)
            if starts.get(adapter) is False and adapter in layer.lora_B:
                layer.lora_B[adapter].reset_parameters()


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
