"""Runs Hugging Face's Trainer, or a subclass such as TRL's, on a pipeline.

Every rank runs the Trainer's own loop as if it were the only process, on the same batches. Only the methods
that touch the model are replaced.

    subclass.py      `pipelined`, and the methods that it replaces
    arguments.py     what is refused, and the Pipeline's arguments
    process.py       shows the ranks to accelerate as one process
    batches.py       runs the Trainer's batches through the pipeline
    losses.py        makes `compute_loss` a part of the model's forward
    trl_metrics.py   carries TRL's metrics from the last rank to all
    checkpoints.py   saves and resumes, on any number of ranks
"""
