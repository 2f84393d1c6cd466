"""The metrics again, as TensorBoard scalars, where TensorBoard is installed."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any


class Scalars:
    def __init__(self, folder: Path | None, steps_done: int) -> None:
        self._writer: Any = None
        if folder and find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(
                str(folder), purge_step=steps_done + 1, max_queue=1000, flush_secs=30
            )

    def add(self, row: dict[str, Any]) -> None:
        if self._writer:
            for name, value in row.items():
                if name != "step":
                    self._writer.add_scalar(name, float(value), row["step"])

    def close(self) -> None:
        if self._writer:
            self._writer.close()
