import pytest
import torch

from ranks import Ranks

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n)` is a pool of n processes in one gloo group, or in one of another backend."""
    pools = {}
    yield lambda world, backend="gloo": pools.setdefault((world, backend), Ranks(world, backend))
    for pool in pools.values():
        pool.close()
