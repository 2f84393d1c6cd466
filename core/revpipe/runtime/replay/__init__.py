"""Runs a stage of a model that has a forward of its own.

Every stage calls that forward from the top. What the stages before it did is in a log that comes with the
activation, so up to its own first layer it only *replays*: no operation runs, and each returns a placeholder
of the logged shape. From there it computes, with the tensors that came along, and adds to the log. At the
next stage's first layer it leaves forward by an exception.

    stage.py       the Stage
    visit.py       one microbatch's way through forward; it runs the blocks as layers when forward calls them
    intercept.py   how forward's operations and calls are caught
    operation.py   one of them
    tracer.py      replays or records each
    log.py         what travels between stages
    segment.py     the autograd graph of the operations between two blocks
    wiring.py      how gradients pass between blocks and segments
    needs.py       learns which of forward's tensors the later stages use
    attributes.py  guards against attributes that a block on another stage has set
"""
