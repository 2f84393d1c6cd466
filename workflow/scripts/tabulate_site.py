"""What a rehearsal found of the site: the GPUs, the kernels, NCCL's transports, the links and the loaders."""

from collections.abc import Iterator

import pandas as pd

from paper import artifacts
from paper.formats import number


def rows(tables: dict[str, pd.DataFrame]) -> Iterator[dict[str, str]]:
    checks = tables["site"]
    first = checks.iloc[0]
    transports = first["transports"] if pd.notna(first["transports"]) else "none, since NCCL was not used"
    found = {
        "GPUs": f"{first['gpus']} × {first['hardware']}" if first["gpus"] else f"none; {first['hardware']}",
        "Ranks and nodes": f"{first['ranks']} on {first['nodes']}",
        "Stream kernels": ", ".join(checks["kernels"].dropna().unique()) or "not recorded",
        "NCCL's transports": transports + " (Socket is TCP, and slow)" * ("Socket" in transports),
        "Slowest link (GB/s)": number(checks["slowest_link"].median() / 1e9, ".2f"),
        "Fastest link (GB/s)": number(checks["fastest_link"].median() / 1e9, ".2f"),
    }
    for check in checks.itertuples():
        loader = f"Loader of {check.run}: {check.dataset}, {check.workers} workers (samples/s)"
        found[loader] = number(check.loader_samples_per_second, ",.0f")
    yield from ({"Item": item, "Value": value} for item, value in found.items())


if __name__ == "__main__":
    artifacts.tabulate(rows)
