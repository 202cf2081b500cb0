"""The files of a finished run, with the HTML report."""

import json
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from steering.io.files import replacing
from steering.reports.pages import figure_uri, render_page

from . import tables
from .emotion_report import pictures
from .results import BASELINE, FILE, Cell, Results
from .store import locked

_TEMPLATE = Path(__file__).parent / "templates" / "report.html"
_EXAMPLES, _EXCERPT = 3, 400


def write_run(folder: Path, results: Results, cells: list[Cell]) -> None:
    docs = {(cell.task.name, doc["id"]): doc for cell in cells for doc in cell.docs}
    prompts = [
        {"task": task} | {name: doc[name] for name in ("id", "prompt", "spans", "target")}
        for (task, _), doc in docs.items()
    ]
    samples = [{"task": cell.task.name, "method": cell.method} | sample for cell in cells for sample in cell.samples]
    texts = {
        FILE: json.dumps(results, indent=1, allow_nan=False) + "\n",
        "prompts.jsonl": _json_lines(prompts),
        "samples.jsonl": _json_lines(samples),
        "results.md": tables.as_markdown(tables.results_sections(results)),
        "report.html": results_page(results, prompts, samples),
    }
    for cell in cells:
        if heads := cell.settings["inputs"].get("heads"):
            texts[f"heads-{cell.task.name}-{cell.method.replace(':', '-')}.json"] = json.dumps(heads) + "\n"
    # The files of a folder belong to one run: none is replaced before all are written, or by two runs at once.
    with locked(folder / FILE), ExitStack() as written:
        for name, text in texts.items():
            scratch = written.enter_context(replacing(folder / name))
            scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def _json_lines(records: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


def results_page(results: Results, prompts: list[dict[str, Any]], samples: list[dict[str, Any]]) -> str:
    sections = []
    for name, task in results["tasks"].items():
        rows = [row for row in results["rows"] if row["task"] == name]
        by_position = [row for row in rows if tables.position(row) is not None]
        metrics = list(dict.fromkeys(row["metric"] for row in rows if row not in by_position))
        docs = {prompt["id"]: prompt for prompt in prompts if prompt["task"] == name}
        own = [sample for sample in samples if sample["task"] == name]
        sections.append(
            task
            | {"name": name, "metrics": metrics, "settings": results["settings"][name]}
            | {"rows": {(row["method"], row["metric"]): row for row in rows}}
            | {"curve": figure_uri(_curve(by_position)) if by_position else None}
            | {"pictures": pictures(results, name, own)}
            | {"flips": _flips(docs, own, metrics[0]) if metrics else {}}
        )
    return render_page(_TEMPLATE, results=results, sections=sections, tables=tables, baseline=BASELINE)


def _curve(rows: list[tables.Row]) -> Figure:
    figure = Figure(figsize=(7, 3))
    axes, methods = figure.subplots(), list(dict.fromkeys(row["method"] for row in rows))
    positions = sorted({tables.position(row) or 0 for row in rows})
    step = max(1, positions[-1] - positions[0]) / 100  # Sideways, so that equal values do not hide each other.
    for index, method in enumerate(methods):
        own = [row for row in rows if row["method"] == method]
        at = [(tables.position(row) or 0) + step * (index - (len(methods) - 1) / 2) for row in own]
        style: dict[str, Any] = {"color": "black", "linestyle": "--"} if method == BASELINE else {}
        (line,) = axes.plot(at, [100 * row["value"] for row in own], marker="o", markersize=4, label=method, **style)
        low, high = ([100 * (row[edge] or 0) for row in own] for edge in ("low", "high"))
        axes.vlines(at, low, high, color=line.get_color(), alpha=0.25)
    axes.set(xlabel="Position of the gold passage", ylabel="Exact match (%)", xticks=positions)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def _flips(docs: dict[str, Any], samples: list[dict[str, Any]], metric: str) -> dict[str, list[dict[str, Any]]]:
    """For each method, the prompts on which it did better and worse than the baseline, largest change first."""
    scored = [sample for sample in samples if metric in sample["metrics"]]
    plain = {sample["id"]: sample for sample in scored if sample["method"] == BASELINE}
    flips: dict[str, list[dict[str, Any]]] = {}
    for method in dict.fromkeys(sample["method"] for sample in scored if plain and sample["method"] != BASELINE):
        pairs = [(plain[one["id"]], one) for one in scored if one["method"] == method and one["id"] in plain]
        moves = [(new["metrics"][metric] - old["metrics"][metric], old, new) for old, new in pairs]
        moves.sort(key=lambda move: -abs(move[0]))
        flips[method] = []
        for way, sign in (("better", 1), ("worse", -1)):
            moved = [(old, new) for change, old, new in moves if change * sign > 0]
            shown = [_excerpt(docs[new["id"]]) | {"old": old, "new": new} for old, new in moved[:_EXAMPLES]]
            flips[method].append({"way": way, "count": len(moved), "examples": shown})
    return flips


def _excerpt(doc: dict[str, Any]) -> dict[str, str]:
    def clipped(text: str) -> str:
        return text if len(text) <= _EXCERPT else f"{text[: _EXCERPT // 2]} … {text[-_EXCERPT // 2 :]}"

    text, (start, end) = doc["prompt"], doc["spans"][0] if doc["spans"] else (0, 0)
    parts = {"before": text[:start], "span": text[start:end], "after": text[end:], "target": doc["target"]}
    return {name: clipped(part) for name, part in parts.items()}
