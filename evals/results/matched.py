"""Methods at matched harm: the most effect that each has, along its strengths, before its harm passes one level."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from .format import BASELINE, Estimate, Point, Results
from .intervals import CONFIDENCE, estimate, paired
from .statistics import MARGIN

KEPT = 0.75  # The level of harm, as a share of the unsteered model's specificity, or of its margin.
_RESAMPLES, _ROUNDING = 2000, 1e-12
_LONGEST_STEP = 4  # As a multiple of the greatest strength so far.


class Matched(NamedTuple):
    """One method at the level."""

    effect: Estimate
    reaches: bool  # If not, none of its strengths does so much harm, and a stronger one might have more effect.
    scores: dict[str, float]  # By case, between the strengths on either side of the level.
    draws: list[float]  # The effect under each seed.
    resampled: np.ndarray  # The effect on other samples of the cases.


@dataclass(frozen=True)
class Matching:
    metric: str
    is_fraction: bool
    harm: str | None  # The task's metric. Without one, the harm is the KL divergence on unrelated text.
    level: float  # Of that metric, or in nats a token.
    methods: dict[str, Matched]

    @property
    def reached(self) -> int:
        """By how many methods."""
        return sum(each.reaches for each in self.methods.values())

    def difference(self, method: str, other: str) -> Estimate | None:
        """How much more effect `method` has. The interval is not corrected for other comparisons."""
        new, old = self.methods[method], self.methods[other]
        change = paired(
            old.scores, new.scores, is_fraction=self.is_fraction, metric=self.metric, draws=[old.draws, new.draws]
        )
        return change and _widened(change, new.resampled - old.resampled)


def matching(results: Results, task: str, *, on_margins: bool = False, by_kl: bool = False) -> Matching | None:
    """None if the run has no trade-offs with these scores, or no baseline among them."""
    curves = {name: points for name, points in results.tradeoffs.get(task, {}).items() if points and points[0].scores}
    if not (plain := curves.pop(BASELINE, None)) or not curves:
        return None
    rows, unsteered = {row.metric: row for row in results.rows if row.task == task}, plain[0].scores[0]
    metric, harm = (f"{name}{MARGIN * on_margins}" for name in (next(iter(rows)), results.tasks[task].harm))
    # A share of the unsteered value means something only for a harm that falls toward zero.
    is_by_harm = harm in unsteered and (on_margins or rows[harm].is_fraction) and not rows[harm].lower_is_better
    is_by_harm = is_by_harm and not by_kl
    metrics = [metric, harm] if is_by_harm else [metric]
    tables = [unsteered, *(each for points in curves.values() for point in points for each in point.scores)]
    cases = [case for case in unsteered.get(metric, {}) if all(case in one[name] for one in tables for name in metrics)]
    if not cases:
        return None
    if (level := KEPT * fmean(unsteered[harm][case] for case in cases) if is_by_harm else _kl(curves)) <= 0:
        return None
    counts = np.random.default_rng(0).multinomial(len(cases), [1 / len(cases)] * len(cases), _RESAMPLES)
    weights = np.vstack([np.ones(len(cases)), counts]) / len(cases)  # The first row gives the estimate.
    main = rows[metric]

    def matched(points: list[Point]) -> Matched:
        effects, scores, reaches = [], [], True
        for draw in range(len(points[0].scores)):
            curve = [unsteered, *(point.scores[draw] for point in points)]
            own, *kept = (np.array([[each[name][case] for each in curve] for case in cases]) for name in metrics)
            if kept:
                room = weights @ (kept[0] - KEPT * kept[0][:, :1])
            else:  # The effect grows about as the strength, and the divergence as its square.
                room = np.tile(math.sqrt(level) - np.sqrt([0, *(point.kl for point in points)]), (len(weights), 1))
            mixtures = _best_within(weights @ own * (-1 if main.lower_is_better else 1), room)
            effects.append((weights @ own * mixtures).sum(1))
            scores.append(own @ mixtures[0])
            reaches &= bool((room[0] <= _ROUNDING).any())
        by_case, draws = dict(zip(cases, np.mean(scores, 0).tolist(), strict=True)), np.mean(scores, 1).tolist()
        effect = estimate(list(by_case.values()), is_fraction=main.is_fraction, metric=metric, draws=[draws])
        resampled = np.mean(effects, 0)[1:]
        return Matched(_widened(effect, resampled), reaches, by_case, draws, resampled)

    methods = {name: matched(points) for name, points in curves.items()}
    return Matching(metric, main.is_fraction, harm if is_by_harm else None, level, methods)


def next_strength(plain: Point, points: list[Point], harm: str) -> float | None:
    """A power of two at which to try a method next, unless its `points` lie closely around the level already.

    It goes by the margin of `harm` if there is one, which moves more smoothly than the share.
    """
    harm += MARGIN * (harm + MARGIN in plain.scores[0])
    if (unsteered := fmean(plain.scores[0][harm].values())) <= 0:
        return None
    curve = {0.0: plain.scores * len(points[0].scores)} | {point.strength: point.scores for point in points}
    strengths = sorted(curve)
    kept = np.array([[fmean(draw[harm].values()) for draw in curve[each]] for each in strengths]) / unsteered
    if (kept.min(0) > KEPT).any():  # Every seed must reach the level.
        short = max((1 - KEPT) / _LONGEST_STEP, 1 - kept.min(0).max())
        return 2.0 ** math.ceil(math.log2(strengths[-1] * (1 - KEPT) / short))
    means = kept.mean(1)
    if not (beyond := int((means <= KEPT).argmax())):
        return None
    weaker, stronger = strengths[beyond - 1 : beyond + 1]
    crossing = np.interp(KEPT, means[[beyond, beyond - 1]], [stronger, weaker])
    return strength if weaker < (strength := 2.0 ** round(math.log2(crossing))) < stronger else None


def _kl(curves: dict[str, list[Point]]) -> float:
    """The largest divergence that every method with several strengths reaches."""
    return min((max(point.kl for point in points) for points in curves.values() if points[1:]), default=0.0)


def _best_within(effects: np.ndarray, room: np.ndarray) -> np.ndarray:
    """Weights `[R, strengths]` of the best point on each row's broken line, before its `room` first falls below 0."""
    rows, single = np.arange(len(room)), np.eye(room.shape[1])
    within = np.logical_and.accumulate(room >= -_ROUNDING, axis=1)
    last = within.sum(1) - 1
    beyond = np.minimum(last + 1, room.shape[1] - 1)
    fall = room[rows, last] - room[rows, beyond]
    part = np.divide(room[rows, last], fall, out=np.zeros(len(room)), where=fall > 0).clip(0, 1)[:, None]
    crossing = (1 - part) * single[last] + part * single[beyond]
    best = single[np.where(within, effects, -np.inf).argmax(1)]
    return np.where(((crossing - best) * effects).sum(1, keepdims=True) > 0, crossing, best)


def _widened(fixed: Estimate, resampled: np.ndarray) -> Estimate:
    """The interval for fixed strengths holds for few cases. Resampling adds the doubt about where the level is met."""
    if fixed.low is None or fixed.high is None:
        return fixed
    low, high = np.quantile(resampled, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]).tolist()
    return fixed.model_copy(update={"low": min(fixed.low, low), "high": max(fixed.high, high)})
