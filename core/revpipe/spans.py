"""The named spans that revpipe puts into a profiler's trace."""

from contextlib import AbstractContextManager, nullcontext

from torch.profiler import record_function

from revpipe import _torch

NOTHING = nullcontext()


def span(kind: str, label: object = None) -> AbstractContextManager[object]:
    """`record_function` costs as much as a small operator, so it is skipped unless a profiler runs."""
    if not _torch.is_profiling():
        return NOTHING
    return record_function(f"revpipe.{kind}" if label is None else f"revpipe.{kind} {label}")
