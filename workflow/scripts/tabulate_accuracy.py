"""Held-out scores: mean ± standard deviation over the seeds, and the gap to the ordinary model."""

import math
from collections.abc import Iterator

import pandas as pd

from paper import artifacts, comparisons, style, variants


def _spread(values: pd.Series, form: str) -> str:
    if values.isna().all():
        return "–"
    return format(values.mean(skipna=False), form) + (f" ± {values.std():{form}}" if len(values) > 1 else "")


def _behind(task: pd.DataFrame, method: str) -> str:
    score = "test_accuracy" if task["test_accuracy"].notna().any() else "test_loss"
    estimate, seeds = comparisons.against_ordinary(task, method, score)
    if method == "store" or math.isnan(estimate.value):
        return "–"
    return f"{estimate:.2%}" + " (one seed, so no interval)" * (seeds == 1)


def rows(tables: dict[str, pd.DataFrame]) -> Iterator[dict[str, str]]:
    for label, task in variants.by_group(tables["training"], ["seed"]):
        for method, own in style.by_method(task):
            runs = own.drop_duplicates(["seed", "test_loss"])  # without a twin, two methods are one run
            yield {
                "Settings": label,
                "Data": runs["dataset"].iloc[0],
                "Model": runs["model"].iloc[0],
                "Method": style.name(method),
                "Seeds": str(len(runs)),
                "Steps": f"{runs['steps'].iloc[0]:,}",
                "Test loss": _spread(runs["test_loss"], ".4f"),
                "Accuracy (%)": _spread(100 * runs["test_accuracy"], ".2f"),
                "Perplexity": _spread(runs["test_perplexity"], ".3f"),
                "Behind the ordinary model (95% interval)": _behind(task, method),
            }


if __name__ == "__main__":
    artifacts.tabulate(rows)
