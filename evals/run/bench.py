"""Runs a plan: for each task and method, settles the settings and evaluates the test cases."""

import copy
import math
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import NamedTuple

from steering.engines.engine import Engine
from steering.errors import NotFinite, SteeringError
from steering.methods.method import Context, Grid, Method, Values, known
from steering.methods.saved import draw_label, for_method
from steering.storage.artifact import Doubt, warn
from steering.storage.cache import Cache, digest

from ..results.build import Cell, case_scores
from ..results.format import BASELINE, Origin, Sample, SettingsUsed, Trial
from ..results.published import known_settings
from ..tasks.task import TEST, VALIDATION, Task
from . import tuning
from .answers import aim
from .plan import Entry, Plan
from .runner import Runner
from .tradeoffs import tradeoff


class _Readied(NamedTuple):
    entry: Entry
    origin: Origin
    draws: list[Method]  # One, unless it is random.


class _Tuned(NamedTuple):
    method: Method
    trials: list[Trial]
    notes: list[str]
    at_edge: list[str]


def run(plan: Plan, engine: Engine, cache: Cache, runner: Runner) -> list[Cell]:
    # Every method is readied first, so that a file that does not fit is met before hours of other cells.
    readied = [
        [_ready(plan, Context(engine, cache, entry.inputs), task, entry) for entry in plan.entries if entry.suits(task)]
        for task in plan.tasks
    ]
    cells = []
    for task, rows in zip(plan.tasks, readied, strict=True):
        runner.next_task()
        done: dict[str | None, Cell] = {}
        for row in sorted(rows, key=_turn):
            done[row.entry.choice.label] = _cell(plan, runner, task, row, done)
        cells += [done[row.entry.choice.label] for row in rows]
    return cells


def _turn(row: _Readied) -> tuple[bool, bool]:
    """The baseline sets the level of harm, and a control needs its method's settings."""
    return row.entry.choice.label != BASELINE, row.entry.choice.control_of is not None


def _cell(plan: Plan, runner: Runner, task: Task, row: _Readied, done: dict[str | None, Cell]) -> Cell:
    """A control inherits the tuned settings of its method, so that it differs in one thing."""
    entry, choice, docs = row.entry, row.entry.choice, task.docs(TEST, plan.job.limit)
    controlled, plain = done.get(choice.control_of), done.get(BASELINE)
    inherited = controlled.settings.values if controlled and controlled.settings.trials else {}
    kept = {name: value for name, value in inherited.items() if name not in choice.pinned}
    draws = [each.with_settings(kept) if kept else each for each in row.draws]
    tuned = [_tune(plan, runner, task, entry, each, strength_alone=bool(kept)) for each in draws]
    methods, trials = [each.method for each in tuned], [trial for each in tuned for trial in each.trials]
    samples, costs = [], []
    for draw, method in enumerate(methods):
        answered, cost = runner.evaluate(task, method, docs, f"{task.name}, {choice.label}", warm=True)
        measured = {} if task.options.main_metric_only else task.measure(method)
        answered += [Sample(id=case, case=case, metrics=metrics) for case, metrics in measured.items()]
        samples += [sample.model_copy(update={"draw": draw}) for sample in answered]
        costs.append(cost)
    points, gaps = tradeoff(plan, runner, task, entry, methods, samples, plain.points if plain else ())
    first, code = methods[0], runner.code_of(choice.method)
    notes = [f"It has the tuned settings of {choice.control_of}, apart from its strength."] * bool(kept and trials)
    settings = SettingsUsed(
        origin="tuned" if trials else row.origin,
        values=first.values,
        given=sorted(choice.pinned),
        inputs=first.identity() | first.engine.identity() | ({"code": digest(code)} if code else {}),
        trials=trials,
        notes=list(dict.fromkeys(notes + [note for each in tuned for note in each.notes] + gaps)),
        control_of=choice.control_of,
        at_edge=sorted({name for each in tuned for name in each.at_edge}),
        draws=[each.values for each in methods] if methods[1:] else [],
    )
    return Cell(task, choice.label, settings, docs, samples, costs[0], points, entry.origin, entry.swept)


def _ready(plan: Plan, context: Context, task: Task, entry: Entry) -> _Readied:
    job, choice, kind = plan.job, entry.choice, type(entry.inputs.artifact)
    takers = [each.choice.method for each in plan.entries if each.choice.method.artifact_class is kind]
    if takers and choice.method not in takers and not any(map(task.suits, takers)):  # It is another task's artifact.
        context = replace(context, inputs=replace(context.inputs, artifact=None))
    examples = partial(task.examples, choice.method, context.engine, job.validation_limit)
    arguments = task.options.template_arguments
    context = replace(context, examples=examples, classes=task.classes, template_arguments=arguments)
    origin, usual = known_settings(context.engine.config.name_or_path, task.name, choice.name)
    tuned = [each for each in plan.saved.for_model(context) if each.task == task.name] if plan.saved else []
    if saved := for_method(tuned, choice):
        origin, method = "saved", saved[0].build(choice, context)
    else:
        method = choice.build(context, usual)
    for name in [*method.strength, *(method.grid() if job.tune or plan.saved else ())]:
        known(name, method.Settings.model_fields, f"{entry.origin} setting")
    grid = _free_settings(entry, method) if job.tune or plan.saved else {}
    if grid and job.tune and task.gives:
        task.docs(VALIDATION, 1)
    elif grid and not (job.tune or saved):
        warn([Doubt("untuned", f"{job.settings} has no settings for {choice.label} on {task.name}", fix="tune it")])
    if origin == "untuned" and not (job.tune and grid and task.splits[VALIDATION]):
        warn(method.doubts())
    aim(method, task)
    draws = [method]
    if method.is_random() and "seed" not in choice.pinned:
        own = {each.method: each.values for each in tuned}
        free = [own.get(draw_label(choice.label, seed), {}) | {"seed": seed} for seed in range(job.seeds)]
        draws = [method.with_settings(values | choice.pinned) for values in free]
    return _Readied(entry, origin if set(method.values) - set(choice.pinned) else "given", draws)


def _free_settings(entry: Entry, method: Method, *, strength_alone: bool = False) -> Grid:
    """A method whose strength is set to nothing has none that matter."""
    pinned = entry.choice.pinned
    is_off = method.strength and all(pinned.get(name) == idle for name, idle in method.strength.items())
    grid = {} if strength_alone else method.grid()
    return {} if is_off else tuning.free(grid or tuning.strengths(method), pinned)


def _without_grid(entry: Entry, method: Method) -> list[str]:
    """The note for a method that has free settings, and no values to try for them."""
    free = ", ".join(name for name in method.values if name not in entry.choice.pinned)
    if not free or method.grid():
        return []
    cause = f"it has no grid of values for {free}"
    if not tuning.strengths(method):
        warn([Doubt("untuned", f"{entry.choice.label} is not tuned, as {cause}", fix="give its class a grid()")])
    return [f"It is not tuned, as {cause}."]


def _tune(plan: Plan, runner: Runner, task: Task, entry: Entry, method: Method, *, strength_alone: bool) -> _Tuned:
    """There are no trials if there is nothing to choose."""
    if not plan.job.tune:
        return _Tuned(method, [], [], [])
    if not (grid := _free_settings(entry, method, strength_alone=strength_alone)):
        return _Tuned(method, [], _without_grid(entry, method), [])
    if not task.splits[VALIDATION]:
        return _Tuned(method, [], ["It is not tuned, as this task has no validation cases."], [])
    quick, metric, name = copy.copy(task), task.tuned_on, f"{task.name}, {entry.choice.label}"
    quick.options = replace(task.options, main_metric_only=True, tuning=True)
    docs, sign = task.docs(VALIDATION, plan.job.validation_limit), -1 if metric in task.lower_is_better else 1

    def attempt(values: Values) -> Trial:
        try:
            samples, _ = runner.evaluate(quick, method.with_settings(values), docs, f"{name}, tuning")
        except NotFinite:
            return Trial(settings=values, score=-math.inf)
        means = {each: fmean(scores.values()) for each, scores in case_scores(samples).items()}
        if metric not in means:
            raise SteeringError(f"no validation case of {task.name} has a {metric}; raise --validation-limit")
        margins = [sample.margin for sample in samples if sample.margin is not None]
        margin = fmean(margins) if margins else None
        return Trial(settings=values, score=sign * means[metric], margin=margin, metrics=means)

    def agreed(point: int) -> int:
        return list(method.context.cache.processes.everyones(point))[0]  # noqa: RUF015  Each process must be heard.

    budget = plan.job.trials or tuning.usual_budget(grid)
    trials = tuning.tune(method.values, grid, budget, attempt, agreed)
    cases, winner = len({doc["case"] for doc in docs}), tuning.best(trials)
    notes = [f"Tuning made {len(trials)} trials on {cases} validation cases, for a grid of {tuning.size(grid)} points."]
    if not task.harm and not task.options.released and task.gives == "spans":
        notes.append("The task has no measure of harm, so tuning may have rewarded copying the highlight.")
    if not (scored := [trial for trial in trials if trial.score > -math.inf]):
        raise NotFinite(f"{name}: the logits are not finite in any trial; widen --dtype, or set a lower strength")
    if overflowed := len(trials) - len(scored):
        notes.append(f"In {overflowed} of them the logits were not finite, and those are not listed.")
    if not strength_alone and tuning.merit(winner)[0] == tuning.merit(trials[0])[0]:
        outcome = "they were kept" if winner is trials[0] else "the margin broke the tie"
        notes.append(f"Nothing beat the default settings on {metric}; {outcome}.")
        warn([Doubt("untuned", f"{name}: nothing beat the default settings on {metric}", fix=outcome)])
    best = method.with_settings(winner.settings)
    return _Tuned(best, scored, notes, tuning.at_edge(best, grid))
