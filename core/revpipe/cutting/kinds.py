"""Keeps the weights of a model that `make_reversible` has changed apart from an ordinary model's.

The two have the same names and shapes, but compute other functions. So every stored form says which it is.
"""

from revpipe.errors import ConfigError

MARK = "revpipe_reversible"  # a key in config.json, and in the metadata of a safetensors file
WAS_REVERSIBLE = "were trained on two streams; pass the model through revpipe.make_reversible first"
WAS_ORDINARY = (
    "are an ordinary model's, and do not survive make_reversible, since two streams compute another "
    "function; train a model from its config, or give the unchanged one to Pipeline"
)


def metadata(made_reversible: bool | None) -> dict[str, str]:
    """Return that of a safetensors file."""
    return {"format": "pt"} | ({} if made_reversible is None else {MARK: str(made_reversible).lower()})


def from_metadata(found: dict[str, str] | None) -> bool | None:
    return {"true": True, "false": False}.get((found or {}).get(MARK, ""))


def refuse_other_kind(made_reversible: bool, stored: bool | None, source: object) -> None:
    """Refuse weights whose mark, `stored`, is not that of the model. With None they do not say."""
    if stored not in (None, made_reversible):
        raise ConfigError(f"the weights in {source} {WAS_REVERSIBLE if stored else WAS_ORDINARY}")
