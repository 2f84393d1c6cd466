"""The hardware and software that made the runs."""

from collections.abc import Iterator

import pandas as pd

from paper import artifacts

_ITEMS = {
    "hardware": "Hardware",
    "cores": "Cores a job",
    "ranks": "Ranks",
    "nodes": "Nodes",
    "backend": "Backend",
    "kernels": "Stream kernels",
    "python": "Python",
    "torch": "PyTorch",
    "revpipe": "revpipe",
    "revision": "Revision",
    "source_sha256": "Source digest",
    "image_digest": "Container digest",
}


def rows(tables: dict[str, pd.DataFrame]) -> Iterator[dict[str, str]]:
    runs = tables["runs"]
    for column, item in _ITEMS.items():
        values = sorted(runs[column].dropna().unique())
        digest = column in ("revision", "source_sha256", "image_digest")
        shown = (
            value.removeprefix("sha256:")[:12] + "-dirty" * value.endswith("-dirty") if digest else str(value)
            for value in values
        )
        yield {"Item": item, "Value": ", ".join(shown) or ("not recorded" if column == "kernels" else "none")}
    yield {
        "Item": "Runs",
        "Value": f"{len(runs)}, of which {(runs['status'] != 'finished').sum()} ran out of memory",
    }
    yield {
        "Item": "Dates",
        "Value": " to ".join(sorted({runs["started"].min()[:10], runs["started"].max()[:10]})),
    }


if __name__ == "__main__":
    artifacts.tabulate(rows)
