"""The last lines of `make`: the verdicts on each claim, and where the figures are."""

import csv
from collections import Counter, defaultdict
from pathlib import Path

FIGURES = Path("figures")


def verdicts(claims: Path) -> list[str]:
    """A line for each claim. One with several rows in the table counts their verdicts."""
    found: dict[str, Counter[str]] = defaultdict(Counter)
    with claims.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            found[row["Claim"]][row["Verdict"]] += 1
    lines = []
    for claim, counts in found.items():
        parts = (f"{verdict} ({n} of {counts.total()})" for verdict, n in counts.items())
        lines.append(f"  {claim:32}{'; '.join(parts)}")
    return lines


def main() -> None:
    if (claims := FIGURES / "claims.csv").exists():
        print(f"\nThe claims, whose values are in {claims.with_suffix('.md')}:", *verdicts(claims), sep="\n")
    figures, tables = (len(list(FIGURES.glob(f"*.{kind}"))) for kind in ("pdf", "tex"))
    print(f"\n{figures} figures and {tables} tables are in {FIGURES}/.")
    print("The runs and their logs are in results/, and Snakemake's own log is in .snakemake/log/.")


if __name__ == "__main__":
    main()
