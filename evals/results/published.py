"""Settings and scores that are known for some models: the paper's, and those that we tuned."""

import csv
import json
import re
from typing import Any

from ..readers.sources import DATA
from .format import Origin


def _is(model: str, known: str) -> bool:
    """A Hub id, a folder of that name, or a snapshot in the Hub's cache."""
    return bool(re.search(rf"(?:^|[/\\]|--){re.escape(known)}(?:[/\\]snapshots[/\\]\w+)?[/\\]?$", model, re.IGNORECASE))


def _rows(name: str, model: str, task: str) -> list[dict[str, str]]:
    rows = csv.DictReader((DATA / name).read_text(encoding="utf-8").splitlines())
    return [row for row in rows if row["task"] == task and _is(model, row["model"])]


def known_settings(model: str, task: str, method: str) -> tuple[Origin, dict[str, Any]]:
    """Where they come from, and the settings."""
    for row in _rows("paper-settings.csv", model, task):
        if row["method"] == method:
            values = list(row.items())[3:]
            return "paper", {name: value if name == "layers" else float(value) for name, value in values if value}
    for known, tasks in json.loads((DATA / "tuned-settings.json").read_text(encoding="utf-8")).items():
        if _is(model, known) and method in tasks.get(task, {}):
            return "ours", tasks[task][method]
    return "untuned", {}


def paper_score(model: str, task: str, method: str, metric: str) -> float | None:
    """As a fraction."""
    found = (row.get(method) for row in _rows("paper-results.csv", model, task) if row["metric"] == metric)
    return next((round(float(score) / 100, 4) for score in found if score), None)
