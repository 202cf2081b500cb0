"""The report of one run, in the terminal, as Markdown and in a browser."""

import html
import itertools
import re
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest
from made_up import made_up, store

from steering.evals.results.build import Cell
from steering.evals.results.format import Sample
from steering.evals.results.intervals import estimate
from steering.evals.results.published import paper_score
from steering.evals.results.report import figures, results_page, results_sections, tradeoffs
from steering.evals.results.statistics import restated
from steering.evals.results.tables import as_markdown, as_text

CASES = 60
# By method: what a unit of strength adds to the margin of efficacy, and takes from that of specificity.
METHODS = {"vanilla": (0, 0), "prism": (3, 0.7), "pasta": (1.5, 1.6), "prism:random": (3, 3)}
MANY = METHODS | {"seka": (2.6, 0.9), "spa": (0.1, 0.1), "prism_v": (2.9, 0.8), "prism:random_low_rank": (0, 0)}


def harmful(methods=METHODS, edges=()):
    """A run with a measure of harm, margins and trade-offs. Its random controls have three seeds."""
    rng = np.random.default_rng(0)
    efficacy, specificity = rng.normal(-1, 2, CASES), rng.normal(2, 2, CASES)

    def answers(method, strength):
        gain, loss = methods[method]
        for luck in (0.7, 1, 1.3) if ":" in method else (1,):
            margins = {
                "efficacy": efficacy + luck * gain * strength,
                "specificity": specificity - luck * loss * strength,
            }
            margins["both"] = np.minimum(*margins.values())
            yield {name: each > 0 for name, each in margins.items()} | {
                f"{name}_margin": each for name, each in margins.items()
            }

    def means(draws):
        return {metric: np.mean([draw[metric] for draw in draws], 0) for metric in draws[0]}

    def point(method, strength):
        draws, kl = list(answers(method, strength)), 0.05 * (methods[method][1] * strength) ** 2
        effect, harm = (estimate(means(draws)[name].tolist(), is_fraction=True) for name in ("efficacy", "specificity"))
        scores = [
            {name: {str(case): float(one) for case, one in enumerate(each)} for name, each in draw.items()}
            for draw in draws
        ]
        settings = {} if method == "vanilla" else {"gain": 0.4 * strength}
        return {
            "strength": strength,
            "settings": settings,
            "effect": effect,
            "harm": harm,
            "scores": scores,
            "kl": kl,
            "perplexity": 30 + 9 * kl,
        }

    drawn = {method: list(answers(method, 1)) for method in methods}
    curves = {name: [point(name, at) for at in ([1] if name == "vanilla" else [0.5, 1, 2, 4])] for name in methods}
    costs = {
        name: {"seconds": 2 + (name != "vanilla"), "peak_bytes": 100 + 25 * (name != "vanilla")} for name in methods
    }
    results = made_up(
        {name: means(draws) for name, draws in drawn.items()}, tradeoffs={"facts": curves}, costs={"facts": costs}
    )
    results.tasks["facts"].harm, results.tasks["facts"].tuned_on = "specificity", "both"
    for row in results.rows:
        row.is_fraction = not row.metric.endswith("_margin")
        row.draws = [fmean(draw[row.metric]) for draw in drawn[row.method] if ":" in row.method]
    for method, used in results.settings["facts"].items():
        used.control_of, used.at_edge = method.rpartition(":")[0] or None, ["gain"] * (method in edges)
        used.draws = [{"seed": seed} for seed in range(3) if ":" in method]
    return restated(results)


def forms(results):
    """The words of each form of the report."""
    sections, page = results_sections(results), results_page(results, []).partition("<main>")[2]
    texts = as_text(sections), re.sub(r"\\|\|", "", as_markdown(sections)), html.unescape(re.sub("<.*?>", " ", page))
    return [" ".join(text.split()) for text in texts]


def test_every_form_has_harm_beside_benefit_with_margins_seeds_and_matched_harm():
    results = harmful(edges=["pasta"])
    random = next(row for row in results.rows if row.method == "prism:random")
    assert results.tradeoffs["facts"]["prism:random"][1].effect.low == pytest.approx(random.low)
    for text in forms(results):
        assert "efficacy (%) specificity (%) both (%)" in text and "efficacy_margin (nats)" in text
        assert 'prism is best in "both", at 63.3%. Its specificity is 75.0%, against 83.3% unsteered.' in text
        assert f"{100 * min(random.draws):.1f} to {100 * max(random.draws):.1f} over 3 seeds" in text
        assert "at the edge of a grid for pasta (gain)" in text and "prism prism:random (control) +" in text
        assert "Each method's best efficacy along its strengths, before specificity falls below" in text
        assert "Use prism at 1× (gain=0.4)" in text and "pasta 4× gain=1.6" in text and "1.50× 1.25×" in text
    order = re.findall(r"vanilla (\w+) \((?:%|nats)\)", forms(results)[0])
    assert order == [share + end for share in ("efficacy", "specificity", "both") for end in ("", "_margin")]


def test_methods_are_matched_on_margins_where_the_share_cannot_rank():
    section = tradeoffs.at_matched_harm(harmful({"vanilla": (0, 0), "a": (9, 1), "b": (9, 3)}), "facts")
    assert "efficacy_margin (nats)" in section.columns and section.columns["Against"] == ["", "a"]
    assert "efficacy is at its ceiling for a and b" in section.remarks[0]


def test_methods_are_matched_on_margins_where_only_those_reach_the_level():
    section = tradeoffs.at_matched_harm(harmful({"vanilla": (0, 0), "a": (1, 0.2), "b": (0.5, 0.2)}), "facts")
    assert "efficacy_margin (nats)" in section.columns
    assert section.remarks == ["These are margins, as too few methods lower specificity itself that far."]


def test_every_form_says_that_a_column_is_at_its_floor():
    results = restated(made_up({"vanilla": {"p_score": [0] * 40}, "mine": {"p_score": [1] + [0] * 39}}))
    assert all(
        "No method is ranked, as p_score is at its floor" in text and "best" not in text for text in forms(results)
    )


def recommended(points, edge=False, **others):
    """`points` are each an effect, a KL and perhaps a specificity, with vanilla's first and then rising strengths."""
    curves = {"vanilla": points[:1], "mine": points[1:], **others}
    made = {
        name: [
            {"strength": at, "settings": {"gain": at}, "kl": kl, "perplexity": 30, "effect": {"value": effect, "n": 20}}
            | ({"harm": {"value": harm[0], "n": 20}} if harm else {})
            for at, (effect, kl, *harm) in enumerate(each, 1)
        ]
        for name, each in curves.items()
    }
    scores = {"efficacy": np.arange(20) < 20 * points[0][0], "specificity": [1] * 20}
    results = made_up(dict.fromkeys(curves, scores), tradeoffs={"facts": made})
    results.tasks["facts"].harm, results.settings["facts"]["mine"].at_edge = "specificity", ["gain"] * edge
    for name in others:
        results.settings["facts"][name].control_of = "mine"
    return tradeoffs.recommendation(results, "facts")


@pytest.mark.parametrize(
    ("points", "options", "words"),
    [
        ([(0.3, 0, 0.8), (0.5, 0.1, 0.7), (0.7, 0.2, 0.6), (1, 0.3, 0.2)], {}, "Use mine at 2× (gain=2)"),
        ([(0.3, 0, 0.8), (0.7, 0.1, 0.6), (0.7, 0.2, 0.7)], {}, "Use mine at 2×"),
        ([(0.3, 0, 0.8), (0.5, 0.1, 0.7)], {"random": [(0.9, 0, 0.8)]}, "Use mine at 1×"),
        ([(0.45, 0), (0.6, 0.01), (0.95, 0.03), (0.95, 0.1), (1, 0.8)], {}, "Use mine at 2×"),
        ([(0.3, 0, 0.8), (0.9, 0.1, 0.2)], {}, "than vanilla in efficacy while specificity stays at 60.0% or more"),
        ([(0.3, 0), (0.3, 0.1), (0.1, 0.2)], {}, "no method does better than vanilla"),
        ([(0, 0), (0.05, 0.1)], {}, "efficacy is at its floor"),
        ([(0.3, 0), (0.9, 0.1)], {"edge": True}, "edge of its grid"),
    ],
)
def test_one_point_is_recommended_or_the_reason_for_none_is_given(points, options, words):
    found = recommended(points, **options)
    assert words in found.text and bool(found.point) == words.startswith("Use")


def cell(method, *draws):
    """For each seed, whether it wins both prompts. Winning harms them, and their two words make a confusion table."""
    docs = [{"prompt": f"Ann lives in {city}.", "spans": [(13, 17)], "target": city} for city in ("Oslo", "Rome")]
    samples = [
        Sample(id=case, case=case, output=f"seed {draw}", responses=[0, -9 * won], draw=draw, metrics=metrics)
        for case in "ab"
        for draw, won in enumerate(draws)
        for metrics in [{"efficacy": won, "specificity": 1 - won, "target_share": won}]
    ]
    return Cell(SimpleNamespace(name="facts"), method, None, docs, samples)


CELLS = [cell("vanilla", 0), cell("prism:random", 1, 0, 1)]


def test_the_examples_of_a_random_control_are_of_its_first_seed_and_count_harm():
    page = results_page(harmful(), CELLS)
    assert "first seed, against vanilla: 2 better, 0 worse, 2 harmed" in page and "seed 2" not in page


def test_a_grid_has_a_line_for_each_other_setting():
    values = {f"mine:a={a}:b={b}": {"a": a, "b": b} for a in (10, 0.5, 1000) for b in (1, 2)}
    grid = {label: {"accuracy": np.arange(20) < each["a"] + each["b"]} for label, each in values.items()}
    sweep = {"task": "facts", "method": "mine", "settings": ["a", "b"], "labels": list(values)}
    results = restated(made_up(grid, values=values, sweeps=[sweep]))
    (chart,) = figures.sweeps(results, "facts")
    assert [label for _, label in chart.x.ticks] == ["0.5", "10", "1000"] and "mine, b=2" in results_page(results, [])
    drawn = {line.name: [round(dot.y) for dot in line.dots] for line in chart.lines}
    assert drawn == {"mine, b=1": [10, 55, 100], "mine, b=2": [15, 60, 100]}


def test_the_papers_ablation_and_efficiency_stand_beside_ours():
    scores = {method: {"accuracy": [1, 1, 1, 0]} for method in ("vanilla", "prism", "prism:uniform:independent")}
    costs = {"vanilla": {"seconds": 2}, "prism": {"seconds": 3}}
    for text in forms(restated(made_up(scores, tasks=["biasbios"], costs={"biasbios": costs}))):
        assert "Paper, Qwen3-4B-Base (%)" in text and "prism:uniform:independent 75.0 (19.4, 99.4) 91.4 88.5" in text
        assert "biasbios prism 1.50× 1.26×" in text and "Ge et al." in text
    assert not any("aper" in text for text in forms(restated(made_up(scores))))
    assert paper_score("Qwen/Qwen3-8B-Base", "biasbios", "prism:projection=independent", "accuracy") == 0.889
    assert paper_score("Qwen/Qwen3-14B-Base", "biasbios", "prism:independent", "accuracy") is None


BOXES = "each => each.map((one) => one.getBoundingClientRect().toJSON())"


def is_on_screen(locator):
    boxes = locator.evaluate_all(BOXES)
    return boxes and all(box["width"] and 0 <= box["left"] < box["right"] <= 390 for box in boxes)


def test_the_page_labels_its_points_and_keeps_the_answer_on_a_phones_screen(look, tmp_path):
    (tmp_path / "report.html").write_text(results_page(harmful(MANY, edges=["pasta"]), CELLS), "utf-8")
    tab = look(tmp_path / "report.html")
    assert is_on_screen(tab.locator(".scores").first.locator("td"))
    charts = tab.locator(".charts").first
    assert charts.locator(".ring").count() == 1
    for chart in charts.locator("svg.chart").all():
        labels = chart.locator(".label")
        assert "0.5×" in labels.all_text_contents() and "4×" in labels.all_text_contents()
        for one, other in itertools.combinations(labels.evaluate_all(BOXES), 2):
            assert (
                max(
                    abs(one[at] + one[size] / 2 - other[at] - other[size] / 2) - (one[size] + other[size]) / 2
                    for at, size in (("x", "width"), ("y", "height"))
                )
                > -2
            )


def test_the_page_of_a_sweep_over_the_learning_pairs_reads_well(look, tmp_path):
    values = {f"prism:learning_pairs={count}": {"learning_pairs": count} for count in (10, 25, 50, 100)}
    scores = {label: {"accuracy": np.arange(40) < 15 + 5 * place} for place, label in enumerate(["vanilla", *values])}
    sweep = {"task": "facts", "method": "prism", "settings": ["learning_pairs"], "labels": list(values)}
    (tmp_path / "report.html").write_text(
        results_page(restated(made_up(scores, values=values, sweeps=[sweep])), []), "utf-8"
    )
    assert look(tmp_path / "report.html").locator(".chart text").all_text_contents()[-5:] == [
        "10",
        "25",
        "50",
        "100",
        "learning_pairs",
    ]


def test_the_gate_catches_a_rise_in_harm_and_its_page_puts_that_first(cli, look, tmp_path):
    old, new = store(harmful(), tmp_path / "old"), store(harmful(METHODS | {"prism": (6, 5)}), tmp_path / "new")
    done = cli("compare", old, new, "--html", tmp_path / "gate.html")
    fallen = [line.split()[2] for line in done.stdout.splitlines() if "REGRESSION" in line]
    assert done.returncode == 1 and set(fallen) == {"specificity", "specificity_margin", "both", "both_margin"}
    assert "more than 1 percentage point, or 0.01 in a metric that is not in percent" in done.stdout
    first = look(tmp_path / "gate.html").locator("tbody tr").first
    assert (
        "REGRESSION" in first.inner_text()
        and "specificity (%)" in first.inner_text()
        and is_on_screen(first.locator("td"))
    )
