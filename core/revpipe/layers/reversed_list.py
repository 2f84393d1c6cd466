"""Models that earlier releases pickled whole, after `make_reversible`, name these by this path."""

from revpipe.own_forward.reversed_list import ReversedList
from revpipe.own_forward.reversed_list import call_reversed as _call

__all__ = ["ReversedList", "_call"]
