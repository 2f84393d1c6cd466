"""Other libraries on the same model, data, loss and optimizer, for the profiling experiment."""

from revpipe.experiments.peers.loops import ddp, fsdp, revlib_sequence
from revpipe.experiments.peers.pipelines import deepspeed_pipeline, torch_pipelining

PEERS = {
    "torch": torch_pipelining,
    "deepspeed": deepspeed_pipeline,
    "revlib": revlib_sequence,
    "ddp": ddp,
    "fsdp": fsdp,
}
