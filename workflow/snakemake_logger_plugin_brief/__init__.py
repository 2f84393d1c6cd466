"""`snakemake --logger brief`, which `make` uses: a line of progress each minute, and any errors.

Snakemake finds a logger by this package's name. Its own log in .snakemake/log keeps every detail.
"""

import logging
import sys
import time

from snakemake_interface_logger_plugins.base import LogHandlerBase
from snakemake_interface_logger_plugins.common import LogEvent


class LogHandler(LogHandlerBase):
    writes_to_stream = True
    writes_to_file = has_filter = has_formatter = needs_rulegraph = False

    def __post_init__(self) -> None:
        self._began, self._minutes = time.monotonic(), 0

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING or self.common_settings.dryrun:
            print(self.format(record), file=sys.stderr, flush=True)
        elif getattr(record, "event", None) == LogEvent.PROGRESS:
            self._progress(vars(record)["done"], vars(record)["total"])

    def _progress(self, done: int, total: int) -> None:
        minutes, seconds = divmod(round(time.monotonic() - self._began), 60)
        if minutes > self._minutes or done == total:
            self._minutes = minutes
            print(f"{minutes:3}:{seconds:02}  {done} of {total} jobs done", file=sys.stderr, flush=True)
