"""Finds a model's tensors in a folder of safetensors files, as `from_pretrained` would."""

import warnings
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from revpipe import _torch
from revpipe.cutting import kinds
from revpipe.cutting.model import LayeredModel
from revpipe.cutting.weights import Usage, holder, usages
from revpipe.errors import ConfigError, RevpipeWarning
from revpipe.huggingface import adapters, folders
from revpipe.huggingface.models import (
    Read,
    is_by_token,
    is_expected_extra,
    keep_in_fp32,
    load_generation_config,
    models_within,
    renamed,
)
from revpipe.huggingface.tensors import StoredTensors
from revpipe.own_forward.reversed_list import is_made_reversible

_FLOATS = ("F64", "F32", "F16", "BF16")


class _Source(NamedTuple):
    keys: list[str]
    convert: Read | None  # unless it is stored as it is
    shape: torch.Size


class Pretrained:
    """It finds each of the model's tensors in `folder`, and checks all before any is filled.

    The model also gets what else `from_pretrained` would give it: its ties, types and generation config.
    """

    def __init__(self, folder: str | Path, model: LayeredModel) -> None:
        if not isinstance(folder, str | Path):
            raise ConfigError(f"weights must be the path of a folder, not a {type(folder).__name__}")
        self._folder, module = Path(folder).expanduser(), model.module
        self._stored = StoredTensors(self._folder)
        self._check_folder(module)
        named = self._named(module)
        for usage in usages(model):
            self._untie_as_stored(module, usage, named)
        keep_in_fp32(module)
        self._match(model, named)
        load_generation_config(module, self._folder)

    def _check_folder(self, model: nn.Module) -> None:
        folder, mark = self._folder, self._stored.made_reversible
        config = folders.config_in(folder if folder.is_dir() else folder.parent)
        if mark is None and config is not None:
            mark = bool(config.get(kinds.MARK))
        kinds.refuse_other_kind(is_made_reversible(model), mark, folder)
        if folder.is_dir() and config and config.get("quantization_config"):
            raise self._quantised("its config says so")
        if (folder / folders.ADAPTER_CONFIG).exists() and not hasattr(model, "peft_config"):
            raise ConfigError(
                f"{folder} also holds an adapter, which from_pretrained would put on the model; give the "
                "model that adapter with peft, or move the adapter's files to another folder"
            )
        adapters.refuse_adapters_of_other_weights(model)

    def _quantised(self, sign: str) -> ConfigError:
        return ConfigError(
            f"{self._folder} is quantised ({sign}), and weights= reads only plain floats; dequantise it with "
            "from_pretrained, and save it again"
        )

    def _named(self, model: nn.Module) -> dict[str, _Source]:
        """Return what the files have, under the names that the model may have for it."""
        shapes = self._stored.shapes
        readers = {key: partial(self._stored.whole, key) for key in shapes}
        blanks = {key: partial(torch.empty, shape, device="meta") for key, shape in shapes.items()}
        named = {
            name: _Source(keys, convert, likeness.shape)
            for name, keys, convert, likeness in renamed(model, readers, blanks)
        }
        return named | {key: _Source([key], None, shape) for key, shape in shapes.items()}

    def _untie_as_stored(self, model: nn.Module, usage: Usage, named: dict[str, _Source]) -> None:
        """Files that hold two values for a tied weight overrule the config."""
        stored = [name for name in usage.names if name in named and not named[name].convert]
        for name in stored[1:]:
            if self._stored.are_equal(named[stored[0]].keys[0], named[name].keys[0]):
                continue
            path, _, attribute = name.rpartition(".")
            module = model.get_submodule(path)
            is_shared = any(
                model.get_submodule(n.rpartition(".")[0]) is module for n in usage.names if n != name
            )
            if is_shared or not (usage.is_parameter and any(models_within(model))):
                raise self._other_model(f"it has two values for {stored[0]} and {name}, which are one here")
            tied = getattr(module, attribute)
            setattr(module, attribute, nn.Parameter(tied.detach().clone(), tied.requires_grad))

    def _match(self, layered: LayeredModel, named: dict[str, _Source]) -> None:
        model, layers, tensors = layered.module, layered.layers, usages(layered)
        # Files hold a tied weight under one name, and peft may have copied it from under another.
        originals = {
            adapters.unwrapped(name): named[stored]
            for usage in tensors
            for stored in usage.names
            for name in usage.names
            if stored in named
        }

        self._sources: dict[Tensor, _Source] = {}
        missing, used = [], set()
        added = adapters.adapter_tensors(model)
        kept = adapters.trained_copies(model)
        for usage in tensors:
            module, attribute = holder(layers[usage.layers[0]], usage)
            tensor, sources = getattr(module, attribute), [named[n] for n in usage.names if n in named]
            if tensor in kept:
                continue
            if not sources and (original := originals.get(adapters.unwrapped(usage.name))):
                sources = [original]
            used |= {key for source in sources for key in source.keys}
            if sources:
                self._check_fit(model, usage.name, tensor, sources[0])
                self._sources[tensor] = sources[0]
            elif attribute not in _torch.unsaved_buffers(module) and tensor not in added:
                missing.append(usage)
        # Only a head may be new, and not one that is tied to the embeddings.
        for usage in missing:
            last = layers[usage.layers[0 if len(usage.names) > 1 else -1]]
            if not (self._sources and layered.is_outside_blocks(last) and last.index):
                raise self._other_model(f"it lacks {usage.name}")
        unused = [k for k in self._stored.shapes if k not in used and not is_expected_extra(model, k)]
        self._warn([usage.name for usage in missing], unused)

    def _check_fit(self, model: nn.Module, name: str, tensor: Tensor, source: _Source) -> None:
        is_wide = tensor.is_floating_point() and tensor.itemsize > 1
        if is_wide and isinstance(tensor, nn.Parameter):
            for key in source.keys:
                if self._stored.types[key] not in _FLOATS:
                    raise self._quantised(f"{key} is {self._stored.types[key]}")
        if source.shape == tensor.shape:
            return
        cause = f"{name} is {tuple(tensor.shape)} here, but it has {tuple(source.shape)}"
        if source.shape[1:] == tensor.shape[1:] and is_by_token(model, tensor):
            raise ConfigError(
                f"{self._folder} has another vocabulary: {cause}; load it with from_pretrained, call "
                "resize_token_embeddings and save_pretrained, and pass that folder as weights"
            )
        raise self._other_model(cause)

    def _other_model(self, cause: str) -> ConfigError:
        return ConfigError(f"{self._folder} is of another model: {cause}")

    def _warn(self, missing: Collection[str], unused: Collection[str]) -> None:
        """`from_pretrained` does the same, as for a new head."""
        for names, verb, rest in (
            (missing, "lacks", " of the model, which start untrained"),
            (unused, "has", " that the model does not use"),
        ):
            if names:
                message = f"{self._folder} {verb} {len(names)} tensors{rest}, such as {min(names)}"
                warnings.warn(message, RevpipeWarning, stacklevel=5)

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self._sources

    def read(self, like: Tensor, device: torch.device) -> Tensor:
        """Return the values for that tensor of the model, in its type."""
        (key, *_), convert, shape = self._sources[like]
        values = torch.empty(shape, dtype=like.dtype, device=device)
        for place, piece in [(..., convert())] if convert else self._stored.pieces(key):
            values[place] = piece
        return values
