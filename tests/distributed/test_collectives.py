"""A collective leaves the tensor's memory with the caller, whatever gloo's own thread does."""

import pytest
import torch

from revpipe.distributed.mesh import Mesh
from revpipe.measure.memory import Meter

CPU = torch.device("cpu")

COLLECTIVES = {
    "broadcast": lambda mesh, tensor: mesh.broadcast(tensor, 1, mesh.pipeline_group()),
    "all_reduce": lambda mesh, tensor: mesh.all_reduce(tensor, mesh.pipeline_group()),
    "start_all_reduce": lambda mesh, tensor: mesh.start_all_reduce(tensor, mesh.pipeline_group()).wait(),
}


def repeated(name):
    mesh, values = Mesh(1, CPU, 60), set()
    with Meter(CPU) as meter:
        for _ in range(200):
            tensor = torch.full((1024,), 1.0 + mesh.rank)
            COLLECTIVES[name](mesh, tensor)
            values.update(tensor.tolist())
            del tensor
    return values, meter.readings[0].level


@pytest.mark.parametrize(("name", "value"), [("broadcast", 2), ("all_reduce", 3), ("start_all_reduce", 3)])
def test_a_tensor_is_freed_as_soon_as_the_caller_drops_it(ranks, name, value):
    assert ranks(2).run(repeated, name) == [({value}, 0)] * 2
