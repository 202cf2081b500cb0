"""What the pictures of an inspection share."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

Places = Mapping[str, Iterable[tuple[int, int]]]
# A value for each layer and head. None is left blank.
Grid = Mapping[tuple[int, int], float | None]

THRESHOLD: dict[str, Any] = {"color": "grey", "linestyle": "--", "linewidth": 1}


@dataclass(frozen=True)
class Picture:
    """Without a figure, the caption says what the file lacks."""

    title: str
    caption: str
    figure: Figure | None = None
    # Users' names are set by the browser, which has every script and reads no TeX.
    legend: dict[str, str] = field(default_factory=dict)


def panels(rows: int = 1, columns: int = 1, size: tuple[float, float] = (7, 3.4)) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=size, layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def whole_numbers(*axes: Any) -> None:
    for axis in axes:
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))


def as_array(grid: Grid) -> tuple[list[int], np.ndarray]:
    """The layers, rising, and the values `[L, H]` with NaN for None."""
    layers, heads = (sorted(set(each)) for each in zip(*grid, strict=True))
    return layers, np.array([[grid[layer, head] for head in heads] for layer in layers], dtype=float)


def heat_maps(grids: Mapping[str, Grid], label: str, marked: Places, top: float | None = None) -> Figure:
    """One map for each channel, with layers across. The places of `marked` get a cross; `top` ends a shared scale."""
    heads = 1 + max(head for grid in grids.values() for _, head in grid)
    figure, axes = panels(len(grids), size=(9, len(grids) * (1.2 + min(0.14 * heads, 2.5))))
    for axis, (name, grid) in zip(axes, grids.items(), strict=True):
        layers, values = as_array(grid)
        colours = colormaps["viridis"].with_extremes(bad="#e6eaef")
        image = axis.imshow(values.T, aspect="auto", cmap=colours, interpolation="nearest")
        if not np.isnan(values).all():
            low, high = (0, top) if top else (np.nanmin(values), np.nanmax(values))
            image.set_clim((low, high) if low < high else (min(low, 0), max(high, 1)))
            bar = figure.colorbar(image, label=label, aspect=8, pad=0.015)
            if label == "rank":
                whole_numbers(bar.ax.yaxis)
        for layer, head in marked[name]:
            axis.plot(layers.index(layer), head, "X", color="red", markeredgecolor="white", markersize=9)
        axis.set(title=name.capitalize(), xlabel="layer", ylabel="KV head")
        whole_numbers(axis.xaxis, axis.yaxis)
        names = dict(enumerate(map(str, layers)))
        axis.xaxis.set_major_formatter(FuncFormatter(lambda place, _, names=names: names.get(place, "")))
    return figure
