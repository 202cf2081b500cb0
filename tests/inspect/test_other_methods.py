"""`inspect` and `export` on the artifact of a method that another package adds."""

import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from steering import methods
from steering.artifacts.audit.file import ArtifactFile, located
from steering.methods.method import Method
from steering.storage.artifact import Artifact, Doubt
from steering.storage.format import write


@dataclass
class Bias(Artifact):
    kind, title, provenance = "bias", "Bias", None

    values: torch.Tensor

    def save(self, path):
        write(Path(path), None, {"kind": self.kind}, {"values": self.values})

    @classmethod
    def restore(cls, stored):
        return cls(stored.tensor("values", "D"))

    def doubts(self):
        return [] if self.values.any() else [Doubt("zero", "the bias is zero")]


class BiasFile(ArtifactFile):
    def findings(self):
        places = [f"channel {at}" for at, value in enumerate(self.artifact.values) if value < 0]
        yield located("positive", places, "none is negative", "negative")


class BiasMethod(Method):
    artifact_class = Bias


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(sys.modules, "plug_in", SimpleNamespace(BiasMethod=BiasMethod, BiasFile=BiasFile))
    monkeypatch.setitem(methods.registry(), "bias", "plug_in:BiasMethod")


def test_its_doubts_are_findings(inspect, tmp_path):
    assert inspect(Bias(torch.ones(3))).warned == {}
    run = inspect(Bias(torch.zeros(3)), "--html", tmp_path / "page.html")
    assert (run.returncode, run.warned) == (0, {"learning": []})
    assert "the bias is zero" in (tmp_path / "page.html").read_text("utf-8")


def test_it_can_bring_checks_of_its_own(inspect, monkeypatch):
    monkeypatch.setattr(BiasMethod, "inspector", "plug_in:BiasFile")
    assert inspect(Bias(torch.tensor([1.0, -1.0]))).failed == {"positive": ["channel 1"]}


def test_what_it_lacks_is_refused(inspect, cli, saved, tmp_path):
    bias = Bias(torch.ones(3))
    assert "cannot be compared" in inspect(bias, bias).stderr
    assert "has no exports" in cli("export", saved(bias), "--format", "gguf", "--out", tmp_path / "out").stderr
