"""Runs a stage of a model that has a forward of its own.

Every stage calls that forward from the top. What the stages before it did is in a log that comes with the
activation, so up to its own first layer it only *replays*: no operation runs, and each returns a placeholder
of the logged shape. From there it computes, with the tensors that came along, and adds to the log. At the next
stage's first layer it leaves forward by an exception.

    log.py       what travels between stages
    tracer.py    follows forward's operations, and replays or records them
    segment.py   the autograd graph of the operations between two blocks
    stage.py     runs the blocks as layers when forward calls them, and ties the gradients together
    needs.py     learns which of forward's tensors the later stages use
"""
