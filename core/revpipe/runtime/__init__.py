"""Runs a plan on a batch. Begin with `training.py`, which follows one step from top to bottom.

training.py, inference.py   a call of `step`, and one of `evaluate` or `predict`
call.py           what the ranks agree on before anything runs, by `agreement.py`
attempt.py        one run of the passes, and the ranks' reports on it
executor.py       follows one rank's program, and does nothing else
mailbox.py        the messages between its passes
microbatches.py   where the program's inputs come from, and where its outputs go
gradients.py      sums the gradients over the ranks, and `callers.py` carries them into the caller's tensors
worker.py         what a rank keeps from step to step, such as the grids in `grids.py`
batch.py          cuts a batch into microbatches
loss/             makes any loss the whole batch's
"""
