"""Methods at matched harm, on curves whose answer is known."""

from types import SimpleNamespace

import numpy as np
import pytest

from steering.evals.results.format import Estimate, Point
from steering.evals.results.matched import matching, next_strength

UNUSED = Estimate(value=0, n=1)


def point(*draws, kl=0.0):
    """Each draw is the cases' effects and their harms."""
    tables = [
        {name: dict(enumerate(map(float, values))) for name, values in zip(("gain", "kept"), draw, strict=True)}
        for draw in draws
    ]
    scores = [table | {f"{name}_margin": each for name, each in table.items()} for table in tables]
    return Point.model_construct(strength=1, effect=UNUSED, kl=kl, scores=scores)


def shares(gain, kept, kl=0.0):
    return point((np.arange(100) < gain, np.arange(100) < kept), kl=kl)


def matched(curves, **options):
    names = "gain", "kept", "gain_margin", "kept_margin"
    rows = [
        SimpleNamespace(task="t", metric=each, is_fraction="_" not in each, lower_is_better=False) for each in names
    ]
    results = SimpleNamespace(tradeoffs={"t": curves}, rows=rows, tasks={"t": SimpleNamespace(harm="kept")})
    return matching(results, "t", **options)


CURVES = {
    "vanilla": [shares(30, 80)],
    "shouts": [shares(100, 0, kl=4), shares(100, 0, kl=16)],
    "precise": [shares(70, 70, kl=0.25), shares(90, 50, kl=1)],
    "weak": [shares(35, 79, kl=1), shares(40, 78, kl=4)],
    "collapses": [shares(60, 75, kl=1), shares(10, 40, kl=4)],
}


def test_the_method_that_shouts_loses_although_its_effect_is_the_largest():
    found = matched(CURVES)
    assert (found.harm, found.level) == ("kept", pytest.approx(0.6))
    effects = {name: (round(each.effect.value, 6), each.reaches) for name, each in found.methods.items()}
    assert effects == {"shouts": (0.475, True), "precise": (0.8, True), "weak": (0.4, False), "collapses": (0.6, True)}
    ahead = found.difference("precise", "shouts")
    assert 0 < ahead.low < ahead.value == pytest.approx(0.325) and ahead.value < ahead.high


def keeping(strength, *kept):
    return point(*(([0], [each]) for each in kept)).model_copy(update={"strength": strength})


@pytest.mark.parametrize(
    ("curve", "expected"),
    [
        ({1: [7]}, 2),
        ({1: [7.9]}, 4),
        ({1: [9]}, 4),
        ({1: [0]}, 0.25),
        ({0: [8], 1: [-24]}, 0.0625),
        ({1: [7], 8: [3]}, 2),
        ({1: [0, 7]}, 2),
        ({1: [5.8]}, None),
        ({1: [7], 2: [5]}, None),
        ({1: [7], 2: [5], 4: [7]}, None),
    ],
)
def test_the_next_strength_closes_in_on_the_level(curve, expected):
    points = [keeping(strength, *kept) for strength, kept in curve.items()]
    assert next_strength(keeping(1, 8), points, "kept") == expected


def test_no_strength_is_sought_without_anything_to_lose():
    assert next_strength(keeping(1, -1), [keeping(1, -2)], "kept") is None


def test_kl_is_matched_along_its_square_root():
    found = matched(CURVES, by_kl=True)
    assert (found.harm, found.level) == (None, 1) and found.methods["shouts"].effect.value == pytest.approx(0.65)


def test_nothing_is_matched_without_a_baseline_or_anything_to_lose():
    assert matched({"shouts": CURVES["shouts"]}) is None
    assert matched(CURVES | {"vanilla": [shares(30, 0)]}) is None


def test_seeds_that_disagree_widen_the_interval():
    def width(*gains):
        draws = [(np.arange(100) < gain, np.arange(100) < 60) for gain in gains]
        effect = matched({"vanilla": CURVES["vanilla"], "control": [point(*draws)]}).methods["control"].effect
        assert effect.value == pytest.approx(0.6)
        return effect.high - effect.low

    assert width(40, 60, 80) > 2 * width(60, 60, 60)


def test_equal_methods_at_other_strengths_are_seldom_told_apart():
    random, told = np.random.default_rng(0), 0
    for _ in range(60):
        plain = random.normal([[0], [3]], 2, (2, 30))
        curves = {"vanilla": [point(plain)]}
        for name, strengths in (("one", (1, 2)), ("other", (0.4, 3))):
            slopes = random.normal([[2], [-1]], 1, (2, 30))
            curves[name] = [point(plain + strength * slopes) for strength in strengths]
        change = matched(curves, on_margins=True).difference("one", "other")
        told += not change.low <= 0 <= change.high
    assert told <= 6
