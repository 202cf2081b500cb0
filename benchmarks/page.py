"""Writes docs/results.md from the committed results: `python benchmarks/page.py`."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from steering.evals.results.format import BASELINE, Estimate, Results, Row
from steering.evals.results.intervals import paired
from steering.evals.results.matched import KEPT, matching
from steering.evals.results.ranking import cannot_rank
from steering.evals.results.statistics import restated, rows_of, task_metrics
from steering.evals.results.tables import listed
from steering.evals.tasks.confounds import COSINES, PERCENTS

FOLDER = Path(__file__).parent
PAGE = FOLDER.parent / "docs" / "results.md"
_TASKS = {"counterfact": "CounterFact", "biasbios": "BiasBios", "pronoun_likelihood": "pronouns"}
_SIZES = "1.7b", "135m"
_BASELINES = "prompted", "pasta", "seka"
_UNREACHED, _UNDECIDED = "†", "The data cannot say"


class Run(NamedTuple):
    name: str
    results: Results

    @property
    def task(self) -> str:
        return next(iter(self.results.tasks))

    @property
    def model(self) -> str:
        return self.name.partition("-")[0].upper()

    @property
    def title(self) -> str:
        return f"{self.model} {_TASKS[self.task]}"

    def row(self, method: str, metric: str) -> Row | None:
        return next((row for row in rows_of(self.results, self.task, metric) if row.method == method), None)


class Finding(NamedTuple):
    """A difference, which should be above zero if the claim holds."""

    where: str
    change: Estimate
    may_rise: bool = False  # The first method was not run strongly enough to reach the level of harm.
    may_fall: bool = False  # Nor was the second.

    @property
    def answer(self) -> str:
        if self.change.low is not None and self.change.low > 0 and not self.may_fall:
            return "Yes"
        if self.change.high is not None and self.change.high < 0 and not self.may_rise:
            return "No, it is worse,"
        return _UNDECIDED

    @property
    def cell(self) -> str:
        text = _interval(self.change) + _UNREACHED * (self.may_rise or self.may_fall)
        return text if self.answer == _UNDECIDED else f"**{text}**"


def _interval(estimate: Estimate, scale: float = 1, form: str = "+z.2f") -> str:
    value, low, high = (format(scale * each, form) for each in (estimate.value, estimate.low, estimate.high))
    return f"{value} ({low}, {high})"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join("|".join(["", *cells, ""]) for cells in [header, ["---"] * len(header), *rows])


def _answered(findings: Iterable[Finding]) -> str:
    places: dict[str, list[str]] = {"Yes": [], "No, it is worse,": [], _UNDECIDED: []}
    for finding in findings:
        places[finding.answer].append(finding.where)
    *firsts, last = (answer for answer, where in places.items() if where)
    rest = f"{last.rstrip(',')}{' for the rest' * bool(firsts)}."
    return " ".join([*(f"{answer} for {listed(places[answer])}." for answer in firsts), rest])


def _at_matched_harm(run: Run, method: str, other: str) -> Finding | None:
    found = matching(run.results, run.task, on_margins=True)
    if not found or not {method, other} <= found.methods.keys() or not (change := found.difference(method, other)):
        return None
    curves = run.results.tradeoffs[run.task]
    return Finding(
        run.title, change, *(len(curves[each]) > 1 and not found.methods[each].reaches for each in (method, other))
    )


def _question(runs: list[Run], pairs: dict[str, tuple[str, str]]) -> str:
    """The answer and the table, for pairs of methods by the name of their column."""
    found = {name: [_at_matched_harm(run, *pair) for run in runs] for name, pair in pairs.items()}
    answers = [f"- **{name}.** {_answered(filter(None, each))}" for name, each in found.items()]
    rows = [
        [run.title, *(each.cell if each else "not run" for each in findings)]
        for run, *findings in zip(runs, *found.values(), strict=True)
        if any(findings)
    ]
    return "\n".join(answers) + "\n\n" + _table(["Run", *pairs], rows)


def _fluency(runs: list[Run]) -> str:
    """Each row with values against the one that differs only in having none."""
    findings, rows = [], []
    for run in runs:
        settings, scores = run.results.settings[run.task], run.results.scores[run.task]
        by_gain = {settings[label].values["gain_v"]: scores[label]["fluency"] for label in run.results.sweeps[0].labels}
        keys = by_gain.pop(0)
        cost = paired(scores[BASELINE]["fluency"], keys, metric="fluency")
        for gain, values in by_gain.items():
            if cost and (change := paired(keys, values, metric="fluency")):
                findings.append(Finding(f"{run.model} at a gain of {gain:g}", change))
                moved = f"{sum(values.get(case) != value for case, value in keys.items())} of {len(keys)}"
                rows.append([run.model, _interval(cost), f"{gain:g}", findings[-1].cell, moved])
    header = "Model", "Keys alone add", "Gain on values", "Values add", "Texts changed"
    return _answered(findings) + "\n\n" + _table(header, rows)


def _scores(runs: list[Run]) -> str:
    def cell(run: Run, method: str) -> str:
        rows = [run.row(method, each) for each in (task_metrics(run.results, run.task)[0], "specificity", "both")]
        if not (both := rows[-1]):
            return ""
        spread = f"({100 * min(both.draws):.0f}–{100 * max(both.draws):.0f})" if both.draws else ""
        edge = "‡" * bool(run.results.settings[run.task][method].at_edge)
        return " ".join(filter(None, ["/".join(f"{100 * row.value:.0f}" for row in rows if row) + edge, spread]))

    methods = dict.fromkeys(row.method for run in runs for row in run.results.rows)
    rows = [[f"`{method}`", *(cell(run, method) for run in runs)] for method in methods]
    cases = ["Test cases", *(str(run.results.tasks[run.task].cases) for run in runs)]
    ends = [f"In {run.title}, {why}." for run in runs if (why := cannot_rank(run.results, run.task, "both"))]
    return "\n\n".join([_table(["Method", *(run.title for run in runs)], [cases, *rows]), *ends])


def _shipped(run: Run) -> str:
    plain, steered = (
        "/".join(
            f"{100 * row.value:.0f}" for each in ("efficacy", "specificity", "both") if (row := run.row(one, each))
        )
        for one in (BASELINE, "prism")
    )
    gain = (both := run.row("prism", "both")) and both.difference
    return (
        f"On all {run.results.tasks[run.task].cases} test cases of CounterFact, the settings that we ship take Prism-Δ "
        f"from {plain} to {steered}, so `both` changes by {gain and _interval(gain, 100, '+z.0f')} points."
    )


def _learning_pairs(run: Run) -> str:
    used = run.results.settings[run.task]
    rows = [row for row in rows_of(run.results, run.task, "both") if row.method != BASELINE]
    each = [f"{_interval(row, 100, '.0f')} from {used[row.method].values['learning_pairs']}" for row in rows]
    return f"Tuned anew for each number of pairs, Prism-Δ's `both` on {run.title} is {listed(each)} pairs."


def _vectors(runs: list[Run]) -> Iterator[str]:
    by_share, by_margin, rows = [], [], []
    for run in runs:
        shares, margins = (matching(run.results, run.task, by_kl=True, on_margins=each) for each in (False, True))
        for tokens, suffix in (("every token", ""), ("all but the first", ":positions=all_but_first")):
            pair = [f"{name}:alpha=0.1{suffix}" for name in ("ccs", "mean_difference")]
            if shares and margins and (share := shares.difference(*pair)) and (margin := margins.difference(*pair)):
                where = f"{run.model} with {tokens} steered"
                by_share.append(Finding(where, share))
                by_margin.append(Finding(where, margin))
                percents = [f"{100 * shares.methods[each].effect.value:.0f}" for each in pair]
                changes = _interval(share, 100, "+z.0f"), by_margin[-1].cell
                rows.append([run.model, tokens, f"{shares.level:.2f}", *percents, *changes])
    yield f"- **In the share.** {_answered(by_share)}\n- **In the margin.** {_answered(by_margin)}"
    yield _table(["Model", "Steered", "KL", "CCS", "Means", "Difference", "In the margin"], rows)


def _confound(run: Run) -> str:
    names, scores = ("ccs", "mean_difference"), run.results.scores[run.task]
    ccs, means = (
        " to ".join(f"{row.value:z.2f}" for each in (COSINES[0], COSINES[-1]) if (row := run.row(name, each)))
        for name in names
    )
    ends = [scores[name][COSINES[-1]] for name in names]
    less, more = (paired(*pair, metric=COSINES[-1]) for pair in (ends, ends[::-1]))
    assert less and more
    return (
        f"{_answered([Finding(run.model, less)])} On the {run.model} model, as a topic grows from {PERCENTS[0]} to "
        f"{PERCENTS[-1]}% of the target's texts, the vector's cosine with it goes from {ccs} for CCS, and from {means} "
        f"for the difference of means. Over {more.n} pairs of an emotion and a topic, CCS ends higher by "
        f"{_interval(more)}."
    )


def page() -> str:
    paths = sorted((FOLDER / "results").glob("*/results.json"))
    runs = {path.parent.name: Run(path.parent.name, restated(Results.load(path))) for path in paths}

    def named(*kinds: str) -> list[Run]:
        return [runs[name] for size in _SIZES for kind in kinds if (name := f"{size}-{kind}") in runs]

    main = named(*_TASKS)
    subspaces = {"At equal rank": ("prism", "prism:random"), "At rank 8": ("prism:low_rank", "prism:random_low_rank")}
    parts = {
        "kept": f"{KEPT:.0%}",
        "baselines": _question(main, {f"Against `{each}`": ("prism", each) for each in _BASELINES}),
        "heads": _question(main, {"Against random heads": ("prism", "prism:random_heads")}),
        "subspace": _question(main, subspaces),
        "fluency": _fluency(named("fluency")),
        "scores": _scores(main),
        "shipped": _shipped(runs["135m-shipped"]),
        "pairs": _learning_pairs(runs["135m-pairs"]),
        "vectors": "\n\n".join(_vectors(named("goemotions"))),
        "confound": _confound(runs["135m-confound"]),
    }
    return (FOLDER / "page.md").read_text(encoding="utf-8").format(**parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
