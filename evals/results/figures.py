"""The pictures of a report: curves over positions and over α, and where each target's steering goes."""

from collections import defaultdict

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from steering.methods.ccs.method import VectorMethod

from ..tasks.goemotions import WORDS, GoEmotions, word_fractions
from .format import BASELINE, Results, Row, Sample
from .tables import position

_AXES = {
    "target_share": "Target's share (%)",
    "others_probability": "Probability of the other five (%)",
    "log_perplexity": "Perplexity per word",
}
Curves = dict[str, dict[float, str]]  # The methods that differ only in α, as their labels by α.


def figures(results: Results, task: str, samples: dict[str, list[Sample]]) -> dict[str, Figure]:
    """By caption. `samples` are the task's, by method."""
    rows = {(row.method, row.metric): row for row in results.rows if row.task == task}
    if placed := [row for row in rows.values() if position(row) is not None]:
        return {"Exact match by the position of the gold passage, for each method.": _over_positions(placed)}
    if task != GoEmotions.name:
        return {}
    curves: Curves = defaultdict(dict)
    for label, settings in results.settings[task].items():
        name = ":".join(part for part in label.split(":") if not part.startswith("alpha="))
        curves[name][settings.values.get("alpha", 0.0)] = label
    default = VectorMethod.Settings.model_fields["alpha"].default
    usual = [each[min(each, key=lambda alpha: abs(alpha - default))] for each in curves.values()]
    return {
        "What steering does as α grows, with 95% intervals.": _over_alpha(curves, rows),
        "The mean share of each word in percent, for each target.": _by_target(usual, samples),
    }


def _edges(rows: list[Row]) -> np.ndarray:
    """Values, lows and highs. A fraction is drawn in percent, and a logarithm as its power."""
    edges = np.array([(row.value, row.low, row.high) for row in rows], dtype=float).T
    return 100 * edges if rows[0].is_fraction else np.exp(edges)


def _curve(axes: Axes, name: str, at: list[float], rows: list[Row]) -> None:
    value, low, high = _edges(rows)
    colour, line = ("black", "--") if name == BASELINE else (None, "-")
    (drawn,) = axes.plot(at, value, color=colour, linestyle=line, marker="o", markersize=4, label=name)
    axes.vlines(at, low, high, color=drawn.get_color(), alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _over_positions(rows: list[Row]) -> Figure:
    figure = Figure(figsize=(7, 3))
    axes, methods = figure.subplots(), list(dict.fromkeys(row.method for row in rows))
    positions = sorted({position(row) or 0 for row in rows})
    step = max(1, positions[-1] - positions[0]) / 100  # Sideways, so that equal values do not hide each other.
    for index, method in enumerate(methods):
        at = [place + step * (index - (len(methods) - 1) / 2) for place in positions]
        _curve(axes, method, at, [row for row in rows if row.method == method])
    axes.set(xlabel="Position of the gold passage", ylabel="Exact match (%)", xticks=positions)
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def _over_alpha(curves: Curves, rows: dict[tuple[str, str], Row]) -> Figure:
    metrics = [metric for metric in _AXES if any(metric == name for _, name in rows)]
    figure = Figure(figsize=(3.7 * len(metrics), 3.3), layout="constrained")
    for axes, metric in zip(figure.subplots(1, len(metrics)), metrics, strict=True):
        for name, labels in curves.items():
            own = [rows[labels[alpha], metric] for alpha in sorted(labels)]
            if name == BASELINE:
                axes.axhline(_edges(own)[0, 0], color="black", linestyle="--", linewidth=1, label=name)
            else:
                _curve(axes, name, sorted(labels), own)
        axes.set(xlabel="α", ylabel=_AXES[metric], yscale="linear" if own[0].is_fraction else "log")
    figure.legend(*axes.get_legend_handles_labels(), frameon=False, loc="outside upper center", ncols=4)
    return figure


def _by_target(labels: list[str], samples: dict[str, list[Sample]]) -> Figure:
    columns = min(4, len(labels))
    lines = -(-len(labels) // columns)
    figure = Figure(figsize=(0.8 + 2.6 * columns, 3.4 * lines), layout="constrained")
    for place, label in enumerate(labels):
        fractions = defaultdict(list)
        for sample in samples[label]:
            if "target_share" in sample.metrics:
                fractions[sample.id.rpartition("-")[2]].append(list(word_fractions(sample.responses).values()))
        means = 100 * np.array([np.mean(fractions[target], axis=0) for target in WORDS])
        axes = figure.add_subplot(lines, columns, place + 1)
        axes.imshow(means, cmap="Blues", vmin=0, vmax=100)
        for (y, x), mean in np.ndenumerate(means):
            axes.text(x, y, f"{mean:.0f}", ha="center", va="center", color="white" if mean > 55 else "black", size=9)
        axes.set_title(label, size=10)
        axes.set_xticks(range(len(WORDS)), WORDS.values(), rotation=45, ha="right")
        axes.set_yticks(range(len(WORDS)), [f"toward {target}" * (place % columns == 0) for target in WORDS])
    return figure
