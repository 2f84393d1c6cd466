"""Reversal of a whole stage at once, as a baseline. Its memory grows with the stage's depth.

The stage inverts all its branches, and then runs them forward again for their graphs. Where the streams
begin within it, it starts from the input that it kept, and inverts nothing.
"""

from revpipe.layers.policies.reverse import Reverse


class ReverseStage(Reverse):
    recomputes = True


class Recompute(ReverseStage):
    """For the branches that are not inverted."""

    inverts = False
