"""How far is each rebuilt input from the true one? A column for each case, a row for each precision."""

import pandas as pd
from matplotlib.figure import SubFigure

from paper import artifacts, errors


def draw(figure: SubFigure, tables: dict[str, pd.DataFrame]) -> None:
    views = []
    for label, rows in errors.cases(tables["errors"]):
        rows = rows[(rows["depth"] == rows["depth"].max()) & (rows["step"] == rows["step"].max())]
        branches = rows[rows["name"] != "all"].dropna(subset="activation_error")
        views.append((f"{label}: {rows['depth'].max()} blocks", "layer", "layer (two a block)", branches))
    errors.draw_grid(figure, views, "activation_error", "input's relative error")


if __name__ == "__main__":
    artifacts.plot(draw, errors.size)
