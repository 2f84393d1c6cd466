"""Models that earlier releases pickled whole name their modules by this path."""

from revpipe.reversible.modules import ReversibleBlock, ReversibleSequence

__all__ = ["ReversibleBlock", "ReversibleSequence"]
