"""Gives every Python process that has this folder on its path two mock GPUs, and an NCCL that is gloo.

It checks code paths, and is no evidence about a real GPU: its second stream only copies, and it has no
torch.compile. `device.cpp` is the device itself. MOCK_CUDA_GPUS sets another number of GPUs.
"""

import ctypes
import gc
import os
import time
from contextlib import nullcontext
from types import SimpleNamespace

# Before torch, which looks for CUDA's hooks only once.
LIBRARY = ctypes.CDLL(os.environ["MOCK_CUDA_LIBRARY"])


def counter(name):
    return ctypes.c_long.in_dll(LIBRARY, name)


def mock_device():
    import torch
    import torch._dynamo  # it would probe a driver if it saw a GPU as it loads
    from torch.distributed.checkpoint import filesystem

    class Event:
        def __init__(self, enable_timing=False):
            pass

        def record(self):
            self.work, self.time = torch.ops.mock_cuda.enqueued(), time.perf_counter()

        def query(self):
            torch.ops.mock_cuda.finish_until(self.work)
            return True

        def synchronize(self):
            counter("synchronisations").value += 1
            self.query()

        def elapsed_time(self, end):
            return 1000 * (end.time - self.time)

    def synchronize(device=None):
        event = Event()
        event.record()
        event.synchronize()

    def memory_stats(device=None):
        names = {"current": "active_bytes", "peak": "peak_active_bytes"}
        return {f"active_bytes.all.{key}": counter(name).value for key, name in names.items()}

    def empty_cache():
        counter("cached_bytes").value = counter("active_bytes").value

    def constant(value):
        return lambda *arguments, **options: value

    def reset_peak(device=None):
        counter("peak_bytes").value = counter("allocated_bytes").value
        counter("peak_active_bytes").value = counter("active_bytes").value

    generator, name = torch.Generator(), "mock device (no real GPU)"
    torch.ops.mock_cuda.draw_from(generator)
    nothing = ("init", "_lazy_init", "set_device")
    vars(torch.cuda).update(
        dict.fromkeys(nothing, constant(None)),
        is_available=constant(True),
        is_bf16_supported=constant(True),
        is_current_stream_capturing=constant(False),
        device_count=constant(int(os.environ.get("MOCK_CUDA_GPUS", "2"))),
        current_device=constant(0),
        device_of=constant(nullcontext()),
        get_device_name=constant(name),
        get_device_properties=lambda device=None: SimpleNamespace(name=name, uuid=f"mock-{os.getpid()}"),
        default_generators=(generator,),
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda state, device=None: generator.set_state(state),
        synchronize=synchronize,
        memory_stats=memory_stats,
        memory_reserved=lambda device=None: counter("cached_bytes").value,
        empty_cache=empty_cache,
        Event=Event,
        memory_allocated=lambda device=None: counter("allocated_bytes").value,
        max_memory_allocated=lambda device=None: counter("peak_bytes").value,
        mem_get_info=constant((2**34, 2**34)),
        reset_peak_memory_stats=reset_peak,
        mock_count=lambda name: counter(name).value,
    )
    # The overlapping loader needs a second stream.
    filesystem._OverlappingCpuLoader = lambda resolve, **options: filesystem._SerialCpuLoader(resolve)


def mock_side_stream():
    """Its copies happen only when the computing stream waits for them. Until then a target is garbage."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

    class SideStream(TorchDispatchMode):
        def __init__(self, device=None):
            super().__init__()
            self.copies, self.has_waited = [], False

        def wait_stream(self, other):
            self.has_waited = True

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            target, source, non_blocking = args
            assert operator is torch.ops.aten.copy_.default and non_blocking
            assert self.has_waited, "the computing stream may not have finished with that memory"
            assert (target if target.is_cpu else source).is_pinned(), "the copy would block the host"
            self.copies.append((target, source, source._version))
            return target.fill_(77)

        def record_event(self):
            event, self.copies, self.has_waited = self.copies, [], False
            return event

    def wait_event(copies):
        while copies:
            target, source, version = copies.pop()
            assert source._version == version, "it was overwritten during its copy"
            counter("interpreting").value += 1  # the host does not wait for it
            with _disable_current_modes():
                target.copy_(source)
            counter("interpreting").value -= 1

    computing = SimpleNamespace(wait_event=wait_event)
    vars(torch.cuda).update(
        Stream=SideStream, stream=lambda own: own, current_stream=lambda device: computing
    )


def mock_attention():
    """CUDA's efficient attention, which takes its mask expanded to every head. The host does the work."""
    import torch
    from torch.nn.functional import scaled_dot_product_attention as attend

    def forward(query, key, value, mask, *options, **named):
        output = attend(query.cpu(), key.cpu(), value.cpu(), mask.cpu()).cuda()
        return output, query.new_zeros(query.shape[:3]), torch.tensor(0), torch.tensor(0)

    def backward(grad, query, key, value, mask, *options, **named):
        query, key, value, mask, grad = (tensor.cpu() for tensor in (query, key, value, mask, grad))
        scale = query.shape[-1] ** -0.5
        weights, through = (query @ key.mT * scale + mask).softmax(-1), grad @ value.mT
        scores = weights * (through - (through * weights).sum(-1, keepdim=True)) * scale
        return (scores @ key).cuda(), (scores.mT @ query).cuda(), (weights.mT @ grad).cuda(), None

    torch.library.impl("aten::_scaled_dot_product_efficient_attention", "cuda", forward)
    torch.library.impl("aten::_scaled_dot_product_efficient_attention_backward", "cuda", backward)


def mock_nccl():
    import torch
    import torch.distributed as dist

    real, nccl_groups = dict(vars(dist)), set()

    def on_wire(tensor, group, point_to_point):
        """The same memory as a CPU tensor, if the group's real backend would have taken it."""
        if (group or dist.group.WORLD) in nccl_groups:
            assert tensor.is_cuda and tensor.is_contiguous(), "NCCL takes only dense GPU tensors"
            if point_to_point:
                torch.ops.mock_cuda.record_stream(tensor.untyped_storage().data_ptr())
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
            nccl_groups.add(dist.group.WORLD)

    def new_group(ranks, timeout, backend):
        group = real["new_group"](ranks, timeout, "gloo")
        if backend == "nccl" and dist.get_rank() in ranks:
            nccl_groups.add(group)
            dist.mock_communicators.append(tuple(ranks))
        return group

    def transfer(name):
        def start(tensor, peer=None, group=None, tag=0, **named):
            return real[name](on_wire(tensor, group, True), peer, group, tag, **named)

        return start

    def point_to_point(op, tensor, peer=None, group=None, tag=0, group_peer=None):
        """torch's own pipeline names its peers by their place in the group."""
        peer = dist.get_global_rank(group or dist.group.WORLD, group_peer) if peer is None else peer
        return SimpleNamespace(op=op, tensor=tensor, peer=peer, group=group, tag=tag, group_peer=peer)

    vars(dist).update(
        init_process_group=init_process_group,
        new_group=new_group,
        isend=transfer("isend"),
        irecv=transfer("irecv"),
        P2POp=point_to_point,
        batch_isend_irecv=lambda calls: [c.op(c.tensor, c.peer, c.group) for c in calls],
        mock_communicators=[],  # the ranks of each that this process has made
        all_reduce=lambda tensor, group, **how: real["all_reduce"](
            on_wire(tensor, group, False), group=group, **how
        ),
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
        counter("interpreting").value += 1
        collecting = gc.isenabled()
        gc.disable()  # so that the cycles stay in the youngest generation, which is quick to collect
        try:
            interpret(*arguments, **options)
        finally:
            gc.collect(0)
            if collecting:
                gc.enable()
            counter("interpreting").value -= 1

    GridExecutor.__call__ = launch


mock_device()
mock_side_stream()
mock_attention()
mock_nccl()
discount_interpreter()
