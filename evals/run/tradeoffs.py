"""A method's effect on a task against its side effects, as its strength grows."""

import copy
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from steering.errors import SteeringError
from steering.methods.method import Method

from ..results.build import by_draw, case_scores
from ..results.format import Point, Sample, Scores
from ..results.intervals import estimate
from ..results.matched import next_strength
from ..results.statistics import MARGIN
from ..tasks.task import TEST, Task
from .job import Job
from .plan import Entry, Plan
from .runner import Runner

_LARGEST_EXPONENT = 700  # Of a float.


def tradeoff(
    plan: Plan,
    runner: Runner,
    task: Task,
    entry: Entry,
    draws: list[Method],
    samples: list[Sample],
    plain: Sequence[Point],
) -> tuple[list[Point], list[str]]:
    """The points, each a mean over the `draws`, and why any are missing.

    `samples` are those of their own strength, and `plain` has the point of the unsteered model, if that has run.
    """
    job, quick = plan.job, copy.copy(task)
    quick.options = replace(task.options, main_metric_only=True)
    if job.url or not (docs := task.docs(TEST, min(job.tradeoff_limit, job.limit or job.tradeoff_limit))):
        return [], []
    # A sweep of the strength has a row for each point already.
    is_fixed = draws[0].scaled(2) == draws[0].scaled(1) or set(entry.swept) & set(draws[0].strength)
    points: list[Point] = []
    ids, gaps = {doc["id"] for doc in docs}, []
    for strength in [1.0] if is_fixed else _strengths(job, task, plain, points):
        try:
            if strength == 1:
                scaled = draws
                answered = [[each for each in own if each.id in ids] for own in by_draw(samples)]
            else:
                scaled = [method.with_settings(method.scaled(strength)) for method in draws]
                title = f"{task.name}, {entry.choice.label}, ×{strength:g}"
                answered = [runner.evaluate(quick, method, docs, title)[0] for method in scaled]
            side_effects = [runner.side_effects(task, method, plan.passages) for method in scaled]
        except SteeringError as error:  # A strength that overflows the model must not cost the run its results.
            gaps.append(f"There is no trade-off at {strength:g} times the strength: {error}.")
            continue
        means = case_scores([sample for own in answered for sample in own])
        estimates = {
            metric: estimate(list(means[metric].values()), is_fraction=metric not in task.not_fractions, metric=metric)
            for metric in (task.metrics[0], task.harm)
            if metric and metric in means
        }
        if task.metrics[0] in estimates:
            point = Point(
                strength=strength,
                settings={name: scaled[0].values[name] for name in scaled[0].strength},
                effect=estimates[task.metrics[0]],
                harm=estimates.get(task.harm or ""),
                scores=[_with_margins(case_scores(own), estimates) for own in answered],
                kl=fmean(each["kl"] for each in side_effects),
                perplexity=math.exp(min(fmean(each["surprisal"] for each in side_effects), _LARGEST_EXPONENT)),
            )
            points.append(point)
    return sorted(points, key=lambda point: point.strength), gaps


def _strengths(job: Job, task: Task, plain: Sequence[Point], points: list[Point]) -> Iterator[float]:
    """Those that are listed, and then some that follow from the `points` so far."""
    yield from (tried := sorted({1.0, *job.strengths}))
    have_harm = plain and points and all(point.harm for point in [*plain, *points])
    if not (task.harm and have_harm) or task.harm in task.lower_is_better:
        return
    for _ in range(job.match_steps):
        if (strength := next_strength(plain[0], points, task.harm)) is None or strength in tried:
            return
        tried.append(strength)
        yield strength


def _with_margins(scores: Scores, metrics: Collection[str]) -> Scores:
    return {name: each for name, each in scores.items() if name.removesuffix(MARGIN) in metrics}
