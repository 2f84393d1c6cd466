"""Throughput and memory of each method on one model and batch."""

from collections.abc import Iterator

import pandas as pd

from paper import artifacts, comparisons, speeds, style
from paper.formats import number
from revpipe.measure import intervals


def rows(tables: dict[str, pd.DataFrame]) -> Iterator[dict[str, str]]:
    for label, runs in comparisons.contests(tables["frontier"]):
        fastest = next(runs.sort_values("rate", ascending=False).itertuples())
        matches = {
            match.ours.run: match.ratio for own in comparisons.within_budgets(runs).values() for match in own
        }
        for run, cells in style.described(runs, label):
            yield cells | {
                "Activations (MiB)": number(run.peak_activation_bytes / style.MIB, ".1f"),
                "Total (MiB)": number(run.need / style.MIB if run.state_bytes > 0 else None, ".1f"),
                "Samples/s (95% interval)": f"{speeds.rate(run):.1f}",
                "Of the fastest": f"{speeds.speed_ratio(run, fastest):.2f}",
                "Over the best peer in budget": f"{matches.get(run.run, intervals.Estimate()):.2f}",
                "Status": "more ranks than cores" if run.oversubscribed else run.status,
            }


if __name__ == "__main__":
    artifacts.tabulate(rows)
