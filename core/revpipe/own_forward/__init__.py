"""Cuts and runs a model that has a forward of its own.

Every stage calls that forward from the top. What the stages before it did is in a log that comes with the
activation, so up to its own first layer it only *replays*: no operation runs, and each returns a placeholder
of the logged shape. From there it computes, with the tensors that came along, and adds to the log. At the
next stage's first layer it leaves forward by an exception.

A trace would fix the shapes and the branches of one batch, and Hugging Face's masks depend on both. Calling
the blocks by hand would need code for each family of models.

Before the first step:

    model.py           decides whether a model needs this package, and lists its layers
    lists.py           finds its lists of blocks
    reading.py         reads from the source where forward uses the other modules
    parent.py          the modules around the blocks, and the arguments of their forward
    blocks.py          the kinds of layer
    reversed_list.py   what `make_reversible` does to a list of blocks

In a step:

    stage.py           the stage
    forward.py         one microbatch's way through forward, which runs the blocks as layers
    intercept.py       catches forward's operations and calls
    tracer.py          replays or records each
    log.py             what travels between stages
    placeholder.py     a tensor without values
    inline.py          the autograd graph of the operations between two blocks
    wiring.py          passes gradients between the blocks and those graphs
    unused.py          learns which of forward's tensors the later stages do not use
    attributes.py      guards against attributes that a block on another stage has set
"""
