"""What the tests on a GPU share, whether it is real or the device in mock_cuda/."""

import warnings

import pytest
import torch
import torch.distributed as dist

MOCK = hasattr(torch.cuda, "mock_count")
NEEDS_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
needs_the_mock = pytest.mark.skipif(not MOCK, reason="only the mock device counts this")


def device():
    return torch.device("cuda", dist.get_rank() % torch.cuda.device_count())


def counted(name, work):
    before = torch.cuda.mock_count(name)
    work()
    return torch.cuda.mock_count(name) - before


def synchronisations(work):
    if MOCK:
        return counted("synchronisations", work)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing" in str(warning.message) for warning in caught)
