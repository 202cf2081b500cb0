import copy
import json
from pathlib import Path
from statistics import fmean

import pytest

from steering.evals.results.format import Results
from steering.evals.results.report import results_page
from steering.evals.results.tables import as_markdown, results_sections

# SmolLM2-135M-Instruct on 24 CounterFact test cases, as version 1 of the format holds it.
STORED = Path(__file__).parents[1] / "data" / "results-v1.json"


@pytest.fixture
def results():
    return json.loads(STORED.read_text())


@pytest.fixture
def compare(cli, tmp_path):
    def run(old, new, *options):
        for name, document in (("old.json", old), ("results.json", new)):
            (tmp_path / name).write_text(json.dumps(document))
        return cli("compare", tmp_path / "old.json", tmp_path, *options)

    return run


def rescored(results, method, metric, values):
    results = copy.deepcopy(results)
    scores = results["scores"]["counterfact"][method]
    scores[metric] = dict(zip(scores[metric], values, strict=True))
    (row,) = (row for row in results["rows"] if (row["method"], row["metric"]) == (method, metric))
    row["value"] = fmean(values)
    return results


def test_the_stored_file_opens_whole(results):
    loaded = Results.load(STORED)
    assert loaded.model_dump(by_alias=True) == results
    assert [row["n"] for row in results["rows"]] == [24] * 4
    for text in (as_markdown(results_sections(loaded)), results_page(loaded, [])):
        assert all(f"{100 * row['value']:.1f}" in text for row in results["rows"])


def test_a_run_passes_against_itself_and_fails_without_steering(compare, results):
    assert compare(results, results, "--margin", 0).returncode == 0
    off = rescored(results, "prism", "efficacy", results["scores"]["counterfact"]["vanilla"]["efficacy"].values())
    done = compare(results, off)
    assert done.returncode == 1 and "FAILED: 1 of 4" in done.stdout
    assert [line.split()[1:3] for line in done.stdout.splitlines() if "REGRESSION" in line] == [["prism", "efficacy"]]
    assert compare(off, results).returncode == compare(results, off, "--margin", 0.9).returncode == 0


@pytest.mark.parametrize("margin", [1, 5])
def test_a_margin_under_which_nothing_could_fail_is_refused(compare, results, margin):
    done = compare(results, results, "--margin", margin)
    assert done.returncode == 2 and f"--margin {margin / 100}" in done.stderr


def test_the_correction_counts_the_metrics(compare, results):
    # Four losses in 24 cases: t = −2.0 against the margin, so p = 0.028 alone and 0.11 among four metrics.
    old, new = (rescored(results, "prism", "efficacy", [0] * lost + [1] * (24 - lost)) for lost in (0, 4))
    done = compare(old, new)
    assert done.returncode == 0 and "lower, within noise" in done.stdout
    old["rows"] = [row for row in old["rows"] if (row["method"], row["metric"]) == ("prism", "efficacy")]
    assert compare(old, new).returncode == 1


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda run: run.update(protocol="released"), "their protocols"),
        (lambda run: run["tasks"]["counterfact"].update(data_hash="0"), "other data"),
        (lambda run: run["tasks"]["counterfact"].update(prompts_hash="0"), "other prompts"),
        (lambda run: run["rows"].pop(), "has no paraphrase of prism"),
        (lambda run: run["rows"][0].update(value=0.999), "disagree"),
        (lambda run: run.pop("scores"), "'scores' is missing"),
        (lambda run: run.update(rows=[7]), "is damaged (rows.0"),
        (lambda run: run.update(version=2), "upgrade"),
        (lambda run: run.clear(), "not a steering-results file"),
    ],
)
def test_runs_that_are_not_comparable(compare, results, change, problem):
    change(other := copy.deepcopy(results))
    done = compare(results, other)
    assert done.returncode == 2 and problem in done.stderr


def test_bench_writes_what_compare_reads(bench, cli):
    first, shorter = bench("--limit", 3), bench("--limit", 2, out="shorter")
    assert cli("compare", first.out, first.out / "results.json").returncode == 0
    assert cli("compare", first.out, shorter.out).returncode == 2
