"""Intervals and paired tests over cases."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev

from scipy import stats

from .format import Estimate

CONFIDENCE = 0.95


def estimate(values: Sequence[float], *, is_fraction: bool = False) -> Estimate:
    """The mean with Student's interval, or with Wilson's for a fraction whose cases are all 0 or 1."""
    mean, n = fmean(values), len(values)
    if n < 2:
        return Estimate(value=mean, n=n)
    stderr = stdev(values) / math.sqrt(n)
    if is_fraction and set(values) <= {0, 1}:
        low, high = stats.binomtest(int(sum(values)), n).proportion_ci(CONFIDENCE, "wilson")
    else:
        half = stats.t.ppf((1 + CONFIDENCE) / 2, n - 1) * stderr
        low, high = (max(0, mean - half), min(1, mean + half)) if is_fraction else (mean - half, mean + half)
    return Estimate(value=mean, stderr=stderr, n=n, low=low, high=high)


def paired(old: Mapping[str, float], new: Mapping[str, float]) -> Estimate | None:
    """The change, over the cases that both have."""
    changes = [new[case] - old[case] for case in old if case in new]
    return estimate(changes) if changes else None


def p_below(change: Estimate, bound: float) -> float:
    """A one-sided t-test against the hypothesis that the true change is at least `bound`."""
    if change.stderr is None:
        return 1.0
    if change.stderr == 0:
        return float(change.value >= bound)
    return float(stats.t.cdf((change.value - bound) / change.stderr, change.n - 1))


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's correction: the chance of any false alarm stays under the level, however the metrics are related."""
    corrected, highest = [1.0] * len(p_values), 0.0
    for rank, place in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = corrected[place] = min(1.0, max(highest, (len(p_values) - rank) * p_values[place]))
    return corrected
