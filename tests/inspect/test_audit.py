from dataclasses import replace

import pytest
import torch
from transformers import LlamaConfig

pytestmark = pytest.mark.filterwarnings("ignore::steering.SteeringWarning")


@pytest.mark.parametrize("kind", ["prism", "seka", "ccs"])
def test_a_learned_artifact_is_sound(kind, fresh, inspect):
    run = inspect(fresh(kind))
    assert (run.returncode, run.failed, run.warned) == (0, {}, {})


@pytest.mark.parametrize(
    ("check", "damage"),
    [
        ("finite", lambda channel: channel.projector[2, 1, 0, :1].fill_(torch.nan)),
        ("finite", lambda channel: channel.weight[2, 1].fill_(torch.inf)),
        ("finite", lambda channel: channel.discriminability[2, 1].fill_(torch.nan)),
        ("finite", lambda channel: channel.spectrum.sigma[2, 1].fill_(1e300)),
        ("symmetric", lambda channel: channel.projector[2, 1, 0, 1].add_(1e-3)),
        ("idempotent", lambda channel: channel.projector[2, 1].mul_(1.01)),
        ("idempotent", lambda channel: channel.projector[2, 1].neg_()),
        ("idempotent", lambda channel: channel.projector[2, 1].fill_diagonal_(0)),
        ("consistent", lambda channel: channel.projector[2, 1].copy_(channel.projector[3, 0])),
        ("consistent", lambda channel: channel.projector[2, 1].zero_()),
        ("consistent", lambda channel: channel.spectrum.basis[2, 1].zero_()),
    ],
)
def test_a_damaged_head_is_named(check, damage, fresh, inspect):
    damage((prism := fresh("prism")).value)
    run = inspect(prism)
    assert run.returncode == 1 and check in run.failed and "value layer 2 head 1" in run.stdout
    assert all(places == ["value layer 2 head 1"] for places in run.failed.values())


def test_a_head_goes_by_its_model_layer_and_not_by_its_row(fresh, as_authors, inspect):
    entries = as_authors(fresh("prism")) | {"layers": [20, 21, 22, 23]}
    entries["proj"][1, 0, 3, 3] = torch.nan
    assert inspect(entries).failed == {"finite": ["key layer 21 head 0"]}


def test_another_weight_is_a_warning(fresh, inspect):
    (prism := fresh("prism")).key.weight[1, 0] = 1
    run = inspect(prism)
    assert (run.returncode, run.warned) == (0, {"weights": ["key layer 1 head 0"]})


def test_most_heads_gated_warns_and_all_fails(fresh, inspect):
    prism = fresh("prism")
    most = inspect(prism.refit(delta_min=prism.key.discriminability.max().item() * 0.99))
    assert most.returncode == 0 and "gated" in most.warned and "lower delta_min" in most.stdout
    assert inspect(prism.refit(delta_min=100)).failed == {"gated": []}
    assert inspect(replace(prism, profile="paper").refit(delta_min=5)).returncode == 0


@pytest.mark.parametrize("kind", ["prism", "ccs", "authors"])
def test_the_named_model_must_fit(kind, fresh, as_authors, inspect, tmp_path):
    artifact = as_authors(fresh("prism")) if kind == "authors" else fresh(kind)
    for layers, failed in ((4, {}), (3, {"model": []})):
        shape = {"hidden_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
        LlamaConfig(num_hidden_layers=layers, **shape).save_pretrained(tmp_path / "model")
        assert inspect(artifact, "--model", tmp_path / "model").failed == failed


@pytest.mark.parametrize("name", ["m_pos_proj.pt", "m_neg_proj.pt"])
def test_either_of_sekas_files_is_audited_alone(name, fresh, inspect, tmp_path):
    (projector := fresh("seka").negative)[3, 1] *= 2
    torch.save({"layers": [0, 1, 2, 3], "proj": projector}, tmp_path / name)
    channel = "positive" if "pos" in name else "negative"
    assert inspect(tmp_path / name).failed == {"idempotent": [f"{channel} layer 3 head 1"]}


@pytest.mark.parametrize(
    ("check", "place", "damage"),
    [
        ("finite", "the vector", lambda ccs: ccs.vector[0].fill_(torch.nan)),
        ("finite", "class 'context' at block 3", lambda ccs: ccs.classes["context"].mean[3].fill_(torch.inf)),
        ("symmetric", "class 'answer' at block 1", lambda ccs: ccs.classes["answer"].covariance[1, 0, 1].add_(1)),
        ("positive", "class 'answer' at block 1", lambda ccs: ccs.classes["answer"].covariance[1].neg_()),
        ("positive", "the mean norm at block 2", lambda ccs: ccs.mean_norms[2].zero_()),
        ("consistent", "the vector", lambda ccs: ccs.vector.neg_()),
        ("consistent", "the vector", lambda ccs: ccs.vector.zero_()),
    ],
)
def test_damage_to_ccs_is_named(check, place, damage, fresh, inspect):
    damage(ccs := fresh("ccs"))
    assert inspect(ccs).failed[check] == [place]


@pytest.mark.parametrize("method", ["unprojected", "mean_difference"])
def test_a_baseline_is_sound(method, fresh, inspect):
    assert inspect(fresh("ccs").refit(method=method, neutral="context")).returncode == 0


def test_bad_input_gets_one_line_and_harms_no_file(fresh, saved, inspect, tmp_path):
    path = saved(fresh("prism"))
    (cut := tmp_path / "cut").write_bytes((content := path.read_bytes())[:-9])
    for arguments in ([cut], [tmp_path / "absent"], [path, "--html", path], [path, "--html", cut, "--head", "9,0"]):
        assert inspect(*arguments).returncode == 2
    assert path.read_bytes() == content
