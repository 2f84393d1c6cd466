"""The check's results as a Markdown page."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from revpipe.experiments.markdown import table
from revpipe.gpu_check.cases import BASELINE, Case, Result

Answer = tuple[Case, Result]
_HEADINGS = {"machine": "The machine", "bits": "Bits", "memory": "Memory", "speed": "Speed"}
_SIZES = (
    "A GPT of {depth} blocks of width {width} in bf16, on {num_microbatches} microbatches of "
    "{microbatch_size} × {context} tokens. A step includes AdamW, and the time is the median of {steps}."
)
_COLUMNS = (
    "The total adds weights, gradients and the optimizer's state. Both peaks are those of the fullest rank. "
    "The host's share is the time of the same step on a tiny model; near 100%, the GPU waits for Python."
)


def place(case: Case) -> str:
    return "one GPU" if case.ranks == 1 else f"{case.ranks} GPUs over NCCL"


def tally(results: Sequence[Result]) -> str:
    return ", ".join(f"{n} {verdict}" for verdict, n in Counter(own.verdict for own in results).items())


def page(devices: str, shrunk: bool, answers: Sequence[Answer], seconds: float) -> str:
    lines = ["# revpipe's GPU check", "", f"Devices: {devices}.", ""]
    lines += [f"Cases: {tally([result for _, result in answers])}, in {seconds:.0f} seconds.", ""]
    if shrunk:
        lines += ["The models were shrunk, so the figures say nothing about speed or real peaks.", ""]
    for (question, _), group in groupby(answers, lambda answer: (answer[0].question, answer[0].ranks)):
        own = list(group)
        lines += [f"## {_HEADINGS[question]}, on {place(own[0][0])}", ""]
        lines += _speeds(own) if question == "speed" else _verdicts(own)
        if question == "machine":
            lines += [f"- {name}: {_text(value)}" for name, value in own[0][1].figures.items()]
        lines.append("")
    for case, result in answers:
        if result.detail:
            indented = [f"    {line}" for line in result.detail.splitlines()]
            lines += [f"## Why this failed on {place(case)}: {case.title}", "", *indented, ""]
    return "\n".join(lines)


def _text(value: object) -> str:
    """An error's message stays text in a table's cell."""
    return re.sub(r"([\\`*\[\]<>|&$~])", r"\\\1", " ".join(str(value).split()))


def _verdicts(answers: Sequence[Answer]) -> list[str]:
    rows = [{"Case": c.title, "Verdict": r.verdict, "Finding": _text(r.finding)} for c, r in answers]
    return [*table(rows), ""]


def _speeds(answers: Sequence[Answer]) -> list[str]:
    timed = {case.title: result.figures for case, result in answers if "seconds" in result.figures}
    if not timed:
        return _verdicts(answers)
    baseline = timed.get(BASELINE, {}).get("seconds")
    rows = [
        {
            "Contestant": title,
            "s a step": f"{own['seconds']:.3g}",
            f"Speed, against {BASELINE}": f"{baseline / own['seconds']:.2f}" if baseline else "",
            "Activations, GiB": f"{own['peak_bytes'] / 2**30:.3g}",
            "Total, GiB": f"{own['total_bytes'] / 2**30:.3g}",
            "Share of the GPU's memory": f"{own['total_bytes'] / own['memory_bytes']:.0%}",
            "Host's share": f"{own['host_seconds'] / own['seconds']:.0%}",
        }
        for title, own in timed.items()
    ]
    sizes = _SIZES.format_map(next(iter(timed.values()))["sizes"])
    others = [answer for answer in answers if answer[0].title not in timed]
    return [sizes, "", *table(rows), "", _COLUMNS, "", *(_verdicts(others) if others else [])]
