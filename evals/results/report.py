"""The files of a finished run, with the HTML report."""

import json
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from steering.io.files import replacing
from steering.reports.pages import figure_uri, render_page
from steering.storage.cache import locked

from . import tables
from .build import Cell
from .figures import figures
from .format import BASELINE, FILE, Results

_TEMPLATE = Path(__file__).parent / "templates" / "report.html"
_EXAMPLES, _EXCERPT = 3, 400


def write_run(folder: Path, results: Results, cells: list[Cell]) -> None:
    docs = {(cell.task.name, doc["id"]): doc for cell in cells for doc in cell.docs}
    prompts = [
        {"task": task} | {name: doc[name] for name in ("id", "prompt", "spans", "target")}
        for (task, _), doc in docs.items()
    ]
    samples = [{"task": cell.task.name, "method": cell.method} | dict(one) for cell in cells for one in cell.samples]
    texts = {
        FILE: json.dumps(results.model_dump(by_alias=True), indent=1, allow_nan=False) + "\n",
        "prompts.jsonl": _json_lines(prompts),
        "samples.jsonl": _json_lines(samples),
        "results.md": tables.as_markdown(tables.results_sections(results)),
        "report.html": results_page(results, cells),
    }
    for cell in cells:
        if heads := cell.settings.inputs.get("heads"):
            texts[f"heads-{cell.task.name}-{cell.method.replace(':', '-')}.json"] = json.dumps(heads) + "\n"
    # The files of a folder belong to one run: none is replaced before all are written, or by two runs at once.
    with locked(folder / FILE), ExitStack() as written:
        for name, text in texts.items():
            scratch = written.enter_context(replacing(folder / name))
            scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def _json_lines(records: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


def results_page(results: Results, cells: list[Cell]) -> str:
    sections = []
    for name, task in results.tasks.items():
        rows = {(row.method, row.metric): row for row in results.rows if row.task == name}
        metrics = list(dict.fromkeys(row.metric for row in rows.values() if tables.position(row) is None))
        own = {cell.method: cell for cell in cells if cell.task.name == name}
        drawn = figures(results, name, {method: cell.samples for method, cell in own.items()})
        plain = own.pop(BASELINE, None)
        sections.append(
            dict(task)
            | {"name": name, "metrics": metrics, "settings": results.settings[name], "rows": rows}
            | {"pictures": {caption: figure_uri(figure) for caption, figure in drawn.items()}}
            | {"flips": {method: _flips(plain, cell, metrics[0]) for method, cell in own.items() if plain and metrics}}
        )
    return render_page(_TEMPLATE, results=results, sections=sections, tables=tables, baseline=BASELINE)


def _flips(plain: Cell, steered: Cell, metric: str) -> list[dict[str, Any]]:
    """The prompts on which a method did better and worse than the baseline, largest change first."""
    moves = [
        (new.metrics[metric] - old.metrics[metric], doc, old, new)
        for doc, old, new in zip(plain.docs, plain.samples, steered.samples, strict=False)
        if metric in old.metrics and metric in new.metrics
    ]
    moves.sort(key=lambda move: -abs(move[0]))
    flips = []
    for way, sign in (("better", 1), ("worse", -1)):
        moved = [_excerpt(doc) | {"old": old, "new": new} for change, doc, old, new in moves if change * sign > 0]
        flips.append({"way": way, "count": len(moved), "examples": moved[:_EXAMPLES]})
    return flips


def _excerpt(doc: dict[str, Any]) -> dict[str, str]:
    def clipped(text: str) -> str:
        return text if len(text) <= _EXCERPT else f"{text[: _EXCERPT // 2]} … {text[-_EXCERPT // 2 :]}"

    text, (start, end) = doc["prompt"], doc["spans"][0] if doc["spans"] else (0, 0)
    parts = {"before": text[:start], "span": text[start:end], "after": text[end:], "target": doc["target"]}
    return {name: clipped(part) for name, part in parts.items()}
