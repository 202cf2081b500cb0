"""The emotion task through `bench`, `compare` and lm-eval, held to the public CCS functions."""

import json
from importlib.resources import files
from statistics import fmean

import pytest
import torch
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from steering import SteeringError, learn_ccs, learn_prism
from steering.evals.harness.model import SteeredLM
from steering.evals.run import runner
from steering.evals.tasks.confounds import confounds
from steering.evals.tasks.goemotions import WORDS, GoEmotions
from steering.evals.tasks.task import TaskOptions
from steering.models.loading import load_model

pytestmark = pytest.mark.filterwarnings("ignore::steering.SteeringWarning")

SAMPLE = TaskOptions("sample")
TASK = GoEmotions(SAMPLE)


@pytest.fixture
def emotions(bench):
    return lambda *options, **more: bench("--tasks", "goemotions", "--limit", 2, "--batch-size", 12, *options, **more)


@torch.no_grad()
def log_probability(model, tokenizer, context, continuation):
    ids, start = torch.tensor(tokenizer(context + continuation).input_ids), len(tokenizer(context).input_ids)
    return model(ids[None]).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids[start:, None]).sum().item()


def test_every_number_follows_from_the_public_functions(emotions, tiny):
    settings = [part for each in ("alpha=0.7", "layer=1", "texts=6", "k=4", "r=0.5") for part in ("--set", each)]
    done = emotions(*settings, methods=",".join(TASK.methods))
    samples = {(one["method"], one["id"]): one["metrics"] for one in done.samples}
    model, tokenizer = load_model(tiny, device="cpu")
    texts, case = {name: each[:6] for name, each in TASK.classes.items()}, TASK.cases[1]
    recipe = {"target": "anger", "layer": 1, "k": 4, "r": 0.5, "neutral": "neutral"}
    confound = next(confounds(TASK.classes, TASK.held_out, 6))
    plain = learn_ccs(model, tokenizer, texts, **recipe)
    mixtures = ([text for part in parts for text in part] for parts in confound.mixtures)
    skewed = [learn_ccs(model, tokenizer, texts | {"anger": each}, **recipe) for each in mixtures]
    topic = {"anger": confound.on_topic, "neutral": confound.off_topic}
    direction = learn_ccs(model, tokenizer, topic, method="mean_difference", **recipe).vector
    first, *rest = case["comment"].split()
    for method in ("ccs", "mean_difference", "unprojected"):
        with plain.refit(method=method, target="fear").apply(model, alpha=0.7):
            words = [log_probability(model, tokenizer, case["prompt"], f" {word}") for word in WORDS.values()]
            comment = log_probability(model, tokenizer, first, " " + " ".join(rest))
        chances = torch.tensor(words, dtype=torch.float64).exp()
        expected = {
            "target_share": (chances[3] / chances.sum()).item(),
            "target_probability": chances[3].item(),
            "others_probability": (chances.sum() - chances[3]).item(),
            "log_perplexity": -comment / len(rest),
        }
        close = pytest.approx(expected, rel=1e-3, abs=0)
        for name in (method, "vanilla"):
            found = samples[name, "1-prompt-fear"] | samples[name, "1-comment-fear"]
            assert ({metric: found[metric] for metric in expected} == close) == (name == method)
        cosines = {
            f"topic_cosine_at_{percent}": torch.cosine_similarity(
                each.refit(method=method).vector, direction, dim=0
            ).item()
            for percent, each in zip((0, 30, 60, 90), skewed, strict=True)
        }
        assert samples[method, "anger-games"] == pytest.approx(cosines, abs=1e-4)


def test_positions_are_a_setting(emotions, tiny):
    done = emotions("--set", "texts=6", "--set", "layer=1", methods="unprojected:alpha=0.7:positions=generated")
    (sample,) = (one["metrics"] for one in done.samples if one["id"] == "1-comment-fear" and one["method"] != "vanilla")
    (model, tokenizer), (first, *rest) = load_model(tiny, device="cpu"), TASK.cases[1]["comment"].split()
    texts = {name: each[:6] for name, each in TASK.classes.items()}
    ccs = learn_ccs(model, tokenizer, texts, target="fear", layer=1, method="unprojected")
    after = torch.arange(len(tokenizer(" ".join([first, *rest])).input_ids)) >= len(tokenizer(first).input_ids)
    with ccs.apply(model, alpha=0.7, positions=after[None]):
        expected = -log_probability(model, tokenizer, first, " " + " ".join(rest)) / len(rest)
    assert sample["log_perplexity"] == pytest.approx(expected, rel=1e-4)


def test_a_sweep_is_reported_and_resumes(emotions, monkeypatch):
    done = emotions("--set", "texts=6", methods="vanilla,ccs,unprojected:alpha=0")
    scores = done.results["scores"]["goemotions"]
    assert list(scores)[1:5] == [f"ccs:alpha={alpha}" for alpha in (0.05, 0.1, 0.2, 0.4)]
    assert len({fmean(each["log_perplexity"].values()) for each in list(scores.values())[:5]}) == 5
    assert scores["unprojected:alpha=0"]["log_perplexity"] == pytest.approx(scores["vanilla"]["log_perplexity"])
    assert list(scores["vanilla"]["target_share"].values()) == pytest.approx([1 / 6] * 2)
    assert all(title in (done.out / "report.html").read_text() for title in ("swept settings", "steering goes"))
    assert "ccs:alpha=0.2" in (done.out / "results.md").read_text()
    monkeypatch.delattr(runner, "answer")
    monkeypatch.delattr("steering.methods.ccs.method.learn_moments")
    again = emotions("--set", "texts=6", methods="ccs:alpha=0.2")
    assert again.results["scores"]["goemotions"] == {"ccs:alpha=0.2": scores["ccs:alpha=0.2"]}


def test_compare_fails_when_perplexity_rises_and_not_when_it_falls(emotions, cli, tmp_path):
    done = emotions(methods="vanilla")
    done.results["rows"] = [row for row in done.results["rows"] if row["metric"] == "log_perplexity"]
    (tmp_path / "old.json").write_text(json.dumps(done.results))
    for shift, status in ((0.5, 1), (-0.5, 0)):
        results = json.loads(json.dumps(done.results))
        scores = results["scores"]["goemotions"]["vanilla"]["log_perplexity"]
        scores |= {case: value + shift for case, value in scores.items()}
        results["rows"][-1]["value"] += shift
        (path := tmp_path / "new.json").write_text(json.dumps(results))
        # Two cases give p = 1/4 at best.
        assert cli("compare", tmp_path / "old.json", path, "--level", 0.3).returncode == status


def test_lm_eval_agrees_with_bench(emotions, tiny):
    rows = emotions("--main-metric-only", methods="vanilla,ccs:alpha=0.7").results["rows"]
    benched = {row["method"]: row["value"] for row in rows if row["metric"] == "target_probability"}
    assert benched["vanilla"] / benched["ccs:alpha=0.7"] != pytest.approx(1, rel=0.01)
    tasks = str(files("steering.evals") / "tasks")
    manager = TaskManager(include_path=tasks, include_defaults=False, metadata={"data": "sample"})
    options = {"limit": 24, "task_manager": manager, "bootstrap_iters": 0}
    stock, ours = (
        HFLM(tiny, device="cpu", batch_size=16),
        SteeredLM(tiny, "ccs", alpha=0.7, device="cpu", batch_size=16),
    )
    for lm, probability in zip((stock, ours), benched.values(), strict=True):
        results = simple_evaluate(lm, tasks=["goemotions"], **options)
        assert results["results"]["goemotions"]["target_probability,none"] / probability == pytest.approx(1, rel=1e-4)
        assert results["higher_is_better"]["goemotions"]["log_perplexity"] is False
    with pytest.raises(SteeringError, match="learns from a task's labelled texts"):
        simple_evaluate(ours, tasks=["counterfact"], **options)


def test_an_artifact_serves_the_methods_of_its_own_task(emotions, tiny, few_pairs, tmp_path):
    loaded, texts = load_model(tiny, device="cpu"), {name: each[:6] for name, each in TASK.classes.items()}
    learn_ccs(*loaded, texts, target="joy", layer=1, k=4).save(tmp_path / "ccs")
    learn_prism(*loaded, few_pairs, delta_min=0).save(tmp_path / "prism")
    given = emotions("--main-metric-only", "--artifact", tmp_path / "ccs", methods="ccs:alpha=0.7")
    both = "--tasks", "goemotions,counterfact", "--methods", "prism,ccs:alpha=0.7:layer=1:k=4:texts=6"
    learned = emotions("--main-metric-only", "--artifact", tmp_path / "prism", *both, methods="", out="learned")
    for one, other in zip(given.samples, learned.samples[:12], strict=True):
        assert one["responses"] == pytest.approx(other["responses"], abs=1e-3)
    assert learned.results["settings"]["counterfact"]["prism"]["inputs"]["artifact"].startswith("prism ")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("k=1.5", "k is 1.5; it must be a valid integer"),
        ("k=4000", "from 1 to the model's width"),
        ("r=-1", "r is -1"),
        ("texts=2", "texts is 2; it must be greater than or equal to 6"),
        ("layer=all", "layer is all; it must"),
        ("layer=99", "no layer 99"),
    ],
)
def test_bad_settings_are_refused_before_any_work(emotions, setting, message):
    done = emotions("--set", setting, methods="vanilla,ccs")
    assert done.returncode == 2
    assert message in done.stderr
    assert not (done.out / "progress").exists()


def test_side_effects_count_every_emotion_however_few_the_passages(emotions, tmp_path):
    def kl(passages):
        (text := tmp_path / "text.txt").write_text("The cat sat on the mat all day.\n" * passages)
        options = "--main-metric-only", "--tradeoff-limit", 1, "--strengths", 1, "--unrelated", text
        done = emotions(*options, methods="mean_difference:alpha=1:texts=6")
        return done.results["tradeoffs"]["goemotions"]["mean_difference:alpha=1:texts=6"][0]["kl"]

    assert 0 < kl(1) == pytest.approx(kl(len(WORDS)), rel=1e-4)
