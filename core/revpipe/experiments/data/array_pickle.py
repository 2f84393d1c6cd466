"""Reads pickles of plain values and arrays of bytes, such as CIFAR's, and runs no code from them.

The few names that NumPy's pickles use lead to stand-ins of our own, and any other name is refused.
"""

import io
import pickle
from typing import Any

import numpy as np


class _Type:
    def __init__(self, code: bytes | str, *_: Any) -> None:
        if code not in (b"u1", "u1"):
            raise pickle.UnpicklingError(f"it has an array of {code!r}, not of bytes")

    def __setstate__(self, state: Any) -> None:
        pass  # the byte order, which bytes do not have


class _Array:
    def __init__(self, *_: Any) -> None:
        self.values = np.zeros(0, np.uint8)

    def __setstate__(self, state: Any) -> None:
        _, shape, kind, fortran, raw = state
        self.values = _from_buffer(raw, kind, shape, "F" if fortran else "C").values


def _from_buffer(raw: bytes, kind: _Type, shape: tuple[int, ...], order: Any) -> _Array:
    array = _Array()
    array.values = np.frombuffer(raw, np.uint8).reshape(shape, order=order)
    return array


_NUMPY = {"_reconstruct": _Array, "ndarray": _Array, "dtype": _Type, "_frombuffer": _from_buffer}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in _NUMPY:
            return _NUMPY[name]
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes for Python 2
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is never loaded")


def read_dict(raw: bytes) -> dict[str, Any]:
    """Return the pickled dict, with its keys as text. Raise ValueError for anything else."""
    try:
        return {
            key.decode() if isinstance(key, bytes) else key: item.values if isinstance(item, _Array) else item
            for key, item in _Unpickler(io.BytesIO(raw), encoding="bytes").load().items()
        }
    except Exception as error:  # a damaged pickle may raise anything
        raise ValueError(str(error) or type(error).__name__) from None
