"""Deletes the files that a run wrote. Whatever the user has put among them stays."""

from pathlib import Path

from revpipe.checkpoint.manifest import PATTERNS

_FILES = {
    "checkpoints/step-*": PATTERNS,
    "checkpoints/.step-*": PATTERNS,
    "checkpoints/damaged-step-*": PATTERNS,
    "checkpoints": ("rows.jsonl", ".step-*.lock"),
    "traces": ("rank*.0.pt.trace.json.gz", "merged.json.gz", ".*.partial*"),
    "tensorboard": ("events.out.tfevents.*",),
}


def discard(run: Path) -> None:
    """`run.json` goes last, since it marks the rest as a run's."""
    for folders, patterns in _FILES.items():
        for folder in list(run.glob(folders)):
            if folder.is_dir() and folder.resolve() == run.resolve() / folder.relative_to(run):  # no link
                for file in [file for pattern in patterns for file in folder.glob(pattern)]:
                    file.unlink()
                if not any(folder.iterdir()):
                    folder.rmdir()
    for name in ("summary.json", "metrics.jsonl", "plan.json", "run.json"):
        (run / name).unlink(missing_ok=True)
