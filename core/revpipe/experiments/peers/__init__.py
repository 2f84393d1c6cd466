"""Other libraries on the same model, data, loss and optimizer, for the profiling experiment."""

from revpipe.experiments.peers.data_parallel import ddp, fsdp
from revpipe.experiments.peers.pipelines import deepspeed_pipeline, torch_pipelining
from revpipe.experiments.peers.revlib import revlib_sequence

PEERS = {
    "torch": torch_pipelining,
    "deepspeed": deepspeed_pipeline,
    "revlib": revlib_sequence,
    "ddp": ddp,
    "fsdp": fsdp,
}
