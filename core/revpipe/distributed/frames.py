"""Python objects between ranks: a first frame of fixed size, which tells how much more follows.

They are pickled, as in torch's own object collectives: the ranks of one job trust each other.
"""

import pickle
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

FRAME_BYTES, _LENGTH_BYTES = 1024, 8
HEADER_BYTES = 8192  # an activation's first frame has room for the log of a model's own forward
HEADER_TAG, OVERFLOW_TAG, GATHER_TAG, FLAGS_TAG = 1, 2, 3, 4  # tensors travel under the tag 0


def framed(item: Any, size: int = FRAME_BYTES) -> bytearray:
    body = pickle.dumps(item)
    return bytearray(len(body).to_bytes(_LENGTH_BYTES, "little") + body).ljust(size, b"\0")


def overflow(first_frame: bytearray) -> int:
    return max(int.from_bytes(first_frame[:_LENGTH_BYTES], "little") + _LENGTH_BYTES - len(first_frame), 0)


def unframed(message: bytearray) -> Any:
    return pickle.loads(message[_LENGTH_BYTES:])


def as_tensor(buffer: bytearray) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)


class Incoming:
    """Bytes that are on their way from `rank`. Posting a receive early saves gloo's handshake later."""

    def __init__(self, size: int, rank: int, group: Any, tag: int) -> None:
        self._buffer = bytearray(size)
        self._work: Any = dist.irecv(as_tensor(self._buffer), rank, group, tag)

    def has_come(self) -> bool:
        """Say whether a frame has begun to arrive. Gloo's own `is_completed` is false until after `wait`."""
        return any(self._buffer[:_LENGTH_BYTES])

    def wait(self, timeout: timedelta) -> bytearray:
        self._work.wait(timeout)
        return self._buffer
