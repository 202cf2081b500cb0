"""The pictures of the emotion task: curves over α, and where each target's steering goes."""

from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from steering.reports.pages import figure_uri

from .emotion_methods import CcsMethod
from .emotions import WORDS, GoEmotions, word_shares
from .results import BASELINE, Results
from .tables import Row

_AXES = {
    "target_share": "Target's share (%)",
    "others_probability": "Probability of the other five (%)",
    "log_perplexity": "Perplexity per word",
}
Curves = dict[str, dict[float, str]]  # The methods that differ only in α, as their labels by α.


def pictures(results: Results, task: str, samples: list[dict[str, Any]]) -> list[tuple[str, str]]:
    """Each with its caption."""
    if task != GoEmotions.name:
        return []
    curves: Curves = defaultdict(dict)
    for label, settings in results["settings"][task].items():
        name = ":".join(part for part in label.split(":") if not part.startswith("alpha="))
        curves[name][settings["values"].get("alpha", 0.0)] = label
    rows = {(row["method"], row["metric"]): row for row in results["rows"] if row["task"] == task}
    usual = [each[min(each, key=lambda alpha: abs(alpha - CcsMethod.defaults["alpha"]))] for each in curves.values()]
    return [
        ("What steering does as α grows, with 95% intervals.", figure_uri(_over_alpha(curves, rows))),
        ("The mean share of each word in percent, for each target.", figure_uri(_by_target(usual, samples))),
    ]


def _over_alpha(curves: Curves, rows: dict[tuple[str, str], Row]) -> Figure:
    metrics = [metric for metric in _AXES if any(metric == name for _, name in rows)]
    figure = Figure(figsize=(3.7 * len(metrics), 3.3), layout="constrained")
    for axes, metric in zip(figure.subplots(1, len(metrics)), metrics, strict=True):
        for name, labels in curves.items():
            alphas = sorted(labels)
            own = [rows[labels[alpha], metric] for alpha in alphas]
            edges = np.array([[row[edge] for row in own] for edge in ("value", "low", "high")], dtype=float)
            value, low, high = 100 * edges if own[0]["share"] else np.exp(edges)
            if name == BASELINE:
                axes.axhline(value[0], color="black", linestyle="--", linewidth=1, label=name)
            else:
                (line,) = axes.plot(alphas, value, marker="o", markersize=4, label=name)
                axes.vlines(alphas, low, high, color=line.get_color(), alpha=0.25)
        axes.set(xlabel="α", ylabel=_AXES[metric], yscale="linear" if own[0]["share"] else "log")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), frameon=False, loc="outside upper center", ncols=4)
    return figure


def _by_target(labels: list[str], samples: list[dict[str, Any]]) -> Figure:
    columns = min(4, len(labels))
    lines = -(-len(labels) // columns)
    figure = Figure(figsize=(0.8 + 2.6 * columns, 3.4 * lines), layout="constrained")
    for place, label in enumerate(labels):
        shares = defaultdict(list)
        for sample in samples:
            if sample["method"] == label and "target_share" in sample["metrics"]:
                shares[sample["id"].rpartition("-")[2]].append(list(word_shares(sample["responses"]).values()))
        means = 100 * np.array([np.mean(shares[target], axis=0) for target in WORDS])
        axes = figure.add_subplot(lines, columns, place + 1)
        axes.imshow(means, cmap="Blues", vmin=0, vmax=100)
        for (y, x), mean in np.ndenumerate(means):
            axes.text(x, y, f"{mean:.0f}", ha="center", va="center", color="white" if mean > 55 else "black", size=9)
        axes.set_title(label, size=10)
        axes.set_xticks(range(len(WORDS)), WORDS.values(), rotation=45, ha="right")
        axes.set_yticks(range(len(WORDS)), [f"toward {target}" * (place % columns == 0) for target in WORDS])
    return figure
