"""One file and one registry line, or an entry point, make a method work in `generate`, `bench` and lm-eval."""

import json
import subprocess
import sys
from importlib import import_module
from importlib.resources import files

import pytest
import torch
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

import steering
from steering import methods
from steering.evals.harness import SteeredLM
from steering.evals.tasks import CounterFact
from steering.evals.tasks.task import TEST, TaskOptions
from steering.models.tiny import save_tiny, tiny_model, tiny_tokenizer

TOKENIZER, BIAS = tiny_tokenizer(), 3.0
# Another package's method with an artifact of its own: it "learns" the bias that it is told.
PACKAGE = '''
from dataclasses import dataclass

import torch

from steering.engines.values import AttentionBias
from steering.methods.method import Learning, Method, Options
from steering.storage.artifact import Artifact
from steering.storage.format import write


@dataclass
class Stored(Artifact):
    kind, title, provenance = "theirs", "Theirs", None
    bias: torch.Tensor

    def save(self, path):
        write(path, None, {"kind": self.kind}, {"bias": self.bias})

    @classmethod
    def restore(cls, stored):
        return cls(stored.tensor("bias", "B"))


class Told(Learning):
    """A bias."""

    amount: float

    def learner(self, config):
        return lambda model, tokenizer, sharded: Stored(torch.tensor([self.amount]))


class Theirs(Method):
    class Settings(Options):
        factor: float = 1.0

    uses, artifact_class, learning = ("artifact",), Stored, Told

    def steering(self):
        return [AttentionBias(dict.fromkeys(range(4), self.settings.factor * self.artifact.bias))]
'''


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(save_tiny("llama", tmp_path_factory.mktemp("model")))


@pytest.fixture
def package(tmp_path, monkeypatch):
    (info := tmp_path / "site" / "theirs-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[steering.methods]\ntheirs = their_method:Theirs\n")
    (info.parent / "their_method.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(info.parent)
    methods.registry.cache_clear()
    yield info
    methods.registry.cache_clear()
    sys.modules.pop("their_method", None)


@pytest.fixture(params=["span_bias", "theirs"])
def chosen(request, cli, folder, tmp_path):
    """A method's name, settings and files, each of which add `BIAS`."""
    if request.param == "span_bias":
        return "span_bias", {"bias": BIAS}, {}
    request.getfixturevalue("package")
    assert cli("learn", "theirs", "--model", folder, "--amount", BIAS / 2, "--out", tmp_path / "a").returncode == 0
    assert steering.load(tmp_path / "a").bias == BIAS / 2
    return "theirs", {"factor": 2}, {"artifact": str(tmp_path / "a")}


@pytest.fixture(scope="module")
def by_formula():
    """The log-probabilities of a whole pass over one row, with an attention that is written out."""
    model = tiny_model("llama")

    @torch.no_grad()
    def logprobs(ids, mask, bias=BIAS):
        def attention(module, query, key, value, attention_mask, scaling, **_):
            key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
            logits = query @ key.mT * scaling + attention_mask
            logits[..., : len(mask)] += bias * mask
            return (logits.softmax(-1) @ value).transpose(1, 2), None

        AttentionInterface.register("biased_by_formula", attention)
        AttentionMaskInterface.register("biased_by_formula", eager_mask)
        model.set_attn_implementation("biased_by_formula")
        return model(torch.tensor([ids])).logits[0].log_softmax(-1)

    return logprobs


@pytest.fixture(scope="module")
def likelihoods(by_formula):
    """Of the requests of the sample's first two facts."""
    task, scores = CounterFact(TaskOptions("sample")), {BIAS: [], 0: []}
    for _, prompt, label in (request for doc in task.docs(TEST, 2) for request in task.requests(doc)):
        (mask,), ids = (
            steering.encode(TOKENIZER, prompt.text, spans=[prompt.spans])[1],
            TOKENIZER.encode(prompt.text + label),
        )
        for bias, each in scores.items():
            each.append(by_formula(ids, mask, bias)[range(len(mask) - 1, len(ids) - 1), ids[len(mask) :]].sum().item())
    assert scores[BIAS] != pytest.approx(scores[0], abs=0.1)
    return pytest.approx(scores[BIAS], abs=2e-4)


def flags(values):
    return [f"--{name}={value}" for name, value in values.items()]


def test_generate(chosen, cli, folder, by_formula, monkeypatch):
    (name, settings, inputs), prompt, shown = chosen, "Ann left. **She lives in Oslo.** Ann lives in", []
    monkeypatch.setattr(import_module("steering.cli.generate"), "_show", lambda notes, answers: shown.append(answers))
    options = flags(settings | (inputs or {"method": name}))
    assert cli("generate", prompt, "--model", folder, "--max-new-tokens", 6, *options).returncode == 0
    (batch, (mask,)), expected = steering.encode(TOKENIZER, prompt), {}
    for title, bias in (("Plain", 0), ("Steered", BIAS)):
        ids = batch.input_ids[0].tolist()
        for _ in range(6):
            ids.append(by_formula(ids, mask, bias)[-1].argmax().item())
        expected[title] = TOKENIZER.decode(ids[-6:], skip_special_tokens=True)
    assert shown == [expected] and expected["Plain"] != expected["Steered"]


def test_bench(chosen, cli, folder, likelihoods, tmp_path):
    name, settings, inputs = chosen
    options = {"model": folder, "tasks": "counterfact", "methods": name, "data": "sample", "limit": 2, "out": tmp_path}
    assert cli("bench", *flags(options | inputs), *(f"--set={key}={settings[key]}" for key in settings)).returncode == 0
    samples = map(json.loads, (tmp_path / "samples.jsonl").read_text().splitlines())
    assert [score for sample in samples for score in sample["responses"]] == likelihoods


def test_lm_eval(chosen, folder, likelihoods):
    name, settings, inputs = chosen
    tasks = str(files("steering.evals") / "tasks")
    manager = TaskManager(include_path=tasks, include_defaults=False, metadata={"data": "sample"})
    lm = SteeredLM(folder, name, **settings, **inputs, device="cpu", batch_size=16)
    samples = simple_evaluate(lm, tasks=["counterfact"], limit=2, task_manager=manager, bootstrap_iters=0)["samples"]
    assert [score for sample in samples["counterfact"] for score, _ in sample["filtered_resps"]] == likelihoods


def test_a_broken_package_stops_only_its_own_method_and_replaces_none(package, cli, folder):
    (package / "entry_points.txt").write_text("[steering.methods]\nbroken = absent:Method\nspa = their_method:Theirs\n")
    with pytest.warns(steering.SteeringWarning, match="the method broken does not load"):
        works, fails = (cli("generate", "a **b** c", "--model", folder, "--method", name) for name in ("spa", "broken"))
    assert (works.returncode, fails.returncode) == (0, 2) and "uninstall its package" in fails.stderr


def test_inspect_reads_another_packages_artifact(package, cli, folder, tmp_path):
    cli("learn", "theirs", "--model", folder, "--amount", 1, "--out", tmp_path / "a")
    done = cli("inspect", tmp_path / "a")
    assert done.returncode == 0 and "Theirs" in done.stdout


def test_an_artifact_of_a_method_that_is_not_installed_is_named(package, cli, folder, tmp_path):
    cli("learn", "theirs", "--model", folder, "--amount", 1, "--out", tmp_path / "a")
    (package / "entry_points.txt").unlink()
    methods.registry.cache_clear()
    with pytest.raises(steering.SteeringError, match="unknown kind 'theirs'; install the package"):
        steering.load(tmp_path / "a")


def test_listing_the_methods_imports_none():
    code = "import sys, steering.cli, steering.methods as m; print(*m.registry(), *sys.modules)"
    words = set(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split())
    assert "span_bias" in words and not words & {"torch", "transformers", "lm_eval", "steering.methods.method"}
