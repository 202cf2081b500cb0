import re
from contextlib import nullcontext
from dataclasses import replace

import gguf
import pytest
import torch
from lm_eval.models.hf_steered import SteeredModel

import steering
from steering.artifacts.exports import export_seka
from steering.models.pairs import read_pairs
from steering.models.sites import sites
from steering.models.tiny import FAMILIES, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::steering.SteeringWarning")

TEXTS = {"cat": ["the cat sat on a mat", "a cat and the dog"], "Ann": ["Ann lives in Oslo", "Ann has moved to Paris"]}


@pytest.fixture
def export(cli, saved):
    return lambda artifact, format, out, *more: cli("export", saved(artifact), "--format", format, "--out", out, *more)


def fixed(ccs, alpha):
    return (alpha * ccs.mean_norm * ccs.vector / ccs.vector.norm()).float()


@pytest.mark.parametrize("layer", [1, 3])
def test_gguf_reads_back(layer, fresh, export, tmp_path):
    ccs = fresh("ccs").refit(layer=layer)
    run = export(ccs, "gguf", tmp_path / "v.gguf", "--alpha", -0.5)
    assert run.returncode == 0 and "fixed vector" in run.stdout and f"{ccs.mean_norm:.4g}" in run.stdout
    reader = gguf.GGUFReader(tmp_path / "v.gguf")
    names = "general.architecture", "controlvector.model_hint", "controlvector.layer_count"
    assert [reader.fields[name].contents() for name in names] == ["controlvector", "llama", 1]
    (tensor,) = reader.tensors
    assert (tensor.name, tensor.tensor_type) == (f"direction.{layer}", gguf.GGMLQuantizationType.F32)
    torch.testing.assert_close(torch.tensor(tensor.data), fixed(ccs, -0.5))


@pytest.mark.parametrize("family", FAMILIES)
def test_lm_evals_stock_model_adds_the_vector_to_the_right_block(family, export, tmp_path):
    model, tokenizer = tiny_model(family), tiny_tokenizer()
    ccs = steering.learn_ccs(model, tokenizer, TEXTS, target="cat", layer=1, method="unprojected")
    assert export(ccs, "lm-eval", tmp_path / "v.pt").returncode == 0
    ids = torch.tensor([tokenizer.encode("She was at the museum")])
    stock = SteeredModel(model, str(tmp_path / "v.pt"), device="cpu", tokenizer=tokenizer, backend="causal")
    with torch.no_grad():
        actual, plain = stock._model_call(ids), model(ids).logits
        with ccs.apply(model, alpha=0.2):
            scaled = model(ids).logits
        with sites(model)[1].block.register_forward_hook(lambda _, __, output: output + fixed(ccs, 0.2)):
            torch.testing.assert_close(actual, model(ids).logits)
    assert (actual - scaled).norm() < 0.5 * (plain - scaled).norm()

    assert export(ccs, "gguf", tmp_path / "v.gguf").returncode == 0
    hint = gguf.GGUFReader(tmp_path / "v.gguf").fields["controlvector.model_hint"].contents()
    assert hint in gguf.MODEL_ARCH_NAMES.values()


@pytest.mark.parametrize(
    ("flags", "tensors"),
    [([], {"k_proj", "v_proj", "k_norm_diffs", "v_norm_diffs"}), (["--keys-only"], {"proj", "norm_diffs"})],
)
def test_prism_in_the_authors_format_steers_alike(flags, tensors, fresh, export, inspect, tmp_path):
    (prism := fresh("prism")).key.weight[1, 0] = 3
    assert export(prism, "authors", path := tmp_path / "out.pt", *flags).returncode == 0
    assert torch.load(path, weights_only=True).keys() == tensors | {"layers", "min_diff"}
    assert inspect(prism, path).differing == {}
    assert steering.load(path).key.projector[2:].equal(prism.key.projector[2:])


def test_seka_becomes_two_files(fresh, export, tmp_path):
    seka = fresh("seka")
    assert export(seka, "authors", tmp_path / "m_pos_proj.pt").returncode == 0
    torch.testing.assert_close(steering.load(tmp_path / "m_neg_proj.pt").projectors, seka.projectors, rtol=0, atol=0)
    assert "would be read as it" in export(replace(seka, negative=None), "authors", tmp_path / "m_pos_proj.pt").stderr


def test_what_a_format_cannot_hold_is_refused(fresh, export, tmp_path):
    ccs, prism, out = fresh("ccs"), fresh("prism"), tmp_path / "out" / "v.pt"
    for arguments, message in (
        ((ccs.refit(layer=0), "gguf", out), "block 0"),
        ((ccs, "gguf", out, "--alpha", "nan"), "alpha is nan"),
        ((ccs, "lm-eval", out, "--alpha", "1e60"), "alpha is 1e+60"),
        ((ccs, "lm-eval", out.with_suffix(".bin")), "end it in .pt"),
        ((replace(ccs, vector=0 * ccs.vector), "gguf", out), "zero"),
        ((ccs, "authors", out), "use --format gguf or lm-eval"),
        ((prism, "gguf", out), "use --format authors"),
        ((prism, "authors", out, "--alpha", "1"), "--alpha is not for"),
        ((fresh("seka"), "authors", out), "_pos_proj.pt"),
    ):
        run = export(*arguments)
        assert run.returncode == 2 and message in run.stderr and not out.parent.exists()


def test_a_full_disk_leaves_the_earlier_file(fresh, export, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    (out := tmp_path / "v.gguf").write_text("earlier")
    monkeypatch.setattr(gguf.GGUFWriter, "write_tensors_to_file", fail)
    assert "No space left" in export(fresh("ccs"), "gguf", out).stderr
    assert out.read_text() == "earlier" and not list(tmp_path.glob(".*"))


def test_the_distance_from_ccs_is_measured_or_said_to_be_missing(fresh, export, tmp_path):
    ccs, model, tokenizer, out = fresh("ccs"), tiny_model("llama"), tiny_tokenizer(), tmp_path / "v.gguf"
    assert "was not measured" in export(ccs, "gguf", out).stdout
    assert export(ccs, "gguf", tmp_path / "no.gguf", "--model", tmp_path).returncode == 2
    assert not (tmp_path / "no.gguf").exists()

    for part in (model, tokenizer):
        part.save_pretrained(folder := tmp_path / "model")
    rows = [torch.tensor([tokenizer.encode(fields["context_1"])]) for _, fields in read_pairs()[:16]]

    @torch.no_grad()
    def predictions(steered):
        with steered:
            return torch.cat([model(ids).logits[0] for ids in rows]).log_softmax(-1)

    exact = predictions(ccs.apply(model, alpha=0.2))
    hook = sites(model)[ccs.layer].block.register_forward_hook(lambda _, __, output: output + fixed(ccs, 0.2))
    expected = [
        torch.nn.functional.kl_div(predictions(each), exact, reduction="batchmean", log_target=True).item()
        for each in (hook, nullcontext())
    ]
    at_home = replace(ccs, provenance=replace(ccs.provenance, model=str(folder)))
    for run in (export(ccs, "gguf", out, "--model", folder), export(at_home, "lm-eval", tmp_path / "v.pt")):
        assert [*map(float, re.findall(r"(\S+) nats", run.stdout))] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("layers", "flag"), [([0, 1, 2, 3], "all"), ([2, 3], "last2"), ([0, 1], "0,1"), ([1, 3], "1,3"), ([3, 2], "3,2")]
)
def test_the_export_names_the_layers_for_the_authors_loader(layers, flag, fresh, tmp_path):
    seka = fresh("seka")
    part = replace(seka, layers=tuple(layers), positive=seka.positive[layers], negative=seka.negative[layers])
    assert f"--layers {flag}." in export_seka(part, tmp_path / "m_pos_proj.pt")[-1]


def test_without_its_models_depth_the_layers_are_listed(fresh, as_authors, export, tmp_path):
    assert "--layers all." in export(fresh("prism"), "authors", tmp_path / "out.pt").stdout
    assert "--layers 0,1,2,3." in export(as_authors(fresh("prism")), "authors", tmp_path / "out.pt").stdout


@pytest.mark.parametrize("name", ["m_pos_proj_tanh.pt", "m_elu_pos_proj.pt", "m_pos_proj_squared (1).pt", "m_TANH.pt"])
def test_files_for_a_non_linear_edit_are_refused(name, fresh, export, inspect, tmp_path):
    seka = fresh("seka")
    for kind in ("prism", "seka"):
        assert "non-linear edit" in export(fresh(kind), "authors", tmp_path / name).stderr
    assert not (tmp_path / name).exists()
    for path in (tmp_path / name, tmp_path / "gelu_elusive_pos_proj.pt"):
        torch.save({"layers": list(seka.layers), "proj": seka.positive}, path)
    assert steering.load(path).positive.equal(seka.positive)
    with pytest.raises(steering.SteeringError, match="non-linear edit"):
        steering.load(tmp_path / name)
    assert "non-linear edit" in inspect(tmp_path / name).stderr
