"""The files that runs will read, found from their settings alone."""

import os
from collections.abc import Sequence
from pathlib import Path

from revpipe.choices import FOLDERS
from revpipe.experiments import sources
from revpipe.experiments.data.walk import files_at
from revpipe.experiments.settings import Settings
from revpipe.schedule.table import is_file


def own_modules(runs: Sequence[Settings], may_be_absent: bool) -> dict[str, sources.Module]:
    """The user's modules behind the runs' specs. A spec `may_be_absent` here if an image brings it."""
    specs = sorted({settings.model for settings in runs if sources.is_spec(settings.model)})
    present = (spec for spec in specs if not may_be_absent or sources.find(spec.partition(":")[0]))
    return {name: module for spec in present for name, module in sources.modules(spec).items()}


def named_paths(runs: Sequence[Settings]) -> list[str]:
    paths: list[str | None] = []
    for settings in runs:
        paths += [settings.data_dir, settings.plan, settings.weights, *(settings.spec_files or ())]
        paths += [settings.schedule] * is_file(settings.schedule)
    return list(dict.fromkeys(filter(None, paths)))


def watched_files(runs: Sequence[Settings], modules: dict[str, sources.Module]) -> list[str]:
    """Those whose change makes the runs stale. A folder of images is too large to watch."""
    images = {settings.data_dir for settings in runs if settings.dataset in FOLDERS}
    # A folder's own time does not change when a file in it is edited, so these are listed.
    listed = {settings.data_dir for settings in runs if settings.dataset == "tokens"}
    listed.update(path for settings in runs for path in settings.spec_files or ())
    files = [_local(module.file) for module in modules.values() if module.file]
    for path in (path for path in named_paths(runs) if path not in images):
        files += map(str, files_at(Path(path))) if path in listed and Path(path).is_dir() else [path]
    return files


def _local(file: Path) -> str:
    """From the working directory if it lies there, so that moving a project makes nothing stale."""
    return os.path.relpath(file) if file.is_relative_to(Path.cwd()) else str(file)
