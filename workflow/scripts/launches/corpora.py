"""The corpora of config.yaml: where their texts and tokens lie, and the flags of a run that reads one."""

import hashlib
import os
from pathlib import PurePosixPath
from urllib.parse import urlsplit

from launches.config import Config


def _is_url(text: str) -> bool:
    return "://" in text


def _file(text: str) -> str:
    """Return the path of a text. That of a download follows from its address, and keeps its kind."""
    if not _is_url(text):
        return os.path.expanduser(text)
    is_parquet = PurePosixPath(urlsplit(text).path).suffix.lower() == ".parquet"
    stem = hashlib.sha256(text.encode()).hexdigest()[:16]
    return f"data/downloads/{stem}.{'parquet' if is_parquet else 'txt'}"


def text_files(config: Config, name: str) -> list[str]:
    return list(map(_file, config["corpora"][name]["texts"]))


def urls(config: Config) -> dict[str, str]:
    """Return the address of each file to download."""
    texts = (text for corpus in config["corpora"].values() for text in corpus["texts"])
    return {_file(text): text for text in texts if _is_url(text)}


def flags(config: Config, name: str) -> Config:
    """The site's own tokens take the place of a corpus that would be downloaded."""
    corpus = config["corpora"][name]
    if config["tokens_dir"] and any(map(_is_url, corpus["texts"])):
        kind = {"token_type": config["token_type"]} if config["token_type"] else {}
        return {"dataset": "tokens", "data_dir": config["tokens_dir"], **kind}
    return {"dataset": "tokens", "data_dir": f"data/tokens/{name}.npy", "vocabulary": corpus["vocabulary"]}
