"""Plans: the schedule, the cut and each layer's policy, as asked for or as found by measuring.

plan.py           the plan itself, and `request.py`, what the user asked for
current.py        a Pipeline's plan in force
partition.py      the cuts that need no measuring, with the layers' costs from `estimate.py`
planning.py       from a sample batch to a plan. It goes through the rest in this order:
sample.py         the microbatch to measure
measuring.py      which sizes of it all ranks measure, by `probe.py` and `losses.py`
elsewhere.py      the same for GPUs that are not here, and a model that is too large
sizes.py          the costs at the other sizes
links.py          the speed between the ranks
search.py         tries numbers of microbatches, schedules and cuts in the simulator
chooser.py        for each of those, chooses one of every stage's options from `arrangements.py`
costs.py          what an option costs
footprint.py      what a rank holds besides activations, and `capacity.py`, what the machine has
tiling.py         gives the layers a plan's tiles, which are tried if nothing fits without them
explanation.py    what bound the best plan, or why none fits

A *strategy* is how one layer runs: a policy and a number of chunks. A stage's *option* is a strategy for each
of its layers. A *proposal* is a schedule, a cut and an option for each stage, with its simulated time.
"""
