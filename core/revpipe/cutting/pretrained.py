"""Reads a rank's own tensors from a folder of safetensors files, and never more than a few MiB besides."""

import warnings
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from revpipe.cutting import folders, huggingface, kinds
from revpipe.cutting.weights import Usage, holder, usages
from revpipe.errors import ConfigError, RevpipeWarning
from revpipe.layers.blocks import Outer
from revpipe.layers.layer import Layer

_ELEMENTS_AT_ONCE = 2**21  # the pages of a mapped file count as memory until it is closed
_FLOATS = ("F64", "F32", "F16", "BF16")


class _Source(NamedTuple):
    keys: list[str]
    convert: huggingface.Read | None  # unless it is stored as it is
    shape: torch.Size


class Pretrained:
    """Where in `folder` each tensor of the model is. All is checked here, before any tensor is filled.

    The model also gets what else `from_pretrained` would give it: its ties, types and generation config.
    """

    def __init__(self, folder: str | Path, model: nn.Module, layers: Sequence[Layer]) -> None:
        if not isinstance(folder, str | Path):
            raise ConfigError(f"weights must be the path of a folder, not a {type(folder).__name__}")
        self._folder = Path(folder).expanduser()
        self._homes: dict[str, Path] = {}
        self._shapes: dict[str, torch.Size] = {}
        self._types: dict[str, str] = {}
        self._check_folder(model, self._list_tensors())
        named = self._named(model)
        for usage in usages(layers):
            self._untie_as_stored(model, usage, named)
        huggingface.keep_in_fp32(model)
        self.usages = usages(layers)
        self._match(model, layers, named)
        huggingface.load_generation_config(model, self._folder)

    def _list_tensors(self) -> bool | None:
        """Return whether the files say that they are of a reversible model."""
        for file in folders.weight_files(self._folder):
            try:
                with safe_open(file, "pt") as opened:
                    mark = kinds.from_metadata(opened.metadata())
                    for key in opened.keys():  # noqa: SIM118
                        own, self._homes[key] = opened.get_slice(key), file
                        self._shapes[key], self._types[key] = torch.Size(own.get_shape()), own.get_dtype()
            except (OSError, SafetensorError) as error:
                raise ConfigError(f"{file} is not a whole safetensors file: {error}") from None
        return mark if self._homes else None

    def _check_folder(self, model: nn.Module, mark: bool | None) -> None:
        folder = self._folder
        config = folders.config_in(folder if folder.is_dir() else folder.parent)
        if mark is None and config is not None:
            mark = bool(config.get(kinds.MARK))
        kinds.refuse_other_kind(model, mark, folder)
        if folder.is_dir() and config and config.get("quantization_config"):
            raise self._quantised("its config says so")
        if (folder / folders.ADAPTER_CONFIG).exists() and not hasattr(model, "peft_config"):
            raise ConfigError(
                f"{folder} also holds an adapter, which from_pretrained would put on the model; give the "
                "model that adapter with peft, or move the adapter's files to another folder"
            )
        huggingface.refuse_adapters_of_other_weights(model)

    def _quantised(self, sign: str) -> ConfigError:
        return ConfigError(
            f"{self._folder} is quantised ({sign}), and weights= reads only plain floats; dequantise it with "
            "from_pretrained, and save it again"
        )

    def _named(self, model: nn.Module) -> dict[str, _Source]:
        """Return what the files have, under the names that the model may have for it."""
        shapes = self._shapes
        readers = {key: partial(self._whole, key) for key in shapes}
        blanks = {key: partial(torch.empty, shape, device="meta") for key, shape in shapes.items()}
        named = {
            name: _Source(keys, convert, likeness.shape)
            for name, keys, convert, likeness in huggingface.renamed(model, readers, blanks)
        }
        return named | {key: _Source([key], None, shape) for key, shape in shapes.items()}

    def _untie_as_stored(self, model: nn.Module, usage: Usage, named: dict[str, _Source]) -> None:
        """Files that hold two values for a tied weight overrule the config."""
        stored = [name for name in usage.names if name in named and not named[name].convert]
        for name in stored[1:]:
            if self._are_equal(named[stored[0]].keys[0], named[name].keys[0]):
                continue
            path, _, attribute = name.rpartition(".")
            module = model.get_submodule(path)
            is_shared = any(
                model.get_submodule(n.rpartition(".")[0]) is module for n in usage.names if n != name
            )
            if is_shared or not (usage.is_parameter and any(huggingface.models_within(model))):
                raise self._other_model(f"it has two values for {stored[0]} and {name}, which are one here")
            tied = getattr(module, attribute)
            setattr(module, attribute, nn.Parameter(tied.detach().clone(), tied.requires_grad))

    def _are_equal(self, first: str, second: str) -> bool:
        if self._shapes[first] != self._shapes[second]:
            return False
        pairs = zip(self._pieces(first), self._pieces(second), strict=True)
        return first == second or all(one.equal(other.to(one.dtype)) for (_, one), (_, other) in pairs)

    def _match(self, model: nn.Module, layers: Sequence[Layer], named: dict[str, _Source]) -> None:
        # Files hold a tied weight under one name, and peft may have copied it from under another.
        originals = {
            huggingface.unwrapped(name): named[stored]
            for usage in self.usages
            for stored in usage.names
            for name in usage.names
            if stored in named
        }

        self._sources: dict[Tensor, _Source] = {}
        missing, used, adapters = [], set(), huggingface.adapter_tensors(model)
        kept = huggingface.trained_copies(model)
        for usage in self.usages:
            module, attribute = holder(layers[usage.layers[0]], usage)
            tensor, sources = getattr(module, attribute), [named[n] for n in usage.names if n in named]
            if tensor in kept:
                continue
            if not sources and (original := originals.get(huggingface.unwrapped(usage.name))):
                sources = [original]
            used |= {key for source in sources for key in source.keys}
            if sources:
                self._check_fit(model, usage.name, tensor, sources[0])
                self._sources[tensor] = sources[0]
            elif attribute not in module._non_persistent_buffers_set and tensor not in adapters:
                missing.append(usage)
        # Only a head may be new, and not one that is tied to the embeddings.
        for usage in missing:
            last = layers[usage.layers[0 if len(usage.names) > 1 else -1]]
            if not (self._sources and (isinstance(last, Outer) or last is layers[-1]) and last.index):
                raise self._other_model(f"it lacks {usage.name}")
        unused = [k for k in self._shapes if k not in used and not huggingface.is_expected_extra(model, k)]
        self._warn([usage.name for usage in missing], unused)

    def _check_fit(self, model: nn.Module, name: str, tensor: Tensor, source: _Source) -> None:
        is_wide = tensor.is_floating_point() and tensor.itemsize > 1
        for key in source.keys if is_wide and isinstance(tensor, nn.Parameter) else ():
            if self._types[key] not in _FLOATS:
                raise self._quantised(f"{key} is {self._types[key]}")
        if source.shape == tensor.shape:
            return
        cause = f"{name} is {tuple(tensor.shape)} here, but it has {tuple(source.shape)}"
        if source.shape[1:] == tensor.shape[1:] and huggingface.is_by_token(model, tensor):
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

    def _whole(self, key: str) -> Tensor:
        with safe_open(self._homes[key], "pt") as opened:
            return opened.get_tensor(key)

    def _pieces(self, key: str) -> Iterator[tuple[Any, Tensor]]:
        """Yield a few rows at a time, with their place."""
        if (shape := self._shapes[key]).numel() <= _ELEMENTS_AT_ONCE:
            yield ..., self._whole(key)
            return
        rows = max(_ELEMENTS_AT_ONCE // shape[1:].numel(), 1)
        for start in range(0, shape[0], rows):
            place = slice(start, min(start + rows, shape[0]))
            with safe_open(self._homes[key], "pt") as opened:
                yield place, opened.get_slice(key)[place]

    def read(self, like: Tensor, device: torch.device) -> Tensor:
        """The values for that tensor of the model, in its type."""
        (key, *_), convert, shape = self._sources[like]
        values = torch.empty(shape, dtype=like.dtype, device=device)
        for place, piece in [(..., convert())] if convert else self._pieces(key):
            values[place] = piece
        return values
