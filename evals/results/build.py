"""From a run's samples to its results."""

import platform
from collections import defaultdict
from collections.abc import Iterator
from importlib.metadata import version
from statistics import fmean
from typing import NamedTuple

from steering.storage.cache import Cache, digest
from steering.storage.provenance import revision

from ..tasks.task import Doc, Task
from .format import BASELINE, DataUsed, ModelUsed, Results, Row, Sample, Scores, SettingsUsed
from .intervals import estimate
from .published import paper_score
from .statistics import restated


class Cell(NamedTuple):
    """One method on one task."""

    task: Task
    method: str
    settings: SettingsUsed
    docs: list[Doc]
    samples: list[Sample]


def case_scores(samples: list[Sample]) -> Scores:
    """The docs of one case, such as one question at several positions, are not independent: they count once."""
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for sample in samples:
        for metric, value in sample.metrics.items():
            values[metric][sample.case].append(value)
    return {metric: {case: fmean(each) for case, each in cases.items()} for metric, cases in values.items()}


def build_results(cache: Cache, cells: list[Cell]) -> Results:
    settings: dict[str, dict[str, SettingsUsed]] = defaultdict(dict)
    scores: dict[str, dict[str, Scores]] = defaultdict(dict)
    for cell in cells:
        settings[cell.task.name][cell.method] = cell.settings
        scores[cell.task.name][cell.method] = case_scores(cell.samples)
    model, packages = cache.model, ("steering-suite", "torch", "transformers", "lm-eval")
    name, dtype, commit = model.config.name_or_path, str(model.dtype).removeprefix("torch."), revision(model.config)
    results = Results(
        model=ModelUsed(name=name, revision=commit, hash=cache.model_digest, dtype=dtype, device=model.device.type),
        protocol=cells[0].task.options.protocol,
        versions={"python": platform.python_version()} | {package: version(package) for package in packages},
        tasks={cell.task.name: _data(cell.task, cell.docs) for cell in cells},
        settings=settings,
        rows=[row for cell in cells for row in _rows(name, cell.task, cell.method, scores[cell.task.name])],
        scores=scores,
    )
    return restated(results)


def _data(task: Task, docs: list[Doc]) -> DataUsed:
    cases, prompts = len({doc["case"] for doc in docs}), digest(docs)
    return DataUsed(data=task.origin, data_hash=task.data_hash, prompts_hash=prompts, cases=cases, notes=task.notes)


def _rows(model: str, task: Task, method: str, scores: dict[str, Scores]) -> Iterator[Row]:
    comparable = task.options.released and task.like_the_paper
    for metric in filter(scores[method].get, task.metrics):
        values, is_fraction = scores[method][metric], metric not in task.not_fractions
        yield Row(
            **dict(estimate(list(values.values()), is_fraction=is_fraction)),
            task=task.name,
            method=method,
            metric=metric,
            share=is_fraction,
            difference=None,
            paper=paper_score(model, task.name, method, metric) if comparable else None,
            lower_is_better=metric in task.lower_is_better,
        )
