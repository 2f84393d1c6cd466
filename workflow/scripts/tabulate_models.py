"""The models that were trained, and the ImageNet sizes, with parameters counted from the modules."""

from collections.abc import Iterator

import pandas as pd
import torch

from paper import artifacts
from paper.formats import number
from revpipe import models


def rows(tables: dict[str, pd.DataFrame]) -> Iterator[dict[str, str]]:
    found = (
        tables["training"]
        .drop_duplicates(["model", "dataset", "depth", "width", "heads", "parameters"])
        .to_dict("records")
    )
    for name in (f"{kind}-{size}" for size in "sbl" for kind in ("revvit", "vit")):
        if not any(row["model"] == name and row["dataset"] == "imagenet" for row in found):
            with torch.device("meta"):
                count = sum(parameter.numel() for parameter in models.build(name).parameters())
            found.append(
                {
                    **vars(models.architecture(name)),
                    "model": name,
                    "dataset": "imagenet (not trained)",
                    "parameters": count,
                }
            )
    for row in found:
        sizes = {
            "Blocks": row["depth"],
            "Width": row["width"],
            "Heads": row["heads"],
            "Parameters": row["parameters"],
        }
        yield {
            "Model": row["model"],
            "Data": row["dataset"],
            **{key: number(value, ",.0f") for key, value in sizes.items()},
        }


if __name__ == "__main__":
    artifacts.tabulate(rows)
