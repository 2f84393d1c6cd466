"""The file that marks a launch as done, which is its job's only output.

The runs' folders cannot be outputs, since Snakemake deletes those when a job fails, and a retry needs the
checkpoints. So Snakemake does not see when a run is deleted or made again by hand. It does see a changed
parameter, and so a job has the number of such events as one.
"""

import math
from functools import cached_property
from pathlib import Path

from revpipe.files import write_atomically


class Mark:
    def __init__(self, file: Path, runs: list[Path]) -> None:
        self._file, self._runs = file, runs
        self._count = file.with_suffix(".remakes")

    def _last_finished(self) -> float:
        """Return when the last run finished, which is never if one is missing."""
        summaries = (folder / "summary.json" for folder in self._runs)
        return max(file.stat().st_mtime if file.exists() else math.inf for file in summaries)

    @cached_property
    def remakes(self) -> int:
        """The number of times that its runs were found gone or newer than the mark, with this time."""
        before = int(self._count.read_text()) if self._count.exists() else 0
        is_outdated = self._file.exists() and self._file.stat().st_mtime < self._last_finished()
        return before + 1 if is_outdated else before

    def begin(self, adopt: bool) -> None:
        """Note that the job will run. With `adopt`, mark runs that are all there, which --touch would not."""
        if self.remakes:
            write_atomically(self._count, str(self.remakes))
        if adopt and self._last_finished() < math.inf:
            self._file.touch()
