"""What `steering bench` was asked for, checked in full before any long work."""

from dataclasses import dataclass

from steering.errors import SteeringError

from .benchmark import TEST, Benchmark, TaskOptions
from .registry import METHODS, TASKS, Choice, applies, known


@dataclass(frozen=True)
class Plan:
    tasks: list[Benchmark]
    choices: list[Choice]
    limit: int | None
    tune: bool
    validation_limit: int
    batch_size: int

    def choices_for(self, task: Benchmark) -> list[Choice]:
        return [choice for choice in self.choices if choice.name in task.methods]


def choose(tasks: str, methods: str, settings: list[str], options: TaskOptions) -> tuple[list[Benchmark], list[Choice]]:
    usual = [name for name, kind in TASKS.items() if kind.in_all]
    kinds = [TASKS[known(name, TASKS, "task")] for name in _names(tasks, "task", usual)]
    served = [name for name in METHODS if any(name in kind.methods for kind in kinds)]
    given = [(key.strip().lower(), value) for key, _, value in (setting.partition("=") for setting in settings)]
    labels = (each for label in _names(methods, "method", served) for each in _swept(Choice.parse(label, given)))
    choices = [Choice.parse(label, given) for label in dict.fromkeys(labels)]
    for choice in choices:
        if choice.name not in served:
            raise SteeringError(f"none of these tasks is for the method {choice.name}; use {', '.join(served)}")
    for kind in kinds:
        if not any(choice.name in kind.methods for choice in choices):
            raise SteeringError(f"none of these methods is for the task {kind.name}; use {', '.join(kind.methods)}")
    for key, _ in given:
        if not any(applies(key, choice.name) for choice in choices):
            names = dict.fromkeys(name for choice in choices for name in choice.method.defaults)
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
