"""How wrong is the whole gradient? Against depth, or for trained weights against the training step."""

import pandas as pd
from matplotlib.figure import SubFigure

from paper import artifacts, errors


def draw(figure: SubFigure, tables: dict[str, pd.DataFrame]) -> None:
    views = [
        (label, *(("step", "training step") if rows["trained"].any() else ("depth", "blocks")), rows)
        for label, rows in errors.cases(tables["errors"].query("name == 'all'"))
    ]
    errors.draw_grid(figure, views, "gradient_error", "gradient's relative error")


if __name__ == "__main__":
    artifacts.plot(draw, errors.size)
