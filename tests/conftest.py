import os

import pytest
import torch

from ranks import Ranks

torch.set_num_threads(1)
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is built


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n)` is a pool of n processes in one gloo group, or in one of another backend."""
    pools = {}
    yield lambda world, backend="gloo": pools.setdefault((world, backend), Ranks(world, backend))
    for pool in pools.values():
        pool.close()
