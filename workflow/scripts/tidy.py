"""Gathers run folders into the tidy table that the output's name picks. results/README.md describes each."""

import argparse
import json
import sys
from pathlib import Path

import pandas as pd

from paper import bubbles, projections, rehearsal, replays, tidy
from revpipe import results
from revpipe.errors import RevpipeError
from revpipe.files import write_atomically

OF_EACH_RUN = {
    **dict.fromkeys(("throughput", "memory", "memory_ranks", "scaling", "frontier"), tidy.profile),
    "context": tidy.context,
    "bubble": bubbles.runs,
    "levels": tidy.levels,
    "level_passes": tidy.level_passes,
    "bandwidth": tidy.bandwidth,
    "passes": replays.passes,
    "breakdown": replays.breakdown,
    "training": tidy.training,
    "curves": tidy.curves,
    "errors": tidy.errors,
    "sample_errors": tidy.sample_errors,
    "runs": tidy.runs,
    "site": rehearsal.site,
}
OF_ALL_RUNS = {
    "simulated": projections.simulated,
    "projected": projections.projected,
    "bubble_simulated": bubbles.simulated,
    "cost": rehearsal.cost,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, fromfile_prefix_chars="@")
    parser.add_argument("out", type=Path)
    parser.add_argument(
        "runs",
        type=json.loads,
        nargs="+",
        help="each as JSON: folder, group, method, series, swept; or @FILE",
    )
    parser.add_argument("--settings", type=json.loads, help="as JSON, for the simulated tables and cost")
    given = parser.parse_args()
    name, found = given.out.stem, [tidy.Result.of(**run) for run in given.runs]
    if name in OF_ALL_RUNS:
        rows = list(OF_ALL_RUNS[name](found, given.settings))
    else:
        rows = [row for result in found for row in OF_EACH_RUN[name](result)]
    frame = (
        pd.DataFrame(rows) if rows else pd.DataFrame(columns=["run", "group", "method", "swept", "hardware"])
    )
    frame.insert(0, "format_version", results.FORMAT_VERSION)
    write_atomically(given.out, results.as_text(frame).to_csv(index=False, float_format="%.10g"))


if __name__ == "__main__":
    try:
        main()
    except RevpipeError as error:
        sys.exit(f"revpipe: error: {error}")
