"""The example browser's data. Each set is a script, as a page on disk may load a script but not fetch a file."""

import json
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from steering.errors import SteeringError
from steering.io.files import read_text

from ..results.format import BASELINE, PROMPTS, SAMPLES, PromptLine, SampleLine
from .history import Entry, History
from .runs import StoredRun

MOST_FALLS = 20

_Line = TypeVar("_Line", bound=BaseModel)


class Column(NamedTuple):
    """One method's answers in one run."""

    name: str
    run: StoredRun
    method: str


class ExampleSet(NamedTuple):
    title: str
    task: str
    columns: list[Column]  # The others are held against the first.


def example_sets(history: History) -> list[ExampleSet]:
    """The latest runs, method against method; and the latest falls, run against run."""
    sets = []
    for run in reversed(history.current):
        for task, methods in run.results.settings.items():
            columns = [Column(method, run, method) for method in sorted(methods, key=lambda name: name != BASELINE)]
            sets.append(ExampleSet(f"{task} on {run.model}, {run.label}", task, columns))
    entries = sorted(history.newest_first(), key=lambda entry: not entry.fell)
    falls = {each.title: each for each in (fall_set(entry) for entry in entries if entry.fell or entry.failed_gate)}
    return [each for each in [*sets, *list(falls.values())[:MOST_FALLS]] if all(map(_has_samples, each.columns))]


def fall_set(entry: Entry) -> ExampleSet:
    assert entry.previous
    row, run = entry.row, entry.run
    columns = [Column(each.label, each, row.method) for each in (entry.previous.run, run)]
    return ExampleSet(f"The fall of {row.method}: {row.task} on {run.model}, {run.label}", row.task, columns)


def _has_samples(column: Column) -> bool:
    return all(column.run.file.with_name(name).is_file() for name in (PROMPTS, SAMPLES))


def scripts(sets: list[ExampleSet]) -> Iterator[str]:
    read = lru_cache(4)(_lines)
    for number, (_, task, columns) in enumerate(sets):
        run = columns[-1].run
        answers = [
            {
                sample.id: sample.model_dump(include={"output", "metrics"})
                for sample in read(column.run.file.with_name(SAMPLES), SampleLine)
                if (sample.task, sample.method) == (task, column.method)
            }
            for column in columns
        ]
        examples: list[dict[str, Any]] = [
            {"id": line.id, "parts": _parts(line), "target": line.target}
            | {"answers": [each.get(line.id) for each in answers]}
            for line in read(run.file.with_name(PROMPTS), PromptLine)
            if line.task == task
        ]
        scored = {name for each in examples for answer in each["answers"] if answer for name in answer["metrics"]}
        signs = {row.metric: -1 if row.lower_is_better else 1 for row in run.results.rows if row.task == task}
        metrics = [{"name": name, "sign": sign} for name, sign in signs.items() if name in scored]
        data = {"columns": [column.name for column in columns], "metrics": metrics, "examples": examples}
        # As one string, so that no name in it means anything to JavaScript.
        yield f"receive({number}, JSON.parse({json.dumps(json.dumps(data, separators=(',', ':')))}));\n"


def _lines(file: Path, kind: type[_Line]) -> list[_Line]:
    lines = []
    for number, line in enumerate(read_text(file).split("\n"), 1):
        try:
            lines += [kind.model_validate(json.loads(line))] if line.strip() else []
        except (ValidationError, ValueError):
            raise SteeringError(
                f"{file}, line {number} is damaged; remove the file to do without its examples"
            ) from None
    return lines


def _parts(line: PromptLine) -> list[str]:
    """Plain and highlighted text by turns. JavaScript would count the offsets in other units."""
    edges = [0]
    for start, end in sorted(line.spans):
        edges += [max(start, edges[-1]), max(end, edges[-1])]
    return [line.prompt[start:end] for start, end in zip(edges, [*edges[1:], None], strict=True)]
