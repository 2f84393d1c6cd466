"""The logger `revpipe`. By default it writes to standard error, from the level INFO up."""

import logging
import sys


class _StandardError(logging.StreamHandler):  # type: ignore[type-arg]
    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr  # a notebook or a caller may have replaced it
        super().emit(record)


logger = logging.getLogger("revpipe")
logger.setLevel(logging.INFO)
logger.addHandler(_StandardError())
logger.propagate = False
