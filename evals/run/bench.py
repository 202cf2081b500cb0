"""Runs a plan: for each task and method, settles the settings and evaluates the test cases."""

import copy
from dataclasses import replace
from functools import partial
from statistics import fmean

from steering.methods.method import Choice, Context, Method, Values
from steering.storage.artifact import warn

from ..results.build import Cell, case_scores
from ..results.format import Origin, Sample, SettingsUsed, Trial
from ..results.published import known_settings
from ..tasks.task import TEST, VALIDATION, Task
from .answers import aim
from .plan import Plan
from .runner import Runner
from .tuning import best, tune


def run(plan: Plan, context: Context, runner: Runner) -> list[Cell]:
    # Every method is readied first, so that a file that does not fit is met before hours of other cells.
    pairs = [(task, choice) for task in plan.tasks for choice in plan.choices if task.suits(choice.method)]
    readied = [(task, choice, *_ready(plan, context, task, choice)) for task, choice in pairs]
    cells = []
    for task, choice, origin, method in readied:
        if trials := _trials(runner, task, choice, method) if plan.tune else []:
            origin, method = "tuned", method.with_settings(best(trials))
        docs = task.docs(TEST, plan.limit)
        samples = runner.evaluate(task, method, docs, f"{task.name}, {choice.label}")
        measured = {} if task.options.main_metric_only else task.measure(method)
        samples += [Sample(id=case, case=case, metrics=metrics) for case, metrics in measured.items()]
        inputs, given = method.identity() | method.engine.identity(), sorted(choice.pinned)
        settings = SettingsUsed(origin=origin, values=method.values, given=given, inputs=inputs, trials=trials)
        cells.append(Cell(task, choice.label, settings, docs, samples))
    return cells


def _ready(plan: Plan, context: Context, task: Task, choice: Choice) -> tuple[Origin, Method]:
    origin, usual = known_settings(context.engine.config.name_or_path, task.name, choice.name)
    takers = [each.method for each in plan.choices if each.method.artifact_class is type(context.inputs.artifact)]
    if takers and not any(map(task.suits, takers)):  # The artifact is for the methods of another task.
        context = replace(context, inputs=replace(context.inputs, artifact=None))
    examples = partial(task.docs, VALIDATION, plan.validation_limit)
    method = choice.build(replace(context, examples=examples, classes=task.classes), usual)
    if plan.tune and method.values:
        examples()
    if origin == "untuned" and not plan.tune:
        warn(method.doubts())
    aim(method, task)
    return origin if set(method.values) - set(choice.pinned) else "given", method


def _trials(runner: Runner, task: Task, choice: Choice, method: Method) -> list[Trial]:
    quick = copy.copy(task)
    quick.options = replace(task.options, main_metric_only=True)

    def score(values: Values) -> float:
        title = f"{task.name}, {choice.label}, tuning"
        samples = runner.evaluate(quick, method.with_settings(values), method.context.examples(), title)
        return fmean(case_scores(samples).get(task.metrics[0], {}).values() or [0])

    return tune(method.values, method.grid(), choice.pinned, score)
