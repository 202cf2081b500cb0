"""Effect against harm as the methods' strengths grow: the points, the one to choose, and all at one level of harm."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from steering.reports.charts import Chart, Line, Scale

from ..format import BASELINE, Point, Results, Row
from ..matched import KEPT, Matching, matching
from ..ranking import at_edge, cannot_rank
from ..statistics import NEAR_AN_END, end_of, rows_of, task_metrics
from ..tables import Section, amount, filled, heading, interval, listed
from .figures import dot

_ENOUGH = 0.8  # Of the largest gain. More is not worth more divergence, where nothing else measures the harm.
_LINES_A_CHART = 3


class Recommendation(NamedTuple):
    point: Point | None
    text: str


class _Axis(NamedTuple):
    title: str
    place: Callable[[Point], float]
    scale: Scale
    limit: tuple[float, str] | None = None


def curves(results: Results, task: str) -> dict[str, list[Point]]:
    """By method, from the weakest point to the strongest."""
    found = results.tradeoffs.get(task, {}).items()
    return {method: sorted(points, key=lambda point: point.strength) for method, points in found if points}


def _metrics(results: Results, task: str) -> tuple[Row, Row | None]:
    """A row of the effect, and one of the harm if every point has it."""
    main = rows_of(results, task, task_metrics(results, task)[0])[0]
    is_measured = all(point.harm for points in curves(results, task).values() for point in points)
    return main, next(iter(rows_of(results, task, results.tasks[task].harm or "")), None) if is_measured else None


def _harm(point: Point) -> float:
    return point.harm.value if point.harm else 0


def _limit(results: Results, task: str) -> float | None:
    """The worst harm that a recommended point may have."""
    harm, plain = _metrics(results, task)[1], curves(results, task).get(BASELINE)
    if not (harm and plain and (unsteered := plain[0].harm)):
        return None
    return unsteered.value + (1 - KEPT) * abs(unsteered.value) * (1 if harm.lower_is_better else -1)


def _setting(point: Point) -> str:
    return ", ".join(
        f"{name}={f'{value:g}' if isinstance(value, float) else value}" for name, value in point.settings.items()
    )


def _name(method: str, point: Point) -> str:
    return f"{method} at {point.strength:g}× ({_setting(point)})" if point.settings else method


def recommendation(results: Results, task: str) -> Recommendation:
    """The most effect within the limit of harm. Without a measure of harm, the least KL with most of the gain."""
    steered, settings = curves(results, task), results.settings[task]
    if not (plain := steered.pop(BASELINE, None)):
        return _none(f"the run has no {BASELINE} to hold the points against")
    (main, harm), limit, start = _metrics(results, task), _limit(results, task), plain[0].effect.value
    sign, way, within = -1 if main.lower_is_better else 1, 0, ""
    points = [(method, point) for method, each in steered.items() for point in each if not settings[method].control_of]
    if harm and limit is not None:
        way = -1 if harm.lower_is_better else 1
        points = [(method, point) for method, point in points if way * (_harm(point) - limit) > -1e-9]
        within = f" while {harm.metric} stays at {amount(limit, harm)} or {'less' if harm.lower_is_better else 'more'}"

    def gain(point: Point) -> float:
        return round(sign * (point.effect.value - start), 9)

    if (most := max((gain(point) for _, point in points), default=0)) <= 0:
        return _none(f"no method does better than {BASELINE} in {main.metric}{within}")
    if (end := end_of(results, rows_of(results, task, main.metric)[0])) and most <= NEAR_AN_END:
        return _none(f"{main.metric} is at its {end}")
    enough = [(method, point) for method, point in points if gain(point) >= (1 if harm else _ENOUGH) * most]
    method, point = min(enough, key=lambda each: (-way * _harm(each[1]), each[1].kl))
    effect = f"{amount(point.effect.value, main)} against {amount(start, main)} unsteered"
    if harm:
        merit = f"the best {main.metric}{within}: {effect}, with {harm.metric} at {amount(_harm(point), harm)}"
    else:
        merit = f"the least KL among the points with four fifths of the best gain in {main.metric}: {effect}"
    if edge := at_edge(results, task, method):
        return _none(f"{edge}, although {_name(method, point)} has {merit}")
    low, high = point.effect.low, point.effect.high
    doubt = " So few cases leave that gain in doubt." * (low is None or high is None or low <= start <= high)
    return Recommendation(point, f"Use {_name(method, point)}, which has {merit}.{doubt}")


def _none(reason: str) -> Recommendation:
    return Recommendation(None, f"No point is recommended, as {reason}.")


def table(results: Results, task: str) -> Section | None:
    if not (points := [(method, point) for method, each in curves(results, task).items() for point in each]):
        return None
    (main, harm), chosen = _metrics(results, task), recommendation(results, task)
    columns = {
        "Method": [method for method, _ in points],
        "Strength": [f"{point.strength:g}×" * (method != BASELINE) for method, point in points],
        "Setting": [_setting(point) for _, point in points],
        heading(main): [interval(point.effect, main.is_fraction) for _, point in points],
        **({heading(harm): [interval(point.harm, harm.is_fraction) for _, point in points]} if harm else {}),
        "KL (nats)": [f"{point.kl:.3g}" for _, point in points],
        "Perplexity": [f"{point.perplexity:.4g}" for _, point in points],
        "Note": ["recommended" * (point is chosen.point) for _, point in points],
    }
    how = (
        f"The points are of {points[0][1].effect.n} cases, and a strength is a multiple of the method's own. "
        "KL from the unsteered model and perplexity are for each token of unrelated text."
    )
    return Section(f"{task}: effect and side effects", chosen.text, filled(columns), [how])


def charts(results: Results, task: str) -> tuple[list[Chart], list[Chart]]:
    """The methods against the first measure of harm; then their controls, and all against the other measures."""
    (main, harm), steered, chosen = _metrics(results, task), curves(results, task), recommendation(results, task).point
    controls = [method for method in steered if results.settings[task][method].control_of]
    methods = [method for method in steered if method not in (BASELINE, *controls)]
    groups, found = _split(methods) + _split(controls) or [[]], []

    def line(method: str, axis: _Axis) -> Line:
        dots = []
        for point in steered[method]:
            drawn = dot(axis.place(point), point.effect, main.is_fraction, _name(method, point))
            label = f"{point.strength:g}×" if method != BASELINE else method
            dots.append(drawn._replace(label=label, is_ringed=point is chosen))
        return Line(method, dots, None if method == BASELINE else (methods + controls).index(method))

    for axis in _axes(harm, _limit(results, task)):
        lines = {method: line(method, axis) for method in steered}
        covers = [each for one in lines.values() for each in one.dots]
        for group in groups:
            shown = [lines[method] for method in (*group, BASELINE) if method in lines]
            found.append(Chart(heading(main), axis.title, shown, x_scale=axis.scale, covers=covers, limit=axis.limit))
    first = max(1, len(_split(methods)))
    return found[:first], found[first:]


def _axes(harm: Row | None, limit: float | None) -> Iterator[_Axis]:
    if harm:
        unit = 100 if harm.is_fraction else 1
        upright = None if limit is None else (unit * limit, "limit of harm")
        yield _Axis(heading(harm), lambda point: unit * _harm(point), "linear", upright)
    yield _Axis("KL on unrelated text (nats, square-root scale)", lambda point: max(0, point.kl), "root")
    yield _Axis("Perplexity on unrelated text", lambda point: point.perplexity, "log")


def _split(methods: list[str]) -> list[list[str]]:
    """Evenly, into charts with few enough points to label."""
    count = -(-len(methods) // _LINES_A_CHART)
    return [methods[len(methods) * part // count : len(methods) * (part + 1) // count] for part in range(count)]


def held_against(results: Results, task: str, control: str) -> str | None:
    """The row that a control differs from in one thing: `random_NAME` from the variant `NAME`, or else its method."""
    settings = results.settings[task]
    if not (method := settings[control].control_of):
        return None
    others = [name for name in (control.replace(":random_", ":"), method) if name != control]
    return next((name for name in others if name in settings), None)


def _shares_or_margins(results: Results, task: str) -> tuple[Matching | None, list[str]]:
    """The margins serve if the main metric cannot rank, or if more methods reach their level. A remark says why."""
    shares, margins = matching(results, task), matching(results, task, on_margins=True)
    if reason := cannot_rank(results, task, next(iter(task_metrics(results, task)), "")):
        return margins or shares, [
            f"{'These are margins, as at' if margins else 'At'} the methods' own strengths {reason}."
        ]
    if shares and margins and margins.harm and margins.reached > shares.reached:
        return margins, [f"These are margins, as too few methods lower {shares.harm} itself that far."]
    return shares, []


def at_matched_harm(results: Results, task: str) -> Section | None:
    found, remarks = _shares_or_margins(results, task)
    if not found or len(found.methods) < 2:
        return None
    main, settings = rows_of(results, task, found.metric)[0], results.settings[task]
    methods, sign = list(found.methods), -1 if main.lower_is_better else 1
    ranked = [method for method in methods if not settings[method].control_of]
    leader = max(ranked, key=lambda method: sign * found.methods[method].effect.value, default=None)
    others = [held_against(results, task, method) if settings[method].control_of else leader for method in methods]
    pairs = [
        (method, other if other in methods and other != method else None)
        for method, other in zip(methods, others, strict=True)
    ]
    columns = {
        "Method": methods,
        heading(main): [interval(found.methods[method].effect, found.is_fraction) for method in methods],
        "Against": [other or "" for _, other in pairs],
        "Difference": [
            interval(found.difference(method, other), found.is_fraction, "+") if other else ""
            for method, other in pairs
        ],
    }
    if found.harm:
        least = amount(found.level, rows_of(results, task, found.harm)[0])
        level = f"{found.harm} falls below {least}, which is {KEPT:.0%} of {BASELINE}'s"
    else:
        level = f"KL on unrelated text passes {found.level:.3g} nats a token"
    if short := [method for method in methods if not found.methods[method].reaches]:
        remarks.append(f"No strength of {listed(short)} does that much harm, so a greater one might gain more.")
    text = (
        f"Each method's best {main.metric} along its strengths, before {level}. "
        f"The intervals are of {found.methods[methods[0]].effect.n} cases, and are not corrected for their number."
    )
    return Section(f"{task}: at matched harm", text, filled(columns), remarks)
