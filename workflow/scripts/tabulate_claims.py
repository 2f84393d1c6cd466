"""Each claim against the results, with the thresholds and tolerances of config.yaml."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import pandas as pd

from launches.schema import Claims, Tolerances
from paper import artifacts
from paper.claims import Finding, findings
from revpipe.measure.intervals import Estimate


class Claim(NamedTuple):
    text: str
    form: str
    at_least: bool = False


CLAIMS = {
    "memory_growth": Claim("Memory is flat", ".1%"),
    "rivals_growth": Claim("Other methods' memory grows", ".0%", at_least=True),
    "gradient_error": Claim("Gradients are exact", ".2g"),
    "accuracy_drop": Claim("Accuracy is kept", ".2%"),
    "language_loss_rise": Claim("Accuracy is kept", ".2%"),
    "throughput_share": Claim("The throughput cost is bounded", ".2f", at_least=True),
    "budget_speedup": Claim("Faster within a tight budget", ".2f", at_least=True),
    "context_gain": Claim("A longer context fits", ".2f", at_least=True),
    "context_speed": Claim("A longer context fits", ".2f", at_least=True),
    "bubble_speedup": Claim("The bubble is small", ".2f", at_least=True),
    "bound_share": Claim("The bubble is small", ".2f", at_least=True),
}


def verdict(finding: Finding, limit: float) -> str:
    """Held or not held only if the whole interval lies on one side of the limit."""
    value, *ends = finding.estimate
    if math.isnan(value):
        return "not measurable on this hardware" if finding.has_runs else "no runs to compare"
    if math.isnan(ends[0]):
        timed = finding.key not in ("accuracy_drop", "language_loss_rise")
        return f"inconclusive: {'no paired rounds' if timed else 'one seed'}, so no interval"
    sides = {end >= limit if CLAIMS[finding.key].at_least else end <= limit for end in ends}
    return "inconclusive" if len(sides) > 1 else "held" if True in sides else "not held"


def agreement(finding: Finding, other: Finding | None, limit: float, tolerance: float) -> str:
    ours, theirs = finding.estimate, other.estimate if other else Estimate()
    if other is None or math.isnan(ours.value) or math.isnan(theirs.value):
        return "nothing to compare"
    if {verdict(finding, limit), verdict(other, limit)} == {"held", "not held"}:
        return "differs"
    if ours.value == theirs.value or abs(ours.value - theirs.value) <= tolerance:
        return "agrees"
    return (
        "differs"
        if ours.low - theirs.high > tolerance or theirs.low - ours.high > tolerance
        else "inconclusive"
    )


def rows(
    tables: dict[str, pd.DataFrame],
    compared: dict[str, pd.DataFrame] | None = None,
    tolerances: dict[str, float] | None = None,
    **limits: Any,
) -> Iterator[dict[str, str]]:
    limits = Claims(**limits).model_dump()
    tolerances = Tolerances(**tolerances or {}).model_dump()
    others = {(other.measure, other.settings): other for other in findings(compared)} if compared else {}
    rehearsed = artifacts.is_rehearsal(tables["memory"]["scale"].iloc[0])
    for finding in findings(tables):
        claim, limit = CLAIMS[finding.key], limits[finding.key]
        row = {
            "Claim": claim.text,
            "Measure": finding.measure,
            "Settings": finding.settings,
            "Value (95% interval)": format(finding.estimate, claim.form),
            "Threshold": f"{'≥' if claim.at_least else '≤'} {limit:{claim.form}}",
            "Verdict": "not judged in a rehearsal" if rehearsed else verdict(finding, limit),
        }
        if compared:
            other, tolerance = others.get((finding.measure, finding.settings)), tolerances[finding.key]
            name = compared["memory"]["scale"].iloc[0]
            row |= {
                f"In {name}": format(other.estimate if other else Estimate(), claim.form),
                "Tolerance": f"± {tolerance:{claim.form}}",
                "Agreement": "not judged" if rehearsed else agreement(finding, other, limit, tolerance),
            }
        yield row


if __name__ == "__main__":
    artifacts.tabulate(rows, compares=True)
