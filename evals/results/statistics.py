"""Every figure of a report follows from the stored scores, so results of any age get the same statistics."""

from collections import defaultdict
from collections.abc import Iterator

from .format import BASELINE, Estimate, Results, Row
from .intervals import differences, estimate, paired
from .significance import LEVEL, holm, p_either_way

# A report marks differences between methods and falls over time, and gives each half of its level.
MARKING_LEVEL = LEVEL / 2

_FEW_METHODS = 12


def on_curve(metric: str) -> tuple[str, int] | None:
    """The two parts of a metric named `NAME_at_N`."""
    name, found, number = metric.rpartition("_at_")
    return (name, int(number)) if found and number.isdecimal() else None


def headline_metrics(results: Results, task: str) -> list[str]:
    """The main one first, and without the points of a curve whose average is a metric too."""
    metrics = dict.fromkeys(row.metric for row in results.rows if row.task == task)
    return [metric for metric in metrics if not ((point := on_curve(metric)) and point[0] in metrics)]


def is_significant(difference: Estimate | None) -> bool:
    return difference is not None and difference.p is not None and difference.p < MARKING_LEVEL


def bare_rows(results: Results) -> list[Row]:
    """With their intervals, and without differences."""

    def bare(row: Row) -> Row:
        value = estimate(list(results.scores_of(row).values()), is_fraction=row.is_fraction, metric=row.metric)
        return row.model_copy(update=dict(value, difference=None, differences={}))

    return list(map(bare, results.rows))


def change_of(old: Results, before: Row, new: Results, after: Row) -> Estimate | None:
    return paired(old.scores_of(before), new.scores_of(after), is_fraction=before.is_fraction, metric=before.metric)


def restated(results: Results) -> Results:
    """With each row's interval, and its differences from the baseline and from the other methods."""
    return restated_together([results])[0]


def restated_together(runs: list[Results]) -> list[Results]:
    """One correction covers the tests of all of them, as a reader of one site sees them all."""
    copies, tested = [], []
    for results in runs:
        copies.append(results.model_copy(update={"rows": bare_rows(results)}))
        for first, second in _pairs(copies[-1]):
            if change := change_of(results, first, results, second):
                p = p_either_way(differences(results.scores_of(first), results.scores_of(second)))
                tested.append((first, second, change, p))
    for (first, second, change, _), p in zip(tested, holm([p for *_, p in tested]), strict=True):
        change.p = p
        if first.method == BASELINE:
            second.difference = change
        else:
            second.differences[first.method], first.differences[second.method] = change, _reversed(change)
    return copies


def _pairs(results: Results) -> Iterator[tuple[Row, Row]]:
    groups = defaultdict(list)
    for row in sorted(results.rows, key=lambda row: row.method != BASELINE):
        groups[row.task, row.metric].append(row)
    for (task, metric), rows in groups.items():
        is_headline = metric in headline_metrics(results, task)
        for place, second in enumerate(rows):
            for first in rows[:place]:
                # The pairs of a large grid are too many to read, and would make the correction severe.
                is_near = len(rows) <= _FEW_METHODS or _at_one_point(results, first, second)
                if first.method == BASELINE or (is_headline and is_near):
                    yield first, second


def _at_one_point(results: Results, first: Row, second: Row) -> bool:
    """Whether they agree on every setting that a sweep of both varies."""
    swept = [
        {
            name: results.settings[row.task][row.method].values.get(name)
            for sweep in results.sweeps
            if sweep.task == row.task and row.method in sweep.labels
            for name in sweep.settings
        }
        for row in (first, second)
    ]
    return all(swept[1].get(name, value) == value for name, value in swept[0].items())


def _reversed(change: Estimate) -> Estimate:
    low, high = (None if edge is None else 0 - edge for edge in (change.high, change.low))
    return change.model_copy(update={"value": 0 - change.value, "low": low, "high": high})
