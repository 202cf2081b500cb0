"""The history, arranged for a reader: models by methods, and a small chart for each series."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from steering.reports.charts import Chart, Line

from ..results.figures import dot
from ..results.format import Row
from ..results.statistics import headline_metrics
from .history import Entry, History, Key
from .runs import StoredRun


class Board(NamedTuple):
    """One metric of one task, for every model and method."""

    title: str  # The task's.
    row: Row  # Any of its rows, for what they have in common.
    is_headline: bool
    models: list[str]
    methods: list[str]
    series: dict[tuple[str, str], list[Entry]]  # By model and method.

    def latest(self, model: str, method: str) -> Entry | None:
        return self.series[model, method][-1] if (model, method) in self.series else None

    def newest_run(self, model: str) -> StoredRun:
        runs = (entries[-1].run for (own, _), entries in self.series.items() if own == model)
        return max(runs, key=lambda run: run.number)

    @property
    def has_fall(self) -> bool:
        return any(entry.fell for entries in self.series.values() for entry in entries)

    @property
    def notes(self) -> list[str]:
        used = [entries[-1].run.results.tasks[self.row.task] for entries in self.series.values()]
        is_mixed = len({(each.revision, each.data_hash, each.prompts_hash) for each in used}) > 1
        mixed = ["These results are not all of the same cases, or of the same revision of the task."] * is_mixed
        return [*mixed, *dict.fromkeys(note for each in used for note in each.notes)]


def boards(history: History) -> dict[str, list[Board]]:
    """By the task's title."""
    grouped: dict[tuple[str, str, str], dict[Key, list[Entry]]] = defaultdict(dict)
    for key, entries in history.series.items():
        grouped[key.task, key.protocol, key.metric][key] = entries
    found = defaultdict(list)
    for (task, protocol, metric), series in grouped.items():
        title = task if protocol == "default" else f"{task}, {protocol} protocol"
        last = next(iter(series.values()))[-1]
        models, methods = sorted({key.model for key in series}), list(dict.fromkeys(key.method for key in series))
        by_cell = {(key.model, key.method): entries for key, entries in series.items()}
        is_headline = metric in headline_metrics(last.run.results, task)
        found[title].append(Board(title, last.row, is_headline, models, methods, by_cell))
    return dict(found)


def charts(board: Board, model: str) -> Iterator[Chart]:
    """One for each method, on the same axes. Runs are evenly spaced, and a line breaks where the cases change."""
    series = {method: entries for (own, method), entries in board.series.items() if own == model}
    runs = sorted({entry.run for entries in series.values() for entry in entries}, key=lambda run: run.number)
    places = {run: place for place, run in enumerate(runs)}
    ticks = [(float(places[run]), run.day) for run in dict.fromkeys([runs[0], runs[-1]])]
    lines: dict[str, list[Line]] = defaultdict(list)
    for method, entries in series.items():
        for entry in entries:
            if entry.gap or not lines[method]:
                lines[method].append(Line(method, [], 0))
            mark, run = "fell" if entry.fell else "doubt" * entry.failed_gate, entry.run
            name = {"fell": "Fell in ", "doubt": "May have fallen in ", "": ""}[mark] + run.label
            lines[method][-1].dots.append(dot(places[run], entry.row, entry.row.is_fraction, name, mark, run.page))
    dots = [each for pieces in lines.values() for line in pieces for each in line.dots]
    edges = [edge for each in dots for edge in (each.y, each.low, each.high) if edge is not None]
    for method, pieces in lines.items():
        yield Chart(method, "", pieces, ticks, y_covers=(min(edges), max(edges)), height=140, is_history=True)


def gaps(board: Board) -> list[Entry]:
    """One entry of each run where a line breaks."""
    return list({entry.run: entry for entries in board.series.values() for entry in entries if entry.gap}.values())


def with_tradeoffs(history: History) -> dict[str, list[StoredRun]]:
    """By task, each model's latest run that measured them."""
    latest: dict[str, dict[str, StoredRun]] = defaultdict(dict)
    for run in history.runs:
        for task, methods in run.results.tradeoffs.items():
            if any(methods.values()):
                latest[task][run.model] = run
    return {task: list(runs.values()) for task, runs in latest.items()}
