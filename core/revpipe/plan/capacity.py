"""How much memory the machine has for a rank."""

import os
import socket

import torch

from revpipe import shards
from revpipe.cutting.model import LayeredModel
from revpipe.distributed.mesh import Mesh
from revpipe.measure.memory import release_cache

_USABLE = 0.9  # of a GPU's free memory. The rest is for fragments, the libraries' workspaces and NCCL
_PINNABLE = 0.25  # of the host's memory. torch rounds pinned memory up to a power of two


def free_device_memory(mesh: Mesh, model: LayeredModel) -> int:
    """Return what the rank with the least can hold on its GPU, with what the model already has there."""
    release_cache(mesh.device)
    tensors = {tensor for layer in model.layers for _, tensor in layer.named_tensors()}
    held = [*tensors, *(tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None)]
    own = sum(shards.local(tensor).nbytes for tensor in held if tensor.is_cuda and not tensor.is_sparse)
    identity = str(torch.cuda.get_device_properties(mesh.device).uuid)
    sharing = mesh.control.gather(identity).count(identity)
    return min(mesh.control.gather(int(_USABLE * torch.cuda.mem_get_info(mesh.device)[0] / sharing) + own))


def host_memory_for_offloading(mesh: Mesh) -> int:
    """Return what the rank with the least may pin."""
    sharing = mesh.control.gather(socket.gethostname()).count(socket.gethostname())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(mesh.control.gather(int(_PINNABLE * memory / sharing)))
