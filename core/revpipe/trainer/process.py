"""Shows the ranks to accelerate and the Trainer as one process, so that they neither split nor sum anything.

Each rank keeps its own number, by which they decide who logs and who writes.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType

from revpipe.distributed.launch import init_distributed


def join_as_one_process(args: Any) -> None:
    """accelerate's state is global, so this holds until the next TrainingArguments are made."""
    if args.distributed_state is None or vars(args.distributed_state) is not PartialState._shared_state:
        del args._setup_devices  # `launch` has copied them from a process that had no rank
    is_on_gpu = args.device.type == "cuda"
    if not dist.is_initialized():  # accelerate joins the ranks only on GPUs, or under `use_cpu`
        init_distributed("cuda" if is_on_gpu else "cpu", args.ddp_timeout)
    rank = dist.get_rank() if dist.is_initialized() else 0
    alone = {
        "distributed_type": DistributedType.NO,
        "num_processes": 1,
        "process_index": rank,
        "local_process_index": int(os.environ.get("LOCAL_RANK", rank)),
    }
    for state in (PartialState._shared_state, AcceleratorState._shared_state):
        if state:
            state.update(alone)
    args._n_gpu = int(is_on_gpu)  # with more, one process would use DataParallel
    args.accelerator_config.dispatch_batches = False


@contextmanager
def as_rank_0() -> Iterator[None]:
    """Make data loaders in this context, since their workers' random numbers follow from the rank."""
    state = PartialState()
    rank, state.process_index = state.process_index, 0
    try:
        yield
    finally:
        state.process_index = rank
