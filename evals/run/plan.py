"""What `steering bench` was asked for, checked in full before any long work."""

from dataclasses import dataclass

from steering.errors import SteeringError
from steering.methods.method import Choice, has_setting, known

from ..tasks import TASKS
from ..tasks.task import TEST, Task, TaskOptions


@dataclass(frozen=True)
class Plan:
    tasks: list[Task]
    choices: list[Choice]
    limit: int | None
    tune: bool
    validation_limit: int


def choose(tasks: str, methods: str, settings: list[str], options: TaskOptions) -> tuple[list[Task], list[Choice]]:
    usual = [name for name, kind in TASKS.items() if kind.in_all]
    kinds = [TASKS[known(name, TASKS, "task")] for name in _names(tasks, "task", usual)]
    served = list(dict.fromkeys(name for kind in kinds for name in kind.methods))
    given = [(key.strip().lower(), value) for key, _, value in (setting.partition("=") for setting in settings)]
    labels = (each for label in _names(methods, "method", served) for each in _swept(Choice.parse(label, given)))
    choices = [Choice.parse(label, given) for label in dict.fromkeys(labels)]
    for choice in choices:
        if not any(kind.suits(choice.method) for kind in kinds):
            raise SteeringError(f"none of these tasks is for the method {choice.name}; use {', '.join(served)}")
    for kind in kinds:
        if not any(kind.suits(choice.method) for choice in choices):
            raise SteeringError(f"none of these methods is for the task {kind.name}; use {', '.join(kind.methods)}")
    for key, _ in given:
        if not any(has_setting(choice.name, key) for choice in choices):
            names = dict.fromkeys(name for choice in choices for name in choice.method.Settings.model_fields)
            raise SteeringError(
                f"none of these methods has the setting {key!r}; they have {', '.join(names) or 'none'}"
            )
    loaded = [kind(options) for kind in kinds]
    for task in loaded:
        task.docs(TEST, 1)
    return loaded, choices


def _swept(choice: Choice) -> list[str]:
    free = [variant for variant in choice.method.sweep if variant.partition("=")[0] not in choice.pinned]
    return [f"{choice.label}:{variant}" for variant in free] or [choice.label]


def _names(listed: str, what: str, everything: list[str]) -> list[str]:
    names = [name for part in listed.lower().split(",") if (name := part.strip())]
    if not names:
        raise SteeringError(f"no {what} is given; use all, or some of {', '.join(everything)}")
    return list(dict.fromkeys(each for name in names for each in (everything if name == "all" else [name])))
