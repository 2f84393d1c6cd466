"""`--exp-mode=check`, which reports on a site."""

import pytest

from launching import TINY, run_here, summary
from revpipe.experiments.check import transports

LOG = """
n1:71:90 [0] NCCL INFO NET/IB : Using [0]mlx5_0:1/IB ; OOB ib0:10.0.0.1<0>
n1:71:90 [0] NCCL INFO Channel 00/02 :    0   1   2   3
n1:71:90 [0] NCCL INFO Channel 00/1 : 0[0] -> 1[1] via P2P/CUMEM
n1:72:91 [1] NCCL INFO Channel 01/1 : 1[1] -> 2[0] [send] via NET/IB/3/GDRDMA
n1:72:91 [1] NCCL INFO Channel 02/1 : 2[0] -> 1[1] [receive] via NET/IB/11(4)/GDRDMA
n1:72:91 [1] NCCL INFO Channel 00/0 : 3[1] -> 1[1] [receive] via NET/Socket/0
"""


def test_each_transport_in_nccls_log_is_named_once():
    assert transports(LOG) == {"P2P/CUMEM", "NET/IB/GDRDMA", "NET/Socket"}


def on_a_counting_clock(out, workers):
    """Each reading of the clock is a second, so that the rate is the samples between two readings."""
    from itertools import count
    from unittest import mock

    with mock.patch("revpipe.experiments.check.now", side_effect=count()):
        run_here(out=out, exp_mode="check", workers=workers, **TINY)


def test_every_link_is_measured(ranks, tmp_path):
    ranks(3).run(on_a_counting_clock, tmp_path, 0)
    assert [speed > 0 for speed in summary(tmp_path)["bytes_per_second"]] == [True] * 3


@pytest.mark.parametrize("workers", [0, 5])
def test_the_loaders_rate_counts_the_batches_that_were_timed(tmp_path, workers):
    on_a_counting_clock(tmp_path, workers)
    assert summary(tmp_path)["loader_samples_per_second"] == TINY["batch_size"]
