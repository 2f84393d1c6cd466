"""Reads the profiler's traces, without torch.

Idle time comes from revpipe's own spans, because the profiler does not see gloo's transfers. On a GPU,
a pass lasts from its first kernel to its last, and the time between passes counts as idle.
"""

import gc
import gzip
import json
import re
import zlib
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from revpipe.errors import ConfigError
from revpipe.files import write_atomically

PARTS = ("forward", "rebuild", "backward", "transfer", "idle", "other")
_PASSES = {"forward": "forward", "backward": "backward", "weights": "backward"}


class Span(NamedTuple):
    kind: str  # step, forward, backward, weights, rebuild, transfer or wait
    label: str  # of a pass, such as 0F3
    start: float  # seconds on the common clock, from the earliest step's start
    end: float


def trace_name(rank: int) -> str:
    return f"rank{rank}.0.pt.trace.json.gz"


@contextmanager
def _uncollected() -> Iterator[None]:
    """A trace is millions of objects without a cycle, which the collector would search again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _read(file: Path) -> dict[str, Any]:
    """Return the trace with its starts in whole nanoseconds of rank 0's clock, so that spans nest."""
    try:
        trace = json.loads(gzip.decompress(file.read_bytes()))
        events = trace["traceEvents"]
    except FileNotFoundError:
        raise ConfigError(f"the trace {file} is missing") from None
    except (OSError, EOFError, zlib.error, ValueError, KeyError, TypeError):
        raise ConfigError(f"the trace {file} is damaged or cut off") from None
    shift = trace.get("baseTimeNanoseconds", 0) - trace.get("revpipeClockOffsetNs", 0)
    for event in events:
        if "ts" in event:
            event["ts"] = round(float(event["ts"]) * 1e3) + shift
    return trace


class _Kernel(NamedTuple):
    launched: int  # nanoseconds, like the other two
    start: int
    end: int


def _kernels(events: list[dict[str, Any]]) -> list[_Kernel]:
    """Return the kernels in the order of their launch, without NCCL's, which mostly wait for another rank."""
    calls = (e for e in events if e.get("cat") in ("cuda_runtime", "cuda_driver"))
    launched = {
        call["args"]["correlation"]: call["ts"] for call in calls if "correlation" in call.get("args", ())
    }
    return sorted(
        _Kernel(launched[e["args"]["correlation"]], e["ts"], e["ts"] + round(e["dur"] * 1e3))
        for e in events
        if e.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")
        and e["args"].get("correlation") in launched
        and not re.search("[nr]ccl", e["name"])
    )


def _on_device(ours: list[dict[str, Any]], kernels: list[_Kernel]) -> Iterator[dict[str, Any]]:
    """Move each span to the kernels that any thread launched during it.

    The profiler's own spans on the device go by thread, and so miss what autograd's thread launches.
    """
    launches = [kernel.launched for kernel in kernels]
    for event in ours:
        start, end = event["ts"], event["ts"] + round(event["dur"] * 1e3)
        own = kernels[bisect_left(launches, start) : bisect_left(launches, end)]
        if event["name"] == "revpipe.step":
            end = max([end, *(kernel.end for kernel in own)])
        elif own and event["name"] not in ("revpipe.wait", "revpipe.transfer"):
            start, end = min(kernel.start for kernel in own), max(kernel.end for kernel in own)
        else:
            continue
        yield {**event, "ts": start, "dur": (end - start) / 1e3}


@_uncollected()
def spans(folder: Path, ranks: int) -> list[list[Span]]:
    """Return each rank's spans, in order of their start."""
    found = []
    for rank in range(ranks):
        file = folder / trace_name(rank)
        events = [e for e in _read(file)["traceEvents"] if e.get("ph") == "X"]
        ours = [e for e in events if e.get("cat") == "user_annotation" and e["name"].startswith("revpipe.")]
        ours = [event for event in ours if not event["name"].startswith("revpipe.messages")]  # no spans
        if kernels := _kernels(events):
            ours = list(_on_device(ours, kernels))
        if not any(event["name"] == "revpipe.step" for event in ours):
            raise ConfigError(f"the trace {file} holds no step")
        found.append(ours)
    origin = min(event["ts"] for ours in found for event in ours)

    def span(event: dict[str, Any]) -> Span:
        kind, _, label = event["name"].removeprefix("revpipe.").partition(" ")
        start = (event["ts"] - origin) / 1e9
        return Span(kind, label, start, start + event["dur"] / 1e6)

    return [sorted(map(span, ours), key=lambda s: (s.start, -s.end)) for ours in found]


def passes(own: Sequence[Span]) -> list[Span]:
    """Return one rank's passes in a step.

    A backward that paused for its gradient is given without the pause.
    """
    joined: dict[str, Span] = {}
    for span in (span for span in own if span.label):
        begun = joined.pop(span.label, None)
        joined[span.label] = span._replace(start=span.start - (begun.end - begun.start)) if begun else span
    return list(joined.values())


def breakdown(own: Sequence[Span]) -> dict[str, float]:
    """Return one rank's mean seconds a step in each of PARTS. A span's time is not its parent's too."""
    on_host = any(span.kind == "wait" for span in own) or not any(span.kind in _PASSES for span in own)
    parts = {**_PASSES, "rebuild": "rebuild", "transfer": "transfer", "wait": "idle"}
    parts["step"] = "other" if on_host else "idle"
    totals = dict.fromkeys(PARTS, 0.0)
    open_spans: list[Span] = []
    for span in (span for span in own if span.kind in parts):
        open_spans = [outer for outer in open_spans if outer.end > span.start]
        if span.kind == "step" or open_spans:
            totals[parts[span.kind]] += span.end - span.start
            if open_spans:
                totals[parts[open_spans[-1].kind]] -= span.end - span.start
            open_spans.append(span)
    steps = sum(span.kind == "step" for span in own)
    return {part: total / steps for part, total in totals.items()}


@_uncollected()
def merge(folder: Path, ranks: int, out: Path) -> None:
    """Write one trace for Perfetto, with a process for each rank and device, on one clock."""
    merged: list[dict[str, Any]] = []
    for rank in range(ranks):
        events = _read(folder / trace_name(rank))["traceEvents"]
        own = [e for e in events if e.get("ph") in ("X", "s", "f") and e.get("cat") != "Trace"]
        # These outlast the calls that start them, and Perfetto takes only spans that nest.
        own = [e for e in own if e.get("name") not in ("gloo:send", "gloo:recv")]
        processes = {
            pid: 16 * rank + i for i, pid in enumerate(dict.fromkeys(e["pid"] for e in own), start=1)
        }
        for index, pid in enumerate(processes.values()):
            name = f"rank {rank}" + (f" ({index})" if index else "")
            merged.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}})
        for event in own:
            event["pid"] = processes[event["pid"]]
            if "id" in event:  # flow arrows are numbered within a rank
                event["id"] = int(re.sub(r"\D", "", str(event["id"])) or 0) * ranks + rank
        merged += own
    origin = min(event["ts"] for event in merged if "ts" in event)
    for event in merged:
        if "ts" in event:
            event["ts"] = (event["ts"] - origin) / 1e3
    write_atomically(out, gzip.compress(json.dumps({"traceEvents": merged}).encode(), compresslevel=3))
