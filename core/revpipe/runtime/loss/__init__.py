"""Gives any loss the value and the gradient that it has on the whole batch.

Microbatches are weighted and added only if their weighting is declared or proved. Otherwise the loss waits
for all outputs, and is called once. If the outputs cannot be joined either, as when a model returns a root of
its own loss, the batch runs *merged* into one microbatch, which a memory budget refuses.

A loss that the model computes is tried on its real outputs, and only the code after the last block is
followed. `loss_over="batch"` weighs nothing, so such a model then runs merged.

    objective.py      the user's loss, and the weighting that it declares
    torch_losses.py   what torch's own losses divide by
    weigher.py        finds each step's weighting, and checks it when the step is over
    examination.py    the dry runs and trials from which the weigher learns
    survey.py         a dry run, which shows what the model returns and what the loss counts
    trial.py          runs the loss on rows together and apart, and compares the gradients
    pooling.py        does likewise for the model's outputs, to find which have rows and which are means
    rules.py          what a trial has proved, and for which batches it holds
    tracer.py         notes the operations and counts that go into a loss, such as a mean's divisor
    lineage.py        those notes, and whether they show that rows were kept apart
    counts.py         foretells those counts from the batch
    outputs.py        how the microbatches' outputs make up the batch's
    items.py          Hugging Face's `num_items_in_batch`
    head.py           whether ChunkedCrossEntropy may run the last layer in chunks
    mixing.py         whether the planner may choose the number of microbatches
    criteria.py       what the last stage calls
"""
