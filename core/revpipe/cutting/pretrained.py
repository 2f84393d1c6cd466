"""Reads a rank's own tensors from a folder of safetensors files, and never more than a few MiB besides."""

import warnings
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from revpipe.cutting import huggingface
from revpipe.cutting.weights import Usage, holder
from revpipe.errors import ConfigError, RevpipeWarning
from revpipe.files import read_json
from revpipe.layers.blocks import Outer
from revpipe.layers.layer import Layer
from revpipe.layers.reversed_list import ReversedList

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_ELEMENTS_AT_ONCE = 2**21  # the pages of a mapped file count as memory until it is closed


def _files(folder: Path) -> list[Path]:
    if folder.is_file():
        return [folder]
    if not folder.is_dir():
        raise ConfigError(
            f"the weights {folder} do not exist; for a model on the Hugging Face Hub, pass the folder that "
            "huggingface_hub.snapshot_download(name) returns"
        )
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if (folder / INDEX).exists():
        index = read_json(folder / INDEX)
        if not (isinstance(index, dict) and isinstance(index.get("weight_map"), dict)):
            raise ConfigError(f"{folder / INDEX} has no weight_map")
        return [folder / name for name in sorted(set(map(str, index["weight_map"].values())))]
    found = sorted(file for file in folder.glob("[!.]*.safetensors") if file.stem != "adapter_model")
    if len(found) != 1:
        raise ConfigError(
            f"{folder} has neither {WEIGHTS} nor {INDEX}, and {len(found)} other files of a whole model's "
            "safetensors; name the file itself, or convert the weights with save_pretrained"
        )
    return found


class _Source(NamedTuple):
    keys: list[str]
    convert: huggingface.Read | None  # unless it is stored as it is
    shape: torch.Size


class Pretrained:
    """Where in `folder` each tensor of the model is. All is checked here, before anything is read."""

    def __init__(
        self, folder: str | Path, model: nn.Module, layers: Sequence[Layer], usages: Sequence[Usage]
    ) -> None:
        if not isinstance(folder, str | Path):
            raise ConfigError(f"weights must be the path of a folder, not a {type(folder).__name__}")
        self._folder, self._homes, shapes = Path(folder).expanduser(), {}, {}
        for file in _files(self._folder):
            try:
                with safe_open(file, "pt") as opened:
                    for key in opened.keys():  # noqa: SIM118
                        self._homes[key], shapes[key] = file, torch.Size(opened.get_slice(key).get_shape())
            except (OSError, SafetensorError) as error:
                raise ConfigError(f"{file} is not a whole safetensors file: {error}") from None
        readers = {key: partial(self._whole, key) for key in shapes}
        blanks = {key: partial(torch.empty, shape, device="meta") for key, shape in shapes.items()}
        named = {
            name: _Source(keys, convert, likeness.shape)
            for name, keys, convert, likeness in huggingface.renamed(model, readers, blanks)
        }
        named |= {key: _Source([key], None, shape) for key, shape in shapes.items()}
        # Files hold a tied weight under one name, and peft may have copied it from under another.
        originals = {
            huggingface.unwrapped(name): named[stored]
            for usage in usages
            for stored in usage.names
            for name in usage.names
            if stored in named
        }

        self._sources: dict[Tensor, _Source] = {}
        missing, used, adapters = [], set(), huggingface.adapter_tensors(model)
        kept = huggingface.trained_copies(model)
        for usage in usages:
            module, attribute = holder(layers[usage.layers[0]], usage)
            tensor, sources = getattr(module, attribute), [named[n] for n in usage.names if n in named]
            if tensor in kept:
                continue
            if not sources and (original := originals.get(huggingface.unwrapped(usage.name))):
                sources = [original]
            used |= {key for source in sources for key in source.keys}
            if sources and sources[0].shape != tensor.shape:
                raise self._other_model(
                    f"{usage.name} is {tuple(tensor.shape)} here, but it has {tuple(sources[0].shape)}"
                )
            if sources:
                self._sources[tensor] = sources[0]
            elif attribute not in module._non_persistent_buffers_set and tensor not in adapters:
                missing.append(usage)
        # Only a head may be new, and not one that is tied to the embeddings.
        for usage in missing:
            last = layers[usage.layers[0 if len(usage.names) > 1 else -1]]
            if not (self._sources and (isinstance(last, Outer) or last is layers[-1]) and last.index):
                raise self._other_model(f"it lacks {usage.name}")
        unused = [key for key in shapes if key not in used and not huggingface.is_expected_extra(model, key)]
        self._warn(model, [usage.name for usage in missing], unused)

    def _other_model(self, cause: str) -> ConfigError:
        return ConfigError(f"{self._folder} is of another model: {cause}")

    def _warn(self, model: nn.Module, missing: Collection[str], unused: Collection[str]) -> None:
        doubts = [
            f"{self._folder} {verb} {len(names)} tensors{rest}, such as {min(names)}"
            for names, verb, rest in (
                (missing, "lacks", " of the model, which start untrained"),
                (unused, "has", " that the model does not use"),
            )
            if names
        ]
        if (config := self._folder / "config.json").is_file():
            saved = read_json(config)
            was_reversible = isinstance(saved, dict) and bool(saved.get(huggingface.REVERSIBLE))
            if any(map(ReversedList.of, model.modules())) != was_reversible:
                doubts.append(huggingface.WAS_REVERSIBLE if was_reversible else huggingface.NOT_REVERSIBLE)
        if huggingface.has_lost_an_adapter(model):
            doubts.append(huggingface.LOST_ADAPTER)
        for doubt in doubts:
            warnings.warn(doubt, RevpipeWarning, stacklevel=4)

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self._sources

    def _whole(self, key: str) -> Tensor:
        with safe_open(self._homes[key], "pt") as opened:
            return opened.get_tensor(key)

    def read(self, like: Tensor, device: torch.device) -> Tensor:
        """The values for that tensor of the model, in its type."""
        (key, *_), convert, shape = self._sources[like]
        values = torch.empty(shape, dtype=like.dtype, device=device)
        if convert or shape.numel() <= _ELEMENTS_AT_ONCE:
            return values.copy_(convert() if convert else self._whole(key))
        rows = max(_ELEMENTS_AT_ONCE // shape[1:].numel(), 1)
        for start in range(0, shape[0], rows):
            with safe_open(self._homes[key], "pt") as opened:
                values[start : start + rows] = opened.get_slice(key)[start : min(start + rows, shape[0])]
        return values
