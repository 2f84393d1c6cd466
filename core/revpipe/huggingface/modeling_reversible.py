"""Runs a model of transformers on two residual streams, as revpipe has trained it.

This file lies in the model's folder, and needs only torch and transformers:

    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)

Both streams begin as the first block's input. Each block reads one stream `x`, and `block(x) - x` is added to
the other. Then they change places. The model's hidden state after each block is the mean of the two.
"""

import json
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

VARIANT = "reversible"  # in the names of the weights' files, so that the ordinary class misses them
# The ordinary index names this file, so that a plain `from_pretrained` fails and shows it.
NOTICE = "THIS MODEL IS REVERSIBLE: load it with an Auto class and trust_remote_code=True.safetensors"
_FLOATS = {"fp64": torch.float64, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def _first_tensor(values: Any) -> Tensor:
    return next(value for value in values if isinstance(value, Tensor))


def _rounded(values: Tensor, settings: dict[str, Any]) -> Tensor:
    """Round as the stream did in training. A fixed-point grid that follows the values is fine enough."""
    if settings["stream"] != "exact":
        return values.to(_FLOATS[settings["stream"]])
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    if settings["fraction_bits"] == "auto":
        return values
    scale = 2.0 ** settings["fraction_bits"]
    return values + ((values * scale).round() / scale - values).detach()


def _before_block(settings: dict[str, Any], is_first: bool, block: nn.Module, args: Any, kwargs: Any) -> Any:
    """Give the block its stream in place of the mean. The streams travel as attributes of those tensors."""
    hidden = _first_tensor([*args, *kwargs.values()])
    streams = (_rounded(hidden, settings),) * 2 if is_first else getattr(hidden, "streams", None)
    if streams is None:
        raise RuntimeError(
            "a reversible block needs the very tensor that the block before it has returned; "
            "for activation checkpointing, pass use_reentrant=False"
        )
    is_mixed = torch.is_autocast_enabled(hidden.device.type)
    value: Any = streams[1].to(torch.promote_types(hidden.dtype, torch.float32) if is_mixed else hidden.dtype)
    value = value.view_as(value)  # the stream itself must not hold the streams
    value.streams = streams
    args = tuple(value if item is hidden else item for item in args)
    return args, {key: value if item is hidden else item for key, item in kwargs.items()}


def _after_block(settings: dict[str, Any], block: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
    value: Any = _first_tensor([*args, *kwargs.values()])
    result = output if isinstance(output, Tensor) else _first_tensor(output)
    other, read = (stream.to(result.device) for stream in value.streams)
    total = other + _rounded(result - value.to(result.device), settings)
    mean: Any = (read.to(value.dtype) + total.to(value.dtype)) / 2
    mean.streams = read, total
    return mean if output is result else type(output)(mean if item is result else item for item in output)


class TwoStreams:
    """It is mixed into a class of transformers. The config's `revpipe_streams` names the lists of blocks."""

    def __init__(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)  # type: ignore[call-arg]
        self.stream_hooks = []
        for settings in config.revpipe_streams["lists"]:
            owner = self.base_model if settings["in_base_model"] else self
            for number, block in enumerate(owner.get_submodule(settings["path"]).children()):
                before, after = partial(_before_block, settings, number == 0), partial(_after_block, settings)
                self.stream_hooks.append(block.register_forward_pre_hook(before, with_kwargs=True))
                self.stream_hooks.append(block.register_forward_hook(after, with_kwargs=True, prepend=True))

    @classmethod
    def is_custom_code(cls) -> bool:
        """Its modules are transformers' own, so their weights are converted as usual when they load."""
        return False

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        kwargs["variant"] = kwargs.get("variant") or VARIANT
        return super().from_pretrained(*args, **kwargs)  # type: ignore[misc]

    def save_pretrained(self: Any, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        kwargs["variant"] = kwargs.get("variant") or VARIANT
        super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]
        if Path(save_directory, "config.json").exists():
            index = {"metadata": {}, "weight_map": {"all": NOTICE}}
            Path(save_directory, "model.safetensors.index.json").write_text(json.dumps(index))


@cache
def __getattr__(name: str) -> type:
    """Return transformers' class of that name, on two streams."""
    ordinary = None if name.startswith("_") else getattr(transformers, name, None)
    if not (isinstance(ordinary, type) and issubclass(ordinary, transformers.PreTrainedModel)):
        raise AttributeError(f"transformers {transformers.__version__} has no model {name}")
    return type(name, (TwoStreams, ordinary), {"__module__": __name__})
