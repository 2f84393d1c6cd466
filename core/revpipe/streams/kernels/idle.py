"""Kernels that take the memory of the fused ones and compute nothing, for the planner's hollow runs."""

from typing import Any

from revpipe.streams.kernels.eager import add_and_cast

__all__ = ["add_and_cast", "couple"]


def couple(*arguments: Any) -> None:
    """Its caller has made its outputs already."""
