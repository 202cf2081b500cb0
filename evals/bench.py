"""Runs a plan: for each task and method, settles the settings and evaluates the test cases."""

import copy
from dataclasses import replace
from functools import partial
from statistics import fmean

from .benchmark import TEST, VALIDATION, Benchmark
from .kit import Kit
from .method import Method, Settings
from .plan import Plan
from .published import known_settings
from .registry import Choice
from .results import Cell, case_scores
from .runner import Runner
from .tuning import tune


def run(plan: Plan, kit: Kit, runner: Runner) -> list[Cell]:
    # Every method is readied first, so that a file that does not fit is met before hours of other cells.
    readied = [
        (task, choice, *_ready(plan, kit, task, choice)) for task in plan.tasks for choice in plan.choices_for(task)
    ]
    cells = []
    for task, choice, origin, method in readied:
        method, trials = _tuned(plan, runner, task, choice, method) if plan.tune else (method, [])
        docs = task.docs(TEST, plan.limit)
        samples = runner.evaluate(task, method, docs, f"{task.name}, {choice.label}")
        for case, metrics in ({} if task.options.main_metric_only else method.measure(task)).items():
            samples.append({"id": case, "case": case, "output": "", "metrics": metrics, "responses": []})
        described = {"origin": "tuned" if trials else origin, "values": method.settings, "given": sorted(choice.pinned)}
        cells.append(
            Cell(task, choice.label, described | {"inputs": method.identity(), "trials": trials}, docs, samples)
        )
    return cells


def _ready(plan: Plan, kit: Kit, task: Benchmark, choice: Choice) -> tuple[str, Method]:
    origin, known = known_settings(kit.name, task.name, choice.name)
    settings = choice.method.starting(kit, known) | choice.pinned
    examples = partial(task.docs, VALIDATION, plan.validation_limit)
    method = choice.method(kit, settings, examples)
    if plan.tune and settings:
        examples()
    method.identity()
    if origin == "untuned" and not plan.tune:
        method.review()
    return origin if set(settings) - set(choice.pinned) else "given", method


def _tuned(
    plan: Plan, runner: Runner, task: Benchmark, choice: Choice, method: Method
) -> tuple[Method, list[Settings]]:
    quick = copy.copy(task)
    quick.options = replace(task.options, main_metric_only=True)

    def score(settings: Settings) -> float:
        trial = choice.method(method.kit, settings, method.examples)
        samples = runner.evaluate(quick, trial, method.examples(), f"{task.name}, {choice.label}, tuning")
        return fmean(case_scores(samples).get(task.metrics[0], {}).values() or [0])

    best, trials = tune(method.settings, method.grid(), choice.pinned, score)
    return choice.method(method.kit, best, method.examples), trials
