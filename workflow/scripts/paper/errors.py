"""What the two error figures share."""

from typing import Any

import numpy as np
import pandas as pd

from paper import style


def stream_look(stream: str) -> dict[str, Any]:
    colour, marker = style.STREAMS[stream]
    # The exact stream lies on the zero line, often with fp64, so it is drawn larger.
    return {
        "color": colour,
        "marker": marker,
        **({"ms": 5, "lw": 2.2} if stream == "exact" else {"ms": 2.5, "lw": 1}),
    }


def states(errors: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """The shallowest and the deepest model at initialisation, and the trained one at its last step."""
    trained = errors[errors["trained"]]
    fresh = errors[~errors["run"].isin(trained["run"])]
    depths = sorted({fresh["depth"].min(), fresh["depth"].max()}) if len(fresh) else []
    found = [(f"{depth} blocks at initialisation", fresh[fresh["depth"] == depth]) for depth in depths]
    if len(trained):
        last = trained[trained["step"] == trained["step"].max()]
        found.append((f"{last['depth'].iloc[0]} blocks, trained", last))
    return found


def by_layer(panels: np.ndarray, errors: pd.DataFrame, measure: str) -> None:
    layers = errors[errors["name"] != "all"].dropna(subset=measure)
    for row, (title, state) in zip(panels, states(layers), strict=True):
        for axes, precision in zip(row, errors["precision"].unique(), strict=True):
            for stream in style.STREAMS:
                own = state[(state["precision"] == precision) & (state["stream"] == stream)]
                if len(own):
                    look = stream_look(stream)
                    axes.plot(
                        own["layer"],
                        own[measure],
                        markevery=max(len(own) // 8, 1),
                        label=f"{stream} stream",
                        **look,
                    )
            axes.set(title=f"{title}, {precision} compute", xlabel="layer (two a block)")
            axes.xaxis.get_major_locator().set_params(integer=True)
    style.log_with_zero(panels[0, 0], layers[measure])
