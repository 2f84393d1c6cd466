"""A contest's scores as Markdown."""

from dataclasses import dataclass, field
from statistics import median
from typing import Any

from revpipe.experiments.bench.setups import BASELINES
from revpipe.experiments.markdown import table
from revpipe.measure.intervals import paired_ratio

_MIB = 2**20
SHARED_CORES = "Ranks shared cores or GPUs, so these times are not throughput."


@dataclass
class Score:
    seconds: list[float] = field(default_factory=list)  # of each round
    peak_bytes: int = 0  # of the fullest rank, by the allocator
    rss_bytes: int | None = None
    bytes_sent: int | None = None
    oversubscribed: bool = False


def _rival(name: str, scores: dict[str, Score]) -> str | None:
    """Return the peer that a contestant of ours is there to be compared with."""
    peers = [other for other, score in scores.items() if score.seconds and not other.startswith("revpipe")]
    if not peers or (name in peers and not name.endswith(("offloaded", "nested"))):
        return None
    return BASELINES["store" not in name] if BASELINES[1] in peers else peers[0]


def _row(name: str, scores: dict[str, Score]) -> dict[str, str]:
    score, rival = scores[name], _rival(name, scores)
    return {
        "Contestant": name,
        "s a step": f"{median(score.seconds):.3g}" if score.seconds else "",
        "Against": rival or "",
        "Speed (95% interval)": f"{paired_ratio(scores[rival].seconds, score.seconds):.3f}" if rival else "",
        "Peak MiB": f"{score.peak_bytes / _MIB:.1f}",
        "RSS MiB": f"{score.rss_bytes / _MIB:.1f}" if score.rss_bytes else "",
        "MiB sent": f"{score.bytes_sent / _MIB:.0f}" if score.bytes_sent else "",
    }


def report(name: str, scores: dict[str, Score], record: dict[str, Any]) -> str:
    settings, ranks = record["settings"], record["ranks"]
    sizes = (
        "{depth} blocks of width {width}, {num_microbatches} microbatches of {microbatch_size} × {context} "
        "tokens, {precision}"
    )
    lines = [
        f"### {name}",
        "",
        f"{sizes.format_map(settings)}{', compiled' if settings['compile'] else ''}; "
        f"{len(ranks)} × {ranks[0]['device_name']}, torch {record['packages']['torch']}.",
        "",
        *table([_row(contestant, scores) for contestant in scores]),
    ]
    if any(score.oversubscribed for score in scores.values()):
        lines += ["", SHARED_CORES]
    return "\n".join(lines) + "\n"
