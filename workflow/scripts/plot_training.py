"""Does the reversible model learn as well? A row for each task and variant, and a line for each seed."""

import pandas as pd
from matplotlib.figure import SubFigure

from paper import artifacts, style, variants

_SCORES = ("test_accuracy", "test_perplexity")


def size(tables: dict[str, pd.DataFrame]) -> tuple[float, float]:
    return style.PAGE, 0.5 + 1.8 * len(list(variants.by_group(tables["curves"], ["seed"])))


def draw(figure: SubFigure, tables: dict[str, pd.DataFrame]) -> None:
    tasks = list(variants.by_group(tables["curves"], ["seed"]))
    for (left, right), (task, rows) in zip(figure.subplots(len(tasks), 2, squeeze=False), tasks, strict=True):
        score = next((name for name in _SCORES if rows[name].notna().any()), "test_loss")
        for method, own in style.by_method(rows):
            # These follow exact reversal closely or to the bit, so they are wider and lie beneath it.
            width = {"reversible-store": 3.0, "reverse-float": 1.8}.get(method, 0.7)
            look = style.look(method) | {"lw": width, "ms": 1.5 + 1.5 * width, "zorder": 5 - width}
            for _, run in own.groupby("run"):
                left.plot(run["step"], run["loss"], **look | {"marker": ""})
                scored = run.dropna(subset=score)
                right.plot(scored["step"], scored[score], **look)
        title = style.text(f"{task}: {rows['dataset'].iloc[0]}, {rows['seed'].nunique()} seed(s)")
        unit = "a byte" if rows["dataset"].iloc[0] == "text" else "a token"
        left.set(ylabel="training loss" + " (nats)" * (score in _SCORES), title=title, xlabel="step")
        name = score.replace("_", " ") + f" ({unit})" * (score == "test_perplexity")
        right.set(ylabel=name, title=title, xlabel="step")
    style.legend(figure)


if __name__ == "__main__":
    artifacts.plot(draw, size)
