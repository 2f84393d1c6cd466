"""Bytes that revpipe's ranks sent each other in one step, as counted by the transport."""

from collections.abc import Iterator

import pandas as pd

from paper import artifacts, comparisons, style
from paper.formats import number


def rows(tables: dict[str, pd.DataFrame]) -> Iterator[dict[str, str]]:
    table = tables["frontier"][tables["frontier"]["engine"] == "revpipe"]
    sent = table.groupby("run")["bytes_sent_per_step"].agg(total=lambda s: s.sum(min_count=1), most="max")
    for label, runs in comparisons.contests(table):
        runs = runs.join(sent, on="run")
        for run, cells in style.described(runs, label):
            yield cells | {
                "All ranks (MiB a step)": number(run.total / style.MIB, ".1f"),
                "Busiest rank": number(run.most / style.MIB, ".1f"),
                "Of the least": number(run.total / max(runs["total"].min(), 1), ".1f"),
            }


if __name__ == "__main__":
    artifacts.tabulate(rows)
