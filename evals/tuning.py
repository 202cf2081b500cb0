"""Chooses settings on validation cases, one setting after another."""

from collections.abc import Callable, Collection

from .method import Settings


def tune(
    start: Settings, grid: dict[str, list[float]], pinned: Collection[str], score: Callable[[Settings], float]
) -> tuple[Settings, list[Settings]]:
    """The best settings, and every trial. A value must beat the one in hand to replace it."""
    grid = {name: values for name, values in grid.items() if name not in pinned}
    if not grid:
        return start, []
    best: Settings = {"settings": start, "score": score(start)}
    trials = [best]
    for name, values in grid.items():
        base = best["settings"]
        for value in values:
            if value != base.get(name):
                trials.append({"settings": base | {name: value}, "score": score(base | {name: value})})
        best = max(trials, key=lambda trial: trial["score"])
    return best["settings"], trials
