"""Memory is flat, by two meters."""

import gc
import os
import weakref

import pytest
import torch
from torch import nn

from peaks import CPU, ROWS, WIDTH, model, peaks
from ranks import Ranks
from reference import ALL_SCHEDULES, batch, classifier, pipeline
from revpipe import ChunkedCrossEntropy
from revpipe.measure.memory import peak_bytes


@pytest.mark.slow
@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux's peak RSS")
def test_under_1f1b_every_ranks_peak_is_flat_in_microbatches_and_depth(monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "16384")
    pool = Ranks(3, afresh=True)
    try:
        base, *others = (
            pool.run(peaks, *sizes, rows=3 * ROWS, rss=True) for sizes in ((6, 6), (6, 18), (18, 6))
        )
    finally:
        pool.close()
    for other in others:
        for rank in range(3):
            assert other[rank] == pytest.approx(base[rank], rel=0.1)
    for ours, resident in base:
        assert resident == pytest.approx(ours, rel=0.15)


@pytest.mark.parametrize("schedule", ALL_SCHEDULES, ids=lambda schedule: schedule[0])
def test_the_middle_ranks_peak_does_not_grow_with_microbatches(ranks, schedule):
    # Schedules with a longer warm-up need more than 4 microbatches to fill the pipeline once.
    counts = (4, 64) if schedule[0] in ("gpipe", "1f1b", "zb-h1") else (9, 64)
    if schedule[0] == "looped-bfs":  # a slightly quicker stage takes this long to get one message ahead
        counts = (64, 128)
    small, large = (ranks(3).run(peaks, 3, count, schedule, rows=512)[1] for count in counts)
    assert large <= 1.1 * small


def test_the_tapered_v_is_flat_in_depth_and_within_twice_the_memory_of_1f1b(ranks):
    shallow, deep, plain = (
        max(ranks(3).run(peaks, blocks, 12, (name, 1), rows=512))
        for blocks, name in ((6, "tapered-v"), (18, "tapered-v"), (6, "1f1b"))
    )
    assert deep == pytest.approx(shallow, rel=0.02)
    assert shallow < 2 * plain


def test_the_other_modes_do_grow_with_depth_and_chunks_shrink_a_rebuild():
    for mode in ("store", "checkpoint"):
        assert peaks(24, 1, mode=mode) > 2 * peaks(3, 1, mode=mode)
    assert peaks(3, 1, chunks=4) < 0.6 * peaks(3, 1)


def test_a_sequence_alone_is_flat_in_depth():
    def peak(blocks):
        network, x = model(blocks), torch.randn(ROWS, 2)
        return peak_bytes(CPU, lambda: network(x).sum().backward())

    assert peak(24) == pytest.approx(peak(3), rel=0.1)


def test_a_chunked_loss_never_holds_all_the_logits():
    head, x = nn.Sequential(nn.Linear(WIDTH, 2048)), torch.randn(1, 2048, WIDTH)
    pipe = pipeline(head, 1, loss_fn=ChunkedCrossEntropy(tokens=64))
    assert peak_bytes(CPU, lambda: pipe.step(x, torch.zeros(1, 2048, dtype=torch.long))) < 4 * 2048 * 2048 / 4


def test_the_meter_sees_a_known_allocation():
    assert peak_bytes(CPU, lambda: [torch.empty(1000).sum().item() for _ in range(5)]) == pytest.approx(
        4000, abs=8
    )


def test_a_step_lets_go_of_its_targets_without_the_garbage_collector():
    pipe, (x, y) = pipeline(classifier(), 1), batch(8)
    pipe.step(x, y)
    gc.disable()
    try:
        target = weakref.ref(y := y.clone())
        pipe.step([x], [y])
        del y
        assert target() is None
    finally:
        gc.enable()


def test_freeing_what_an_earlier_meter_saw_does_not_lower_the_peak():
    earlier = []
    peak_bytes(CPU, lambda: earlier.append(torch.empty(1000, dtype=torch.uint8)))
    assert peak_bytes(CPU, lambda: (earlier.clear(), torch.empty(3000, dtype=torch.uint8))) == 3000
