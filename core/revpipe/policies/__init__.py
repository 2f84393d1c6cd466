"""What a layer keeps between forward and backward, and how it gets its graph back.

    store.py, checkpoint.py, selective.py   the policies under which a layer keeps what it needs
    offload.py      a checkpoint that waits in the host's memory
    nested.py       a checkpoint that the layer before it can make again
    rerun.py        those under which it keeps nothing, and is given its input again
    registry.py     the policies by name
    segments.py     the ways in which consecutive layers of a stage get their inputs back
    layout.py       divides a stage into segments, for the runtime and the planner alike
    chain.py        joins stored layers in one graph
    products.py     the matrix products that `selective` keeps
    kernel_choice.py   makes a rerun take the first run's kernels
    standalone.py   the same for a sequence outside a pipeline
    estimates.py    rough costs, for callers that have no model to measure

No other code asks which policy a layer has. Layers ask a policy only whether it reruns, and the planner
chooses among policies by their names.
"""
