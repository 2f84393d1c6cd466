"""Reversible models and their ordinary twins, and the spec of any model. They know nothing of pipelines."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from revpipe.choices import choose
from revpipe.errors import ConfigError
from revpipe.models.catalog import MODELS, Architecture
from revpipe.models.spec import ModelSpec

if TYPE_CHECKING:
    from torch import nn

__all__ = ["MODELS", "Architecture", "ModelSpec", "architecture", "build"]


def architecture(name: str, **changes: Any) -> Architecture:
    """Return the named sizes, with those of `changes` that are not None."""
    arch = replace(
        MODELS[choose("model", name, MODELS)], **{k: v for k, v in changes.items() if v is not None}
    )
    if arch.family != "resnet" and arch.width % arch.heads:
        raise ConfigError(f"a width of {arch.width} cannot be divided among {arch.heads} heads")
    if arch.heads % arch.queries_per_key:
        raise ConfigError(f"the heads of {name} come in groups of {arch.queries_per_key}, not {arch.heads}")
    if arch.family == "llama" and arch.width // arch.heads % 2:
        raise ConfigError(f"rotary positions need heads of an even width, not {arch.width // arch.heads}")
    return arch


def build(
    arch: Architecture | str, shape: tuple[int, ...] = (3, 224, 224), classes: int = 1000
) -> "nn.Sequential":
    """Return the model for samples of `shape`: (channels, side, side) for images, (context,) for text."""
    from revpipe.models.gpt import gpt
    from revpipe.models.llama import llama
    from revpipe.models.resnet import resnet
    from revpipe.models.vit import vit

    arch = architecture(arch) if isinstance(arch, str) else arch
    if len(shape) != (1 if arch.is_language_model else 3):
        raise ConfigError(f"a {arch.family} cannot take samples of shape {shape}")
    if arch.family == "gpt":
        return gpt(arch, shape[0], classes)
    if arch.family == "llama":
        return llama(arch, classes)
    return (vit if arch.family == "vit" else resnet)(arch, shape[0], shape[1], classes)
