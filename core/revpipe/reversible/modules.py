from revpipe.layers.modules import ReversibleBlock, ReversibleSequence

__all__ = ["ReversibleBlock", "ReversibleSequence"]
