"""Keeps the weights of a model that `make_reversible` has changed apart from an ordinary model's.

The two have the same names and shapes, but compute other functions. So every stored form says which it is.
"""

from torch import nn

from revpipe.cutting import huggingface
from revpipe.errors import ConfigError
from revpipe.layers.reversed_list import ReversedList

MARK = "revpipe_reversible"  # a key in config.json, and in the metadata of a safetensors file
VARIANT = "reversible"  # in the names of such files, so that a plain `from_pretrained` does not find them
_WAS_REVERSIBLE = "were trained on two streams; pass the model through revpipe.make_reversible first"
_WAS_ORDINARY = (
    "are an ordinary model's, and do not survive make_reversible, since two streams compute another "
    "function; train a model from its config, or give the unchanged one to Pipeline"
)


def is_made_reversible(model: nn.Module) -> bool:
    return any(map(ReversedList.of, model.modules()))


def metadata(made_reversible: bool | None) -> dict[str, str]:
    """Return that of a safetensors file."""
    return {"format": "pt"} | ({} if made_reversible is None else {MARK: str(made_reversible).lower()})


def from_metadata(found: dict[str, str] | None) -> bool | None:
    return {"true": True, "false": False}.get((found or {}).get(MARK, ""))


def refuse_other_kind(model: nn.Module, was_made_reversible: bool | None, source: object) -> None:
    if was_made_reversible not in (None, is_made_reversible(model)):
        raise ConfigError(
            f"the weights in {source} {_WAS_REVERSIBLE if was_made_reversible else _WAS_ORDINARY}"
        )


def _loaded_kind(model: nn.Module) -> bool | None:
    """Return that of the weights which `from_pretrained` has put into it, if it has."""
    loaded = huggingface.pretrained_within(model)
    return None if loaded is None else bool(getattr(loaded.config, MARK, False))


def refuse_unreversed(model: nn.Module) -> None:
    if _loaded_kind(model) and not is_made_reversible(model):
        raise ConfigError(f"this model's weights {_WAS_REVERSIBLE}")


def refuse_pretrained(blocks: nn.Module, model: nn.Module) -> None:
    """New `blocks` may well stand beside a pretrained encoder."""
    if _loaded_kind(model) is False and any(map(huggingface.was_loaded, blocks.parameters())):
        raise ConfigError(f"this model's pretrained weights {_WAS_ORDINARY}")
