"""The files of a Hugging Face model's folder: which of them hold its weights, and how they are replaced.

At every moment of a replacement, `from_pretrained` finds either the earlier model or the new one, whole.
"""

import json
import re
from pathlib import Path
from typing import Any

from safetensors import safe_open

from revpipe.cutting.kinds import MARK
from revpipe.errors import ConfigError
from revpipe.files import read_json, sync, write_json

VARIANT = "reversible"  # in the names of such a model's files, so that a plain `from_pretrained` misses them
CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_REVERSIBLE_INDEX, _PASSING_INDEX = f"model.safetensors.index.{VARIANT}.json", f"new.{INDEX}"
_REVERSIBLE_WEIGHTS = f"model.{VARIANT}.safetensors"  # as the modelling file saves them
MODELLING_FILE, STREAMS = "modeling_reversible.py", "revpipe_streams"  # and its key in config.json
_NAMED = "transformers_weights"  # a key in config.json that overrules those names
_SHARD = re.compile(rf"model(\.{VARIANT})?(-\d+)?-\d{{5}}-of-\d{{5}}\.safetensors")
_CUT_OFF = re.compile(r"\.(config|(new\.)?model\.safetensors\.index.*)\.json\.\d+\.partial")  # by a kill
# A plain `from_pretrained` fails on this file, and so shows its name.
_NOTICE = "THIS MODEL IS REVERSIBLE: {}.safetensors"
_FOR_ANYONE = "load it with an Auto class and trust_remote_code=True"
_FOR_REVPIPE = f"pass variant='{VARIANT}', and then call revpipe.make_reversible"


def config_in(folder: Path) -> dict[str, Any] | None:
    found = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else None
    return found if isinstance(found, dict) else None


def weight_files(folder: Path) -> list[Path]:
    if folder.is_file():
        return [folder]
    if not folder.is_dir():
        raise ConfigError(
            f"the weights {folder} do not exist; for a model on the Hugging Face Hub, pass the folder that "
            "huggingface_hub.snapshot_download(name) returns"
        )
    config = config_in(folder) or {}
    usual = [*([_REVERSIBLE_WEIGHTS, _REVERSIBLE_INDEX] if config.get(MARK) else []), WEIGHTS, INDEX]
    if name := config.get(_NAMED) or next((name for name in usual if (folder / name).exists()), None):
        return [_within(folder, own) for own in _indexed(folder, str(name))]
    found = sorted(file for file in folder.glob("[!.]*.safetensors") if file.stem != "adapter_model")
    if len(found) != 1:
        raise ConfigError(
            f"{folder} has neither {WEIGHTS} nor {INDEX}, and {len(found)} other files of a whole model's "
            "safetensors; name the file itself, or convert the weights with save_pretrained"
        )
    return found


def _indexed(folder: Path, name: str) -> list[str]:
    if not name.endswith(".json"):
        return [name]
    index = read_json(_within(folder, name))
    if not (isinstance(index, dict) and isinstance(index.get("weight_map"), dict)):
        raise ConfigError(f"{folder / name} has no weight_map")
    return sorted(set(map(str, index["weight_map"].values())))


def _within(folder: Path, name: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ConfigError(f"{folder} names the weights {name!r}, which lie outside it")
    return folder / name


def refuse_adapters(folder: Path) -> None:
    """Call this before a whole model is written."""
    if (folder / ADAPTER_CONFIG).exists():
        raise ConfigError(
            f"{folder} holds an adapter, which from_pretrained would put on this model; choose another folder"
        )


def replace_model(folder: Path, staged: Path, is_reversible: bool) -> None:
    """Move a whole model from `staged` into `folder`, and delete the weights of the one that was there."""
    config = {key: value for key, value in (config_in(staged) or {}).items() if key not in (MARK, _NAMED)}
    config = config | {MARK: True} if is_reversible else config
    if is_reversible and STREAMS in config:
        _move(staged / MODELLING_FILE, folder / MODELLING_FILE)
    else:
        config = _without_modelling_file(config)
    shards, earlier = sorted(staged.glob("*.safetensors")), config_in(folder)
    has_weights = any((folder / name).exists() for name in (WEIGHTS, INDEX))
    changes_config = has_weights and earlier not in (None, config)
    if not has_weights or earlier is None:
        _write_config(folder, config)
    if len(shards) == 1 and not (changes_config or is_reversible):
        kept = {_move(shards[0], folder / WEIGHTS).name}
    else:
        index, name = (
            _move_shards(shards, folder, is_reversible),
            _REVERSIBLE_INDEX if is_reversible else INDEX,
        )
        kept = {INDEX, name, *index["weight_map"].values()}
        if changes_config:  # one rename has to switch both the config and the weights
            write_json(folder / _PASSING_INDEX, index)
            _write_config(folder, config | {_NAMED: _PASSING_INDEX})
        write_json(folder / name, index)
        if is_reversible:
            notice = _NOTICE.format(_FOR_ANYONE if STREAMS in config else _FOR_REVPIPE)
            write_json(
                folder / INDEX, {"metadata": {}, "weight_map": dict.fromkeys(index["weight_map"], notice)}
            )
        for single in (WEIGHTS, _REVERSIBLE_WEIGHTS):
            (folder / single).unlink(missing_ok=True)
        _write_config(folder, config)
    for file in list(staged.iterdir()):
        if file.name not in (CONFIG, INDEX):
            _move(file, folder / file.name)
    ours = {INDEX, _REVERSIBLE_INDEX, _REVERSIBLE_WEIGHTS, _PASSING_INDEX}
    ours |= set() if STREAMS in config else {MODELLING_FILE}
    for file in list(folder.iterdir()):
        is_ours = file.name in ours or _SHARD.fullmatch(file.name)
        if (is_ours and file.name not in kept) or _CUT_OFF.fullmatch(file.name):
            file.unlink()


def _without_modelling_file(config: dict[str, Any]) -> dict[str, Any]:
    """The config may have come from a reversible model's folder."""
    ours = f"{Path(MODELLING_FILE).stem}."
    auto_map = {key: own for key, own in config.get("auto_map", {}).items() if ours not in own}
    rest = {key: value for key, value in config.items() if key not in (STREAMS, "auto_map")}
    return rest | ({"auto_map": auto_map} if auto_map else {})


def _write_config(folder: Path, config: dict[str, Any]) -> None:
    write_json(folder / CONFIG, json.loads(json.dumps(config, sort_keys=True)))


def _move(file: Path, target: Path) -> Path:
    sync(file)
    return file.replace(target)


def _move_shards(shards: list[Path], folder: Path, is_reversible: bool) -> dict[str, Any]:
    """Give them names that the earlier model's do not have, and return their index."""
    stem, round_number = f"model.{VARIANT}" if is_reversible else "model", 1
    ends = [f"-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    names = [stem + end for end in ends]
    while any((folder / name).exists() for name in names):
        round_number += 1
        names = [f"{stem}-{round_number}{end}" for end in ends]
    homes, size = dict[str, str](), sum(shard.stat().st_size for shard in shards)
    for shard, name in zip(shards, names, strict=True):
        with safe_open(shard, "pt") as opened:
            homes |= dict.fromkeys(opened.keys(), name)
        _move(shard, folder / name)
    return {"metadata": {"total_size": size}, "weight_map": homes}


def replace_adapters(folder: Path, staged: Path) -> None:
    """A config that changes goes first and comes last, so that it never meets the other's weights."""
    files = sorted(
        (file for file in staged.rglob("*") if file.is_file()), key=lambda f: f.name == ADAPTER_CONFIG
    )
    targets = {file: folder / file.relative_to(staged) for file in files}
    for file, target in targets.items():
        if file.name == ADAPTER_CONFIG and target.exists() and _options(target) != _options(file):
            target.unlink()
    for file, target in targets.items():
        if file.name != "README.md" or not target.exists():  # peft writes a model card
            target.parent.mkdir(exist_ok=True)
            _move(file, target)


def _options(config: Path) -> list[bytes]:
    """peft writes its sets in any order."""
    return sorted(line.strip(b" ,") for line in config.read_bytes().splitlines())
