"""Gives every Python process that has this folder on its path two mock GPUs, and an NCCL that is gloo.

It checks code paths, and is no evidence about a real GPU: it has one stream, no pinned memory and no
torch.compile. `device.cpp` is the device itself.
"""

import ctypes
import gc
import os
from contextlib import nullcontext

# Before torch, which looks for CUDA's hooks only once.
LIBRARY = ctypes.CDLL(os.environ["MOCK_CUDA_LIBRARY"])


def counter(name):
    return ctypes.c_long.in_dll(LIBRARY, name)


def mock_device():
    import torch
    import torch._dynamo  # it would probe a driver if it saw a GPU as it loads
    from torch.distributed.checkpoint import filesystem

    class Event:
        def record(self):
            pass

        def query(self):
            return True

    def constant(value):
        return lambda *arguments, **options: value

    def reset_peak(device=None):
        counter("peak_bytes").value = counter("allocated_bytes").value

    nothing = ("init", "_lazy_init", "set_device", "synchronize", "manual_seed_all")
    vars(torch.cuda).update(
        dict.fromkeys(nothing, constant(None)),
        is_available=constant(True),
        is_bf16_supported=constant(True),
        is_current_stream_capturing=constant(False),
        device_count=constant(2),
        current_device=constant(0),
        device_of=constant(nullcontext()),
        default_generators=(torch.Generator(),),
        Event=Event,
        memory_allocated=lambda device=None: counter("allocated_bytes").value,
        max_memory_allocated=lambda device=None: counter("peak_bytes").value,
        mem_get_info=constant((2**34, 2**34)),
        reset_peak_memory_stats=reset_peak,
        mock_synchronisations=lambda: counter("synchronisations").value,
    )
    # The overlapping loader needs a second stream.
    filesystem._OverlappingCpuLoader = lambda resolve, **options: filesystem._SerialCpuLoader(resolve)


def mock_nccl():
    import torch
    import torch.distributed as dist

    real, nccl_groups = dict(vars(dist)), set()

    def on_wire(tensor, group, point_to_point):
        """The same memory as a CPU tensor, if the group's real backend would have taken it."""
        if group in nccl_groups:
            assert tensor.is_cuda and tensor.is_contiguous(), "NCCL takes only dense GPU tensors"
        elif point_to_point:
            assert tensor.is_cpu, "gloo sends only host memory"
        if tensor.is_cpu:
            return tensor
        memory = (ctypes.c_byte * tensor.nbytes).from_address(tensor.data_ptr())
        return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)

    def init_process_group(backend, *arguments, **options):
        real["init_process_group"]("gloo", *arguments, **options)
        if backend == "nccl":
            dist.get_backend_config = lambda: "cuda:nccl"

    def new_group(ranks, timeout, backend):
        group = real["new_group"](ranks, timeout, "gloo")
        if backend == "nccl":
            nccl_groups.add(group)
        return group

    def transfer(name):
        return lambda tensor, peer, group, tag=0: real[name](on_wire(tensor, group, True), peer, group, tag)

    vars(dist).update(
        init_process_group=init_process_group,
        new_group=new_group,
        isend=transfer("isend"),
        irecv=transfer("irecv"),
        P2POp=lambda *call: call,
        batch_isend_irecv=lambda calls: [operation(*arguments) for operation, *arguments in calls],
        all_reduce=lambda tensor, group: real["all_reduce"](on_wire(tensor, group, False), group=group),
        broadcast=lambda tensor, source, group: real["broadcast"](
            on_wire(tensor, group, False), source, group
        ),
    )


def discount_interpreter():
    """Triton's interpreter copies a kernel's tensors to the host and back, which a real launch does not.

    It also leaves them in reference cycles, which would count as memory until they are collected.
    """
    from triton.runtime.interpreter import GridExecutor

    interpret = GridExecutor.__call__

    def launch(*arguments, **options):
        before = counter("synchronisations").value
        gc.disable()  # so that the cycles stay in the youngest generation, which is quick to collect
        try:
            interpret(*arguments, **options)
        finally:
            gc.collect(0)
            gc.enable()
        counter("synchronisations").value = before

    GridExecutor.__call__ = launch


mock_device()
mock_nccl()
discount_interpreter()
