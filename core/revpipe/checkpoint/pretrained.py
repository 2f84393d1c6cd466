"""Writes a folder that Hugging Face's `from_pretrained` loads.

Each rank writes its own tensors as one shard, so none needs room for the whole model. Of a peft model only
the adapters are saved, and those are gathered on rank 0.
"""

import re
import shutil
import warnings
from copy import deepcopy
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn

from revpipe import shards
from revpipe.checkpoint.gather import gathered_state
from revpipe.checkpoint.protocols import Trained
from revpipe.cutting import huggingface
from revpipe.cutting.foreign import silent_about_stale_layers
from revpipe.cutting.pretrained import INDEX, WEIGHTS
from revpipe.errors import ConfigError, RevpipeWarning
from revpipe.files import write_json
from revpipe.layers.reversed_list import ReversedList

_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


def save_pretrained(folder: Path, model: nn.Module, pipe: Trained) -> None:
    """All goes into a subfolder first, so a save that fails leaves an earlier one as it is."""
    control, folder = pipe.mesh.control, folder.expanduser()
    partial, adapted = (
        folder / ".partial",
        hasattr(model, "peft_config") and hasattr(model, "save_pretrained"),
    )
    with control.together("save_pretrained"):
        if not (adapted or huggingface.is_model(model)):
            raise ConfigError(
                f"save_pretrained is for Hugging Face and peft models, not a {type(model).__name__}; use "
                "pipe.full_state_dict() or save_checkpoint"
            )
        if folder.exists() and not folder.is_dir():
            raise ConfigError(f"{folder} is a file; name a folder")
        if control.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
    try:
        with control.together():
            if not partial.is_dir():
                raise ConfigError(
                    f"{folder} is not on a file system that all ranks share, or their paths differ"
                )
        (_write_adapters if adapted else _write_model)(partial, model, pipe)
    except BaseException:
        if control.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)
        raise
    with control.together():
        if control.rank == 0:
            _move_up(partial)
    if any(map(ReversedList.of, model.modules())):
        warnings.warn(huggingface.WAS_REVERSIBLE, RevpipeWarning, stacklevel=3)
    if not adapted and (old := folder / "adapter_config.json").exists():
        message = f"the model is saved, but from_pretrained will load an older adapter until you move {old}"
        warnings.warn(message, RevpipeWarning, stacklevel=3)


def _write_adapters(folder: Path, model: Any, pipe: Trained) -> None:
    """peft is asked what it would save, which may include embeddings. For the rest it gets blanks."""
    from peft import get_peft_model_state_dict

    control, wanted, blanks = pipe.mesh.control, set(), {}
    with control.together(), silent_about_stale_layers():
        if control.rank == 0:
            entries = model.state_dict(keep_vars=True)
            blanks = {key: shards.local(value).detach().to("meta") for key, value in entries.items()}
            saved = [get_peft_model_state_dict(model, dict(blanks), name) for name in model.peft_config]
            taken, added = {id(t) for own in saved for t in own.values()}, huggingface.adapter_tensors(model)
            wanted = {
                key for key, t in entries.items() if t.requires_grad or t in added or id(blanks[key]) in taken
            }
    state = gathered_state(pipe.mesh, pipe.model_state, control.gather(wanted)[0])
    with control.together(), silent_about_stale_layers():
        if state is not None:
            model.save_pretrained(str(folder), state_dict=blanks | state)
            if not any(folder.iterdir()):
                raise ConfigError(
                    "transformers saves adapters only on the job's rank 0; use peft.get_peft_model"
                )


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
    writers = sorted(set(homes.values()))
    names = [f"model-{n + 1:05}-of-{len(writers):05}.safetensors" for n in range(len(writers))]
    name = dict(zip(writers, names if len(writers) > 1 else [WEIGHTS], strict=True)).get(mesh.rank)
    with mesh.watchdog.reporting_errors():
        whole = ((key, shards.whole(value)) for key, value in own.items())
        tensors = {key: value for key, value in whole if homes.get(key) == mesh.rank}
    with control.together():
        if name:
            tensors = _separate(revert_weight_conversion(model, tensors))
            save_file(tensors, folder / name, {"format": "pt"})
    written = control.gather({key: (name, tensor.nbytes) for key, tensor in tensors.items()})
    with control.together():
        if mesh.rank == 0:
            _write_description(folder, model, {key: entry for own in written for key, entry in own.items()})


def _separate(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors takes no two that share memory."""
    seen: dict[int, str] = {}
    return {
        key: t.contiguous()
        if seen.setdefault(t.untyped_storage().data_ptr(), key) == key
        else t.clone().contiguous()
        for key, t in tensors.items()
    }


def _write_description(folder: Path, model: Any, written: dict[str, Any]) -> None:
    config = deepcopy(model.config)
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    if any(map(ReversedList.of, model.modules())):
        setattr(config, huggingface.REVERSIBLE, True)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    if not (folder / WEIGHTS).exists():
        homes, size = {key: name for key, (name, _) in written.items()}, sum(n for _, n in written.values())
        write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": homes})


def _move_up(partial: Path) -> None:
    """An earlier save's index goes first and the new one comes last, so a mix of the two never loads."""
    folder, files = partial.parent, [file for file in partial.rglob("*") if file.is_file()]
    if {WEIGHTS, INDEX} & {file.name for file in files}:
        for name in (
            INDEX,
            WEIGHTS,
            *(file.name for file in folder.iterdir() if _SHARD.fullmatch(file.name)),
        ):
            (folder / name).unlink(missing_ok=True)
    for file in sorted(files, key=lambda file: file.name in (WEIGHTS, INDEX)):
        target = folder / file.relative_to(partial)
        if file.name != "README.md" or not target.exists():  # peft writes a model card
            target.parent.mkdir(exist_ok=True)
            file.replace(target)
    shutil.rmtree(partial)
