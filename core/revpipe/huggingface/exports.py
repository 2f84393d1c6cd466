"""Adds to a reversible model's folder what transformers needs to run it where revpipe is not installed."""

import shutil
from pathlib import Path
from typing import Any

from revpipe.files import read_json, write_json
from revpipe.huggingface.folders import CONFIG, MODELLING_FILE, STREAMS
from revpipe.log import logger
from revpipe.own_forward.reversed_list import ReversedList
from revpipe.streams.formats import ExactStream

FORMAT_VERSION = 2
# Those that put another head, or none, on the base model.
_OTHER_HEADS = ("AutoModel", "AutoModelForSequenceClassification", "AutoModelForTokenClassification")


def is_exported(model: Any) -> bool:
    """Say whether its class is one of the modelling file's."""
    return hasattr(model, "stream_hooks")


def ordinary_class(model: Any) -> Any:
    return type(model).__bases__[-1] if is_exported(model) else type(model)


def add_modelling_file(folder: Path, model: Any) -> None:
    """`folder` has the model's config, and is not yet in its place."""
    config = read_json(folder / CONFIG)
    lists = _lists(model)
    if not (auto_map := _auto_map(model, all(own["in_base_model"] for own in lists))):
        logger.warning(
            "revpipe: no Auto class of transformers builds %s, so only revpipe can load its folder",
            type(model).__qualname__,
        )
        config.pop(STREAMS, None)
        write_json(folder / CONFIG, config)
        return
    shutil.copyfile(Path(__file__).with_name(MODELLING_FILE), folder / MODELLING_FILE)
    config |= {"auto_map": auto_map, STREAMS: {"format_version": FORMAT_VERSION, "lists": lists}}
    write_json(folder / CONFIG, _with_cache(config))
    if (generation := folder / "generation_config.json").exists():
        write_json(generation, _with_cache(read_json(generation)))


def _with_cache(config: dict[str, Any]) -> dict[str, Any]:
    """`make_reversible` has switched it off for training."""
    return {
        key: True if key == "use_cache" else _with_cache(value) if isinstance(value, dict) else value
        for key, value in config.items()
    }


def _lists(model: Any) -> list[dict[str, Any]]:
    paths = {module: path for owner in (model, model.base_model) for path, module in owner.named_modules()}
    found, in_base_model = [], set(model.base_model.modules())
    for reversed_list in dict.fromkeys(filter(None, map(ReversedList.of, model.modules()))):
        first, stream = reversed_list.blocks[0][1], reversed_list.stream
        is_fixed = isinstance(stream, ExactStream) and not stream.follows
        found.append(
            {
                "path": paths[first].rpartition(".")[0],
                "in_base_model": first in in_base_model,
                "stream": stream.name,
                "fraction_bits": stream.fraction_bits if is_fixed else "auto",  # type: ignore[attr-defined]
            }
        )
    return found


def _auto_map(model: Any, takes_other_heads: bool) -> dict[str, str]:
    """Return the class in the modelling file that each Auto class should build."""
    import transformers

    kind, module = ordinary_class(model), Path(MODELLING_FILE).stem
    own, others = {}, {}
    for name in (name for name in dir(transformers) if name.startswith("AutoModel")):
        mapping = getattr(getattr(transformers, name), "_model_mapping", None)
        built = mapping.get(type(model.config), ()) if mapping is not None else ()
        built = [b for b in (built if isinstance(built, tuple) else [built]) if _is_transformers_own(b)]
        if kind in built:
            own[name] = f"{module}.{kind.__name__}"
        elif built and takes_other_heads and name in _OTHER_HEADS:
            others[name] = f"{module}.{built[0].__name__}"
    return own and own | others


def _is_transformers_own(kind: type) -> bool:
    return kind.__module__.startswith("transformers.")
