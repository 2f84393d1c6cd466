"""Keeps the folders of Hugging Face models that `make_reversible` has changed apart from ordinary ones.

Such a folder keeps its `model_type`, since tokenizers, peft and the conversion of weights go by that. It is
the names of the weights' files that keep the ordinary class out.
"""

from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from revpipe.cutting.kinds import MARK, WAS_ORDINARY, WAS_REVERSIBLE
from revpipe.errors import ConfigError
from revpipe.files import staging
from revpipe.huggingface import folders
from revpipe.huggingface.exports import add_modelling_file, is_exported, ordinary_class
from revpipe.huggingface.models import models_within
from revpipe.own_forward.reversed_list import is_made_reversible


def _loaded_kind(model: nn.Module) -> bool | None:
    """Return that of the weights which `from_pretrained` has put into it, if it has."""
    loaded = next((own for _, own in models_within(model) if any(map(was_loaded, own.parameters()))), None)
    return None if loaded is None else bool(getattr(loaded.config, MARK, False))


def refuse_unreversed(model: nn.Module) -> None:
    exported = (own for _, own in models_within(model) if is_exported(own))
    if not all(map(is_made_reversible, [*exported, *([model] if _loaded_kind(model) else [])])):
        raise ConfigError(f"this model's weights {WAS_REVERSIBLE}")


def refuse_pretrained(blocks: nn.Module, model: nn.Module) -> None:
    """New `blocks` may well stand beside a pretrained encoder."""
    if _loaded_kind(model) is False and any(map(was_loaded, blocks.parameters())):
        raise ConfigError(f"this model's pretrained weights {WAS_ORDINARY}")


def was_loaded(parameter: Tensor) -> bool:
    """Say whether `from_pretrained` has read its values."""
    return getattr(parameter, "_is_hf_initialized", False) and not parameter.is_meta


def adapt(model: nn.Module) -> None:
    """Stop it from keeping keys and values in training, and let it mark the folders that it saves."""
    for _, inner in models_within(model):
        if getattr(inner.config, "use_cache", False):
            inner.config.use_cache = False
        if is_made_reversible(inner):
            inner.save_pretrained = partial(_save_pretrained, inner)
            while is_exported(inner) and inner.stream_hooks:  # revpipe's streams replace the modelling file's
                inner.stream_hooks.pop().remove()


def _save_pretrained(model: Any, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
    """Save as the model's class does, and mark the folder as a reversible model's."""
    save, folder = partial(ordinary_class(model).save_pretrained, model), Path(save_directory)
    if kwargs.get("push_to_hub") or kwargs.get("variant"):
        raise ConfigError("a reversible model's save_pretrained takes no variant or push_to_hub")
    with staging(folder / ".partial") as staged:
        save(staged, *args, **kwargs)
        if (staged / folders.ADAPTER_CONFIG).exists():
            folders.replace_adapters(folder, staged)
        elif any(staged.glob("*.safetensors")):  # under torch.distributed only the first rank writes
            folders.refuse_adapters(folder)
            add_modelling_file(staged, model)
            folders.replace_model(folder, staged, is_reversible=True)
