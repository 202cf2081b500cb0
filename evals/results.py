"""`results.json`: built from a run's samples, and read back."""

import math
import platform
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from steering.errors import SteeringError
from steering.io.files import check_format, read_json

from .benchmark import Benchmark, Doc
from .digests import digest
from .intervals import estimate, paired
from .published import paper_score

FORMAT, VERSION, FILE = "steering-results", 1, "results.json"
BASELINE = "vanilla"

Results = dict[str, Any]
Scores = dict[str, dict[str, float]]  # By metric, then by case.


class Cell(NamedTuple):
    task: Benchmark
    method: str
    settings: dict[str, Any]
    docs: list[Doc]
    samples: list[dict[str, Any]]


def case_scores(samples: list[dict[str, Any]]) -> Scores:
    """The docs of one case, such as one question at several positions, are not independent: they count once."""
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for sample in samples:
        for metric, value in sample["metrics"].items():
            values[metric][sample["case"]].append(value)
    return {metric: {case: fmean(each) for case, each in cases.items()} for metric, cases in values.items()}


def build_results(model: dict[str, Any], cells: list[Cell]) -> Results:
    settings: dict[str, dict[str, Any]] = defaultdict(dict)
    scores: dict[str, dict[str, Scores]] = defaultdict(dict)
    for cell in cells:
        settings[cell.task.name][cell.method] = cell.settings
        scores[cell.task.name][cell.method] = case_scores(cell.samples)
    packages = "steering-suite", "torch", "transformers", "lm-eval"
    return {
        "format": FORMAT,
        "version": VERSION,
        "model": model,
        "protocol": cells[0].task.options.protocol,
        "versions": {"python": platform.python_version()} | {package: version(package) for package in packages},
        "tasks": {cell.task.name: _task(cell) for cell in cells},
        "settings": dict(settings),
        "rows": [row for cell in cells for row in _rows(model["name"], cell, scores[cell.task.name])],
        "scores": dict(scores),
    }


def _task(cell: Cell) -> dict[str, Any]:
    return {
        "data": cell.task.origin,
        "data_hash": cell.task.data_hash,
        "prompts_hash": digest(cell.docs),
        "cases": len({doc["case"] for doc in cell.docs}),
        "notes": cell.task.notes,
    }


def _rows(model: str, cell: Cell, scores: dict[str, Scores]) -> list[dict[str, Any]]:
    task, rows = cell.task, []
    for metric in task.metrics:
        if not (values := scores[cell.method].get(metric)):
            continue
        share, comparable = metric not in task.not_shares, task.options.released and task.like_the_paper
        change = None if cell.method == BASELINE else paired(scores.get(BASELINE, {}).get(metric, {}), values)
        rows.append(
            {"task": task.name, "method": cell.method, "metric": metric}
            | estimate(list(values.values()), share=share)._asdict()
            | {"share": share, "difference": change._asdict() if change else None}
            | {"paper": paper_score(model, task.name, cell.method, metric) if comparable else None}
            | ({"lower_is_better": True} if metric in task.lower_is_better else {})
        )
    return rows


def read_results(path: Path) -> Results:
    """From the file, or from the folder that holds it."""
    path = path / FILE if path.is_dir() else path
    check_format(results := read_json(path), FORMAT, VERSION, path)
    try:
        whole = results["protocol"] and results["model"]["name"] and results["rows"]
        for row in results["rows"]:
            task, values = results["tasks"][row["task"]], list(scores_of(results, row).values())
            whole = whole and task["data_hash"] and task["prompts_hash"] and row["share"] in (True, False)
            whole = whole and math.isfinite(row["value"]) and math.isclose(fmean(values), row["value"], abs_tol=1e-9)
    except (KeyError, TypeError, AttributeError, ValueError, OverflowError):
        whole = False
    if not whole:
        raise SteeringError(f"{path} lacks fields, or its rows disagree with its scores; run `steering bench` again")
    return results


def scores_of(results: Results, row: dict[str, Any]) -> dict[str, float]:
    return results["scores"][row["task"]][row["method"]][row["metric"]]
