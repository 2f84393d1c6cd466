"""The adapters that peft has put on a model."""

import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from revpipe.errors import ConfigError

LOST_ADAPTER = (
    "peft drops an adapter that it loads on the meta device, so this one would start untrained; call "
    "model.load_adapter(folder, 'default', is_trainable=True) after building the pipeline"
)
_FROM_NOTHING = (True, False, "gaussian")  # the ways to start a LoRA that do not read the base model
# What peft puts into the names of the modules that it wraps.
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+|token_adapter)(?=\.)")


def is_adapted(module: nn.Module) -> bool:
    """Say whether peft has added layers to this very module."""
    loaded = sys.modules.get("peft.tuners.tuners_utils")
    return loaded is not None and isinstance(module, loaded.BaseTunerLayer)


def adapter_tensors(model: nn.Module) -> set[Tensor]:
    """Return the tensors that peft has added, which the base model's weights therefore lack."""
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
    for _, config in _configs(model):
        start = getattr(config, "init_lora_weights", True)
        if start not in _FROM_NOTHING or getattr(config, "use_dora", False):
            what = "DoRA" if start in _FROM_NOTHING else f"init_lora_weights={start!r}"
            raise ConfigError(
                f"{what} starts from the base model's values, which peft did not have; load the base model "
                "with from_pretrained, and leave out the meta device and weights="
            )


def trained_copies(model: nn.Module) -> set[Tensor]:
    """Return the tensors in `modules_to_save` that have values of their own, as after loading an adapter."""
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
    """Return a tensor's name as it was before peft wrapped or copied its module."""
    return _WRAPPERS.sub("", f".{name}")[1:]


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


def initialisers(model: nn.Module) -> dict[nn.Module, Callable[[], None]]:
    """Return for each adapted module a function that starts its adapters as their configs say."""
    starts = {name: getattr(config, "init_lora_weights", True) for name, config in _configs(model)}
    return {
        module: partial(_reset_adapters, module, starts) for module in model.modules() if is_adapted(module)
    }


def _configs(model: nn.Module) -> list[tuple[str, Any]]:
    return [own for module in model.modules() for own in vars(module).get("peft_config", {}).items()]
