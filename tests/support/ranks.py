"""Real ranks for tests. Starting them costs seconds, so a pool is started once and runs many cases."""

import gc
import multiprocessing
import os
import pickle
import tempfile
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist


def _serve(rank, world, store, backend, connection):
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=120), world, rank)
    gc.freeze()
    while True:
        try:
            function, args, kwargs = connection.recv()
        except EOFError:
            os._exit(0)
        try:
            reply = (True, function(*args, **kwargs))
        except BaseException:
            reply = (False, traceback.format_exc())
        connection.send_bytes(pickle.dumps(reply))


# The ranks are forked from a server that has imported these once.
_SLOW_IMPORTS = ["torch._dynamo", "revpipe.pipeline", "revpipe.experiments.launch", "pytest", "peft"]
_SLOW_IMPORTS += ["revpipe.trainer.subclass", "trl.trainer.sft_trainer"]


class Ranks:
    """With `afresh`, each starts a new Python, which reads the environment as it is now."""

    def __init__(self, world, backend="gloo", afresh=False):
        self.world, self._backend, self._processes = world, backend, []
        self._method = "spawn" if afresh or torch.cuda.is_available() else "forkserver"

    def _start(self):
        context = multiprocessing.get_context(self._method)
        context.set_forkserver_preload(_SLOW_IMPORTS)
        self._folder = tempfile.TemporaryDirectory()
        self._pipes = []
        for rank in range(self.world):
            ours, theirs = context.Pipe()
            args = (rank, self.world, f"{self._folder.name}/store", self._backend, theirs)
            self._processes.append(context.Process(target=_serve, args=args, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)

    def run(self, function, *args, **kwargs):
        """Call a module-level function on every rank, and return the ranks' results."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function, args, kwargs))
        replies = [pickle.loads(p.recv_bytes()) if p.poll(240) else (False, "hung") for p in self._pipes]
        failures = [f"rank {rank}: {text}" for rank, (passed, text) in enumerate(replies) if not passed]
        if failures:
            self.close()
            raise AssertionError("\n".join(failures))
        return [result for _, result in replies]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._processes = []
