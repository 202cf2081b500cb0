"""Faults as a table: each row is a name, the cause with its fix, and the steps that differ from the right port's."""

from typing import Any

from .fault import Fault


def change(description: str, **steps: Any) -> dict[str, Any]:
    """A step is a function of the arguments of the right port's method of that name, or a declaration."""
    return {"__doc__": description} | {name: staticmethod(it) if callable(it) else it for name, it in steps.items()}


def variants(right: type[Fault], **changes: dict[str, Any]) -> dict[str, type]:
    """A subclass of the right port for each change, to be bound in that port's module."""
    if unknown := [step for steps in changes.values() for step in steps if not hasattr(right, step)]:
        raise TypeError(f"{right.__name__} has no step {unknown[0]}")
    return {name: type(name, (right,), {"__module__": right.__module__, **steps}) for name, steps in changes.items()}
