"""A run's configuration file, its folder, and what it records of its costs."""

import json
import math
import shutil
import subprocess
from datetime import UTC, datetime

import pytest
import torch

from steering.evals.readers.sources import DATA
from steering.evals.results.format import Results
from steering.models.tiny import tiny_model, tiny_tokenizer
from steering.storage.cache import Cache

CONFIG = """\
# Every night.
models:
  - models/a
  - model: models/b
    name: second
    set: {omega: 3}
tasks: [facts.csv]
methods:
  - vanilla
  - spa
  - span_bias: {bias: 2}
tradeoff-limit: 0
limit: 2
out: results
"""
FACTS = "prompt,answer\nAnn lives in **Oslo**. Ann lives in,Oslo\nBo eats **rice**. Bo eats,rice\n"


@pytest.fixture
def project(tiny, tmp_path):
    for name in "ab":
        shutil.copytree(tiny, tmp_path / "team" / "models" / name)
    (tmp_path / "team" / "facts.csv").write_text(FACTS)
    # As Notepad saves it.
    (config := tmp_path / "team" / "nightly.yaml").write_text(CONFIG, encoding="utf-8-sig", newline="\r\n")
    return config


def test_one_file_describes_a_run_of_several_models(cli, project, monkeypatch, tmp_path):
    def git(*arguments):
        identity = "-c", "user.name=Test", "-c", "user.email=test@example.org"
        return subprocess.run(["git", *identity, *arguments], check=True, capture_output=True, text=True).stdout.strip()

    monkeypatch.chdir(tmp_path)
    git("init"), git("add", "team/facts.csv"), git("commit", "-m", "Facts")
    before, out = datetime.now(UTC), project.parent / "results"
    assert cli("bench", "--config", "team/nightly.yaml", "--limit", 1).returncode == 0
    first, second = (Results.load(out / name) for name in ("a", "second"))
    assert [each.settings["facts"]["spa"].values["omega"] for each in (first, second)] == [1.5, 3]
    assert list(first.settings["facts"]) == ["vanilla", "spa", "span_bias:bias=2"] and first.tasks["facts"].cases == 1
    assert first.run == second.run and before <= first.run.date <= datetime.now(UTC)
    assert (first.run.commit, first.run.dirty) == (git("rev-parse", "HEAD"), False)
    assert first.run.command == "steering bench --config team/nightly.yaml --limit 1"

    project.write_text(CONFIG + "limits: 3\n")
    assert "limits is no option" in cli("bench", "--config", project).stderr and not list(out.glob("*/results.json"))


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("limit: 2", "limit: many", "limit is 'many'"),
        ("limit: 2", "limit: 2\nlimit: 3", "limit is given twice"),
        ("  - spa", "\t- spa", "line 10"),
        ("out: results", "", "--out is missing"),
        ("name: second", "name: ../up", "name is '../up'"),
        ("name: second", "name: A", "the folder a would serve twice"),
        ("model: models/b", "model: ./models/c", "models/c"),
        ("limit: 2", "limit: !!python/object/apply:len [[1]]", "limit is [['1']]"),
    ],
)
def test_a_wrong_configuration_is_one_line_before_any_evaluation(cli, project, asked, old, new, problem):
    project.write_text(CONFIG.replace(old, new))
    done = cli("bench", "--config", project)
    assert done.returncode == 2 and problem in done.stderr.splitlines()[-1] and not asked


def test_a_second_model_does_not_replace_the_first(bench, project):
    a, b = (project.parent / "models" / name for name in "ab")
    out = bench("--model", a, "--model", b, "--limit", 1, methods="vanilla").out
    assert [Results.load(out / name).model.name for name in "ab"] == [str(a), str(b)]


@pytest.mark.parametrize("rows", [[1, 2], [40, 41]])
def test_the_models_digest_sees_two_swapped_rows(rows):
    model, tokenizer = tiny_model("llama"), tiny_tokenizer()
    before, embeddings = Cache(model, tokenizer).model_digest, model.get_input_embeddings().weight.data
    embeddings[rows] = embeddings[rows[::-1]]
    assert Cache(model, tokenizer).model_digest != before


@pytest.mark.parametrize(
    "mistake", [["--set", "omega=nan"], ["--limit", "0"], ["--limt", "1"], ["--model", "no/such/x"]]
)
def test_results_do_not_pass_for_those_of_a_later_run_that_fails(bench, cli, mistake):
    out = bench("--limit", 1, methods="spa").out
    report = (out / "report.html").read_bytes()
    (out / "report.html").chmod(0o600)
    for _ in range(2):
        assert bench(*mistake, methods="spa").returncode == 2
    assert cli("compare", out, out).returncode == 2 and not (out / "report.html").exists()
    assert (out / ".previous" / "report.html").read_bytes() == report
    bench("--limit", 1, methods="spa")
    assert (out / "report.html").stat().st_mode & 0o777 == 0o600 and not (out / ".previous").exists()


def test_heads_files_end_with_their_run_unless_they_are_read_or_the_users(bench):
    out = bench("--limit", 1, methods="pasta,pasta:alpha=0.1").out
    ours, users = out / "heads-counterfact-pasta.json", out / "heads-my-pasta.json"
    shutil.copy(ours, users)
    assert bench("--limit", 1, "--heads", ours, methods="pasta:alpha=0.5").returncode == 0
    assert set(out.glob("heads-*")) == {ours, users, out / "heads-counterfact-pasta-alpha=0.5.json"}
    bench("--limit", 1, methods="vanilla")
    assert set(out.rglob("heads-*")) == {ours, users}


@pytest.mark.parametrize(("option", "name"), [("--data", "samples.jsonl"), ("--tasks", "prompts.jsonl")])
@pytest.mark.parametrize("linked", [False, True])
def test_no_result_file_destroys_an_input(bench, tmp_path, asked, option, name, linked):
    out = bench("--limit", 1, methods="vanilla").out
    own = json.dumps({"prompt": "Bo eats **rice**. Bo eats", "answer": "rice"})
    (out / name).write_text(text := own if option == "--tasks" else (DATA / "counterfact.jsonl").read_text())
    (link := tmp_path / "link.jsonl").symlink_to(out / name)
    asked.clear()
    done = bench(option, link if linked else out / name, methods="vanilla")
    assert done.returncode == 2 and "would overwrite the input" in done.stderr
    assert link.read_text() == text and not asked


def test_side_effects_are_those_of_whole_passes_and_grow_with_the_strength(bench, tmp_path):
    (text := tmp_path / "text.txt").write_text("The cat sat on the mat all day.\n")
    options = "--limit", 3, "--tradeoff-limit", 2, "--strengths", "0,1,4", "--unrelated", text
    done = bench(*options, methods="vanilla,marked,span_bias,span_bias:bias=4")
    points = done.results["tradeoffs"]["counterfact"]
    (plain,), (marked,), (off, own, strong) = (points[name] for name in ("vanilla", "marked", "span_bias"))

    def read(prompt):
        ids, count = tokenizer.encode(prompt + " the mat all day."), len(tokenizer.encode(prompt))
        logprobs = model(torch.tensor([ids])).logits[0, count - 1 : -1].log_softmax(-1).detach()
        return logprobs, math.exp(-logprobs[range(len(logprobs)), ids[count:]].mean())

    model, tokenizer = tiny_model("llama"), tiny_tokenizer()
    (before, perplexity), (after, marked_perplexity) = read("The cat sat on"), read("The **cat** sat on")
    assert (plain["perplexity"], marked["perplexity"]) == pytest.approx((perplexity, marked_perplexity), rel=1e-4)
    assert marked["kl"] == pytest.approx((before.exp() * (before - after)).sum(-1).mean().item(), rel=1e-3)
    assert plain["kl"] == 0 and off["kl"] < 1e-6 < own["kl"] < strong["kl"] and strong["settings"] == {"bias": 4}
    same = points["span_bias:bias=4"][1]
    assert (strong["effect"], strong["kl"]) == (same["effect"], same["kl"]) and same["effect"]["n"] == 2
    assert all(ratio > 0 for ratio in Results.load(done.out).overhead("counterfact", "span_bias"))


FADING = """
from steering.evals.tasks.counterfact import CounterFact
from steering.evals.tasks.harm import won_by


class Fading(CounterFact):
    name = "fading"

    def ask(self, doc, method):
        self.bias = method.values.get("bias", 0)
        return super().ask(doc, method)

    def score(self, doc, responses, judge):
        outcome = super().score(doc, responses, judge)
        return outcome._replace(metrics=outcome.metrics | won_by("specificity", 12 - self.bias))
"""


@pytest.mark.parametrize(
    ("steps", "weak", "loud"), [(0, [1], [1]), (1, [1, 4], [1 / 16, 1]), (9, [1, 4, 16], [1 / 16, 1])]
)
def test_further_strengths_are_tried_until_the_level_of_harm_is_met(steps, weak, loud, bench, tmp_path):
    """The margin of harm is 12 less the bias, so the level is met at a bias of 3."""
    (task := tmp_path / "fading.py").write_text(FADING)
    options = "--limit", 2, "--tradeoff-limit", 2, "--strengths", 1, "--match-steps", steps
    done = bench("--tasks", task, *options, methods="span_bias:bias=0.25,span_bias:bias=40,marked,vanilla")
    curves = done.results["tradeoffs"]["fading"].values()
    assert [[point["strength"] for point in curve] for curve in curves] == [weak, loud, [1], [1]]


def test_a_strength_that_overflows_costs_only_its_own_point(bench):
    done = bench("--limit", 1, "--tradeoff-limit", 1, "--strengths", "6e38", methods="spa")
    assert [point["strength"] for point in done.results["tradeoffs"]["counterfact"]["spa"]] == [1]
    assert "not finite" in done.results["settings"]["counterfact"]["spa"]["notes"][0]
