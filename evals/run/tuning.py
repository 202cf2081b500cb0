"""Chooses settings on validation cases, one setting after another."""

from collections.abc import Callable, Collection

from steering.methods.method import Grid, Values

from ..results.format import Trial


def tune(start: Values, grid: Grid, pinned: Collection[str], score: Callable[[Values], float]) -> list[Trial]:
    """Every trial, or none if no setting is free."""
    grid = {name: values for name, values in grid.items() if name not in pinned}
    trials = [Trial(settings=start, score=score(start))] if grid else []
    for name, values in grid.items():
        base = best(trials)
        tried = [base | {name: value} for value in values if value != base.get(name)]
        trials += [Trial(settings=settings, score=score(settings)) for settings in tried]
    return trials


def best(trials: list[Trial]) -> Values:
    """A value must beat the one in hand to replace it."""
    return max(trials, key=lambda trial: trial.score).settings
