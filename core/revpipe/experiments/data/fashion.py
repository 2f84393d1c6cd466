"""Fashion-MNIST (Xiao, Rasul and Vollgraf; MIT licence), from a folder, Debian's package or a download."""

import gzip
import math
import os
import struct
import urllib.request
import zlib
from collections.abc import Mapping
from http.client import HTTPException
from pathlib import Path

import numpy as np

from revpipe.errors import ConfigError
from revpipe.experiments.data.dataset import Arrays, sha256
from revpipe.files import write_atomically

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
MIRROR = "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion"
# Of the decompressed bytes, since Debian's gzip files differ from upstream's.
DIGESTS = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}


def locate() -> Path:
    """Return debian's folder if it is installed, else the user's cache, which is filled on first use."""
    if all((DEBIAN / f"{name}.gz").exists() for name in DIGESTS):
        return DEBIAN
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "revpipe" / "fashion-mnist"
    download(cache)
    return cache


def download(folder: Path, mirror: str = MIRROR, digests: Mapping[str, str] = DIGESTS) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, digest in digests.items():
        if (folder / f"{name}.gz").exists():
            continue
        url = f"{mirror}/{name}.gz"
        try:
            with urllib.request.urlopen(url, timeout=30) as response:
                packed = response.read()
        except (OSError, HTTPException) as error:
            raise ConfigError(
                f"cannot download {url} ({error}); install Debian's dataset-fashion-mnist or pass --data-dir"
            ) from None
        if sha256(_unpacked(packed, url)) != digest:
            raise ConfigError(f"{url} does not have the expected SHA-256 digest")
        write_atomically(folder / f"{name}.gz", packed)


def fashion_mnist(folder: Path | None) -> Arrays:
    folder = folder or locate()
    arrays = [_read(folder, name) for name in DIGESTS]
    for images, labels in (arrays[:2], arrays[2:]):
        if images.ndim != 3 or labels.shape != images.shape[:1] or not len(labels) or labels.max() > 9:
            raise ConfigError(f"the images and labels in {folder} do not belong together")
    return Arrays(
        {"train": (arrays[0][:, None], arrays[1]), "test": (arrays[2][:, None], arrays[3])},
        classes=10,
        digest=sha256(*(array.tobytes() for array in arrays)),
        normal=(73.0, 90.0),
    )


def _unpacked(raw: bytes, source: object) -> bytes:
    try:
        return gzip.decompress(raw) if str(source).endswith(".gz") else raw
    except (OSError, EOFError, zlib.error):
        raise ConfigError(f"{source} is damaged or cut short") from None


def _read(folder: Path, name: str) -> np.ndarray:
    file = next((file for file in (folder / f"{name}.gz", folder / name) if file.is_file()), None)
    if file is None:
        raise ConfigError(f"{folder} lacks Fashion-MNIST's {name}.gz")
    raw = _unpacked(file.read_bytes(), file)
    start = 4 + 4 * raw[3] if len(raw) > 3 and raw.startswith(b"\0\0\x08") else len(raw) + 1
    shape = struct.unpack(f">{raw[3]}I", raw[4:start]) if start <= len(raw) else None
    if shape is None or len(raw) - start != math.prod(shape):
        raise ConfigError(f"{file} is damaged or cut short")
    return np.frombuffer(raw, np.uint8, offset=start).reshape(shape)
