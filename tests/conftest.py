import pytest
import torch

from ranks import Ranks

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n)` is a pool of n processes in one gloo group."""
    pools = {}
    yield lambda world: pools.setdefault(world, Ranks(world))
    for pool in pools.values():
        pool.close()
