"""The checks that refuse a call whose result would be wrong. `check.py` has what they have in common.

    copies.py       a tensor that several ranks use has one value on all of them
    batches.py      the ranks of a replica were given the same batch
    graphs.py       every gradient reaches a tensor that some rank trains, and no parameter is new
    optimizers.py   torch's own calls between steps are right for the parameters of one stage

Reruns and streams are checked where they run, in `layers/rerun.py` and `streams/checks.py`.
"""
