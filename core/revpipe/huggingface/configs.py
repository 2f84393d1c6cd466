"""Builds a causal language model from its config alone, on the meta device, for the planner."""

from importlib import import_module
from json import JSONDecodeError
from pathlib import Path
from typing import Any

import torch
from torch import nn

from revpipe.errors import ConfigError


def _imported(package: str) -> Any:
    try:
        return import_module(package)
    except ImportError:
        raise ConfigError(f'{package} is not installed; `pip install ".[peft]"` in a clone adds it') from None


def blank_model(source: str, dtype: str | None, lora_rank: int | None) -> nn.Module:
    """`source` is a config file, its folder or a name on the Hub. With no `dtype`, the config decides."""
    transformers, path = _imported("transformers"), Path(source).expanduser()
    if not path.exists() and (source.startswith((".", "/", "~")) or path.suffix == ".json"):
        raise ConfigError(f"{source} does not exist")
    try:
        config = transformers.AutoConfig.from_pretrained(
            path if path.exists() else source, trust_remote_code=False
        )
        with torch.device("meta"):
            types = {"dtype": getattr(torch, dtype)} if dtype else {}
            model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False, **types)
    except Exception as error:  # transformers has many kinds for a bad config
        cause = str(error).strip().partition("\n")[0][:300]
        cause += f" ({error.__context__})" if isinstance(error.__context__, JSONDecodeError) else ""
        raise ConfigError(f"cannot make a causal language model of {source}: {cause}") from None
    if not lora_rank:
        return model  # type: ignore[no-any-return]
    peft = _imported("peft")
    adapter = peft.LoraConfig("CAUSAL_LM", r=lora_rank, target_modules="all-linear")
    return peft.get_peft_model(model, adapter)  # type: ignore[no-any-return]
