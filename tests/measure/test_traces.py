"""The trace parser, on traces whose times are known."""

import gzip
import json
import time

import pytest

from launching import TINY, run_here
from revpipe import ConfigError
from revpipe.measure import traces


def write(folder, rank, spans, base=0, offset=0, more=()):
    events = [
        {
            "ph": "X",
            "pid": 7,
            "tid": 1,
            "name": f"revpipe.{name}",
            "ts": start * 1e6,
            "dur": (end - start) * 1e6,
            "cat": "user_annotation",
        }
        for name, start, end in spans
    ]
    trace = {"traceEvents": [*events, *more], "baseTimeNanoseconds": base, "revpipeClockOffsetNs": offset}
    (folder / traces.trace_name(rank)).write_bytes(gzip.compress(json.dumps(trace).encode()))


STEP = [
    ("step", 0, 20),
    ("forward 0F0", 1, 3),
    ("transfer", 3, 4),
    ("wait", 4, 11),
    ("backward 0B0", 11, 19),
    ("rebuild", 12, 15),
]


def test_known_idle_time_is_recovered_and_clocks_are_aligned(tmp_path):
    write(tmp_path, 0, [*STEP, ("wait", 21, 30)], base=10**9)  # the last wait is outside the step
    write(tmp_path, 1, STEP, base=6 * 10**9, offset=3 * 10**9)
    first, second = traces.spans(tmp_path, 2)
    assert traces.breakdown(first) == {
        "forward": 2,
        "rebuild": 3,
        "backward": 5,
        "transfer": 1,
        "idle": 7,
        "other": 2,
    }
    assert second[0].start - first[0].start == 2


def test_a_pass_that_pauses_for_its_gradient_is_one_pass_and_the_pause_is_idle(tmp_path):
    write(tmp_path, 0, [("step", 0, 9), ("backward 0B0", 1, 2), ("wait", 2, 5), ("backward 0B0", 5, 8)])
    (own,) = traces.spans(tmp_path, 1)
    assert traces.passes(own) == [("backward", "0B0", 4, 8)]
    assert traces.breakdown(own)["idle"] == 3


def test_the_merged_trace_keeps_nanoseconds(tmp_path):
    write(tmp_path, 0, [("step", 0, 1), ("wait", 7e-9, 1)], base=1_790_000_000 * 10**9)
    traces.merge(tmp_path, 1, tmp_path / "merged.json.gz")
    events = json.loads(gzip.decompress((tmp_path / "merged.json.gz").read_bytes()))["traceEvents"]
    assert [event["ts"] for event in events if event["ph"] == "X"] == [0, 0.007]


def kernel(name, thread, launched, start, end, launcher="cuda_runtime"):
    shared = {"ph": "X", "args": {"correlation": int(10 * launched)}}
    return [
        {
            **shared,
            "cat": launcher,
            "name": "launch",
            "pid": 7,
            "tid": thread,
            "ts": launched * 1e6,
            "dur": 5,
        },
        {
            **shared,
            "cat": "kernel",
            "name": name,
            "pid": 0,
            "tid": 7,
            "ts": start * 1e6,
            "dur": (end - start) * 1e6,
        },
    ]


def test_on_a_gpu_a_pass_is_the_kernels_that_any_thread_launched_in_it(tmp_path):
    device = [
        *kernel("gemm", 1, 1.5, 2, 4),
        *kernel("couple", 1, 2.5, 4, 6, "cuda_driver"),  # as Triton launches
        *kernel("ncclDevKernel_SendRecv", 1, 11.5, 11.5, 30),
        *kernel("gemm", 1, 12.5, 13, 17),
        *kernel("attention_backward", 2, 16, 17, 22),  # by autograd's thread, and it outlasts the host's step
        {"ph": "X", "cat": "gpu_user_annotation", "name": "revpipe.backward 0B0", "ts": 13e6, "dur": 4e6},
    ]
    write(tmp_path, 0, STEP, more=device)
    (own,) = traces.spans(tmp_path, 1)
    assert traces.passes(own) == [("forward", "0F0", 2, 6), ("backward", "0B0", 13, 22)]
    expected = {"forward": 4, "rebuild": 4, "backward": 5, "transfer": 0, "idle": 9, "other": 0}
    assert traces.breakdown(own) == expected


def test_a_missing_or_cut_off_trace_is_named(tmp_path):
    write(tmp_path, 0, STEP)
    with pytest.raises(ConfigError, match=r"rank1.* is missing"):
        traces.spans(tmp_path, 2)
    file = tmp_path / traces.trace_name(0)
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(ConfigError, match=r"rank0.* is damaged or cut off"):
        traces.merge(tmp_path, 1, tmp_path / "merged.json.gz")


def with_a_slow_head(out):
    from unittest import mock

    from revpipe.models.vit import PooledHead

    forward = PooledHead.forward
    with mock.patch.object(PooledHead, "forward", lambda *arguments: time.sleep(0.2) or forward(*arguments)):
        run_here(
            out=out, exp_mode="profiling", measure="trace", warmup_steps=0, **{**TINY, "num_microbatches": 1}
        )


def test_a_real_trace_shows_one_ranks_delay_as_the_others_idle_time(ranks, tmp_path):
    ranks(2).run(with_a_slow_head, tmp_path)
    first, second = map(traces.breakdown, traces.spans(tmp_path / "traces", 2))
    assert second["forward"] >= 0.2
    assert first["idle"] >= 0.9 * second["forward"]
