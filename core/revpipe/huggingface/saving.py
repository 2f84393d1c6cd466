"""Writes a folder that Hugging Face's `from_pretrained` loads.

Each rank writes its own tensors as one shard, so none needs room for the whole model. Of a peft model only
the adapters are saved, and those are gathered on rank 0.
"""

from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from revpipe import shards
from revpipe.checkpoint.gather import gathered_state
from revpipe.checkpoint.protocols import Trained
from revpipe.cutting import absent, kinds
from revpipe.errors import ConfigError
from revpipe.files import staging
from revpipe.huggingface import adapters, folders
from revpipe.huggingface.exports import add_modelling_file
from revpipe.huggingface.models import is_model


def _is_adapted(model: nn.Module) -> bool:
    return hasattr(model, "peft_config") and hasattr(model, "save_pretrained")


def can_save(model: nn.Module) -> bool:
    return _is_adapted(model) or is_model(model)


def save_pretrained(folder: Path, model: nn.Module, pipe: Trained) -> None:
    """All goes into a subfolder first, so a save that fails leaves an earlier one as it is."""
    control, folder, staged = pipe.mesh.control, folder.expanduser(), folder
    adapted = _is_adapted(model)
    with ExitStack() as stack:
        with control.together("save_pretrained"):
            if not can_save(model):
                raise ConfigError(
                    f"save_pretrained is for Hugging Face and peft models, not a {type(model).__name__}; use "
                    "pipe.full_state_dict() or save_checkpoint"
                )
            if folder.exists() and not folder.is_dir():
                raise ConfigError(f"{folder} is a file; name a folder")
            if not adapted:
                folders.refuse_adapters(folder)
            if control.rank == 0:
                staged = stack.enter_context(staging(folder / ".partial"))
        staged = folder / control.gather(staged.name)[0]
        with control.together():
            if not staged.is_dir():
                raise ConfigError(
                    f"{folder} is not on a file system that all ranks share, or their paths differ"
                )
        (_write_adapters if adapted else _write_model)(staged, model, pipe)
        with control.together():
            if control.rank == 0 and adapted:
                folders.replace_adapters(folder, staged)
            elif control.rank == 0:
                folders.replace_model(folder, staged, pipe.model_state.made_reversible)


def _write_adapters(folder: Path, model: Any, pipe: Trained) -> None:
    """peft is asked what it would save, which may include embeddings. For the rest it gets blanks."""
    from peft import get_peft_model_state_dict

    control, wanted, blanks = pipe.mesh.control, set(), {}
    with control.together(), absent.as_blanks():
        if control.rank == 0:
            entries = model.state_dict(keep_vars=True)
            blanks = {key: _blank(value) for key, value in entries.items()}
            saved = [get_peft_model_state_dict(model, dict(blanks), name) for name in model.peft_config]
            taken, added = {id(t) for own in saved for t in own.values()}, adapters.adapter_tensors(model)
            wanted = {
                key for key, t in entries.items() if t.requires_grad or t in added or id(blanks[key]) in taken
            }
    state = gathered_state(pipe.mesh, pipe.model_state, control.gather(wanted)[0])
    with control.together(), absent.as_blanks():
        if state is not None:
            model.save_pretrained(str(folder), state_dict=blanks | state)
            if not any(folder.iterdir()):
                raise ConfigError(
                    "transformers saves adapters only on the job's rank 0; use peft.get_peft_model"
                )


def _blank(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _write_model(folder: Path, model: Any, pipe: Trained) -> None:
    from transformers.core_model_loading import revert_weight_conversion

    mesh, control = pipe.mesh, pipe.mesh.control
    with control.together():
        own = pipe.model_state.state_dict() if mesh.replica == 0 else {}
    # `from_pretrained` ties these again, unless the user has untied them.
    again = {
        name
        for usage in pipe.weights.usages
        for name in usage.names
        if model.all_tied_weights_keys.get(name) in set(usage.names) - {name}
    }
    listings = control.gather([key for key in own if key not in again])
    homes = {key: rank for rank, keys in reversed(list(enumerate(listings))) for key in keys}
    with mesh.watchdog.reporting_errors():
        whole = ((key, shards.whole(value)) for key, value in own.items())
        tensors = {key: value for key, value in whole if homes.get(key) == mesh.rank}
    with control.together():
        if tensors:
            metadata = kinds.metadata(pipe.model_state.made_reversible)
            tensors = _separate(revert_weight_conversion(model, tensors))
            save_file(tensors, folder / f"{mesh.rank:05}.safetensors", metadata)
        if mesh.rank == 0:
            _write_description(folder, model)
            if pipe.model_state.made_reversible:
                add_modelling_file(folder, model)


def _separate(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors takes no two that share memory."""
    seen: dict[int, str] = {}
    return {
        key: t.contiguous()
        if seen.setdefault(t.untyped_storage().data_ptr(), key) == key
        else t.clone().contiguous()
        for key, t in tensors.items()
    }


def _write_description(folder: Path, model: Any) -> None:
    config = deepcopy(model.config)
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
