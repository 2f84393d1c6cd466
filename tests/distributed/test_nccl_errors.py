"""NCCL raises one class for a lost peer and for a rank's own failures. Its errors are injected on gloo."""

from unittest import mock

import pytest
import torch.distributed as dist

from reference import batch, classifier, pipeline
from revpipe.errors import is_out_of_memory

WHERE = "NCCL error in: NCCLUtils.cpp:77, {}, NCCL version 2.28.9\n{}\nLast error:\n{}"
OWN = {
    "Cuda failure 2 'out of memory'": ("unhandled cuda error", "ncclUnhandledCudaError"),
    "Failed to CUDA calloc 6291456 bytes": ("unhandled cuda error", "ncclUnhandledCudaError"),
    "Duplicate GPU detected": ("invalid usage", "ncclInvalidUsage"),
    "creating shared memory segment /dev/shm/nccl": (
        "unhandled system error",
        "ncclSystemError (e.g. socket)",
    ),
}


def failed(text):
    pipe = pipeline(classifier())
    broken = mock.patch.object(dist, "isend", side_effect=dist.DistBackendError(text))
    post = pipe._worker.transport.post

    def posting(pending):
        with broken:
            return post(pending)

    if dist.get_rank() == 1:
        pipe._worker.transport.post = posting
    with pytest.raises(RuntimeError) as caught:
        pipe.step(*batch(8))
    return str(caught.value), is_out_of_memory(caught.value)


@pytest.mark.parametrize("cause", OWN)
def test_a_ranks_own_failure_keeps_its_text_and_names_that_rank(ranks, cause):
    (told, other_sees_oom), (own, sees_oom) = ranks(2).run(failed, WHERE.format(*OWN[cause], cause))
    assert told.startswith("rank 1 failed: DistBackendError")
    assert cause in own and cause in told
    assert sees_oom == other_sees_oom == ("Cuda" in OWN[cause][1])


def test_a_lost_peer_that_still_answers_is_reported_with_nccls_words(ranks):
    text = WHERE.format("remote process exited or there was a network error", "ncclRemoteError", "NET/IB: 12")
    own = ranks(2).run(failed, text)[1][0]
    assert "rank 1 lost a connection, though all ranks answer" in own
    assert "NET/IB: 12" in own and "timeout" not in own
