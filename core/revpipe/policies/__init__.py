"""What a layer keeps between forward and backward, and how it gets its graph back.

    store.py, checkpoint.py, selective.py   the policies under which a layer keeps what it needs
    rerun.py        those under which it keeps nothing, and is given its input again
    registry.py     the policies by name
    segments.py     the ways in which consecutive layers of a stage get their inputs back
    layout.py       divides a stage into segments, for the runtime and the planner alike
    standalone.py   the same for a sequence outside a pipeline
    estimates.py    rough costs, for callers that have no model to measure

No other code asks which policy a layer has.
"""
