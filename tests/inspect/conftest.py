import copy
import itertools
import json
import warnings

import pytest
import torch

import steering
from steering.models.pairs import read_pairs
from steering.models.tiny import tiny_model, tiny_tokenizer


@pytest.fixture(scope="session")
def originals():
    """Layer 0 is gated, and every other head steers."""
    model, tokenizer, records = tiny_model("llama"), tiny_tokenizer(), [fields for _, fields in read_pairs()[:60]]
    texts = {part: [fields[f"{part}_2"] for fields in records] for part in ("context", "question", "answer")}
    with warnings.catch_warnings(action="error", category=steering.SteeringWarning):
        artifacts = {
            kind: learn(model, tokenizer, records[:8], gamma=0.9, delta_min=0.01)
            for kind, learn in (("prism", steering.learn_prism), ("seka", steering.learn_seka))
        }
        return artifacts | {"ccs": steering.learn_ccs(model, tokenizer, texts, target="answer", layers="0-3", k=8)}


@pytest.fixture
def fresh(originals):
    """A copy that a test may damage."""
    return lambda kind: copy.deepcopy(originals[kind])


@pytest.fixture
def saved(tmp_path):
    """The file of an artifact, or of a dictionary in the authors' format."""
    numbers = itertools.count()

    def save(item):
        if isinstance(item, dict):
            torch.save(item, path := tmp_path / f"{next(numbers)}.pt")
        elif hasattr(item, "save"):
            item.save(path := tmp_path / f"{next(numbers)}.safetensors")
        else:
            path = item
        return path

    return save


@pytest.fixture
def inspect(cli, saved, tmp_path):
    """The run, with its JSON `report`, the `failed` checks with their places, and the `differing` heads."""

    def run(*items):
        result = cli("inspect", *map(saved, items), "--json", tmp_path / "report.json")
        if result.returncode == 2:
            assert len(result.stderr.splitlines()) == 1
            return result
        result.report = json.loads((tmp_path / "report.json").read_text())
        assert result.report["passed"] == (result.returncode == 0)
        findings = [finding for file in result.report["files"] for finding in file["findings"]]
        result.failed = {each["check"]: each["places"] for each in findings if each["status"] == "failed"}
        result.warned = {each["check"]: each["places"] for each in findings if each["status"] == "warning"}
        heads = (result.report["comparison"] or {}).get("heads", [])
        result.differing = {(h["channel"], h["layer"], h["head"]): h["difference"] for h in heads if h["difference"]}
        return result

    return run


@pytest.fixture(scope="session")
def as_authors():
    """The keys of a Prism, as the authors' code stores them."""
    return lambda prism: {
        "layers": list(prism.layers),
        "proj": prism.key.projector.clone(),
        "norm_diffs": prism.key.discriminability.float(),
        "min_diff": prism.delta_min,
    }
