import math
from dataclasses import replace

import pytest
import torch

import steering
from steering.methods.prism.artifact import Channel, Spectrum
from steering.models.pairs import read_pairs
from steering.models.tiny import save_tiny, tiny_model, tiny_tokenizer
from steering.ports import reference
from steering.reference import Contrast, Moments, leading_projector

pytestmark = pytest.mark.filterwarnings("ignore::steering.SteeringWarning")


def turn(projector, inside, outside, angle):
    plane = torch.outer(inside, outside)
    rotation = torch.linalg.matrix_exp(angle * (plane - plane.T))
    projector.copy_(rotation @ projector @ rotation.T)


def nudged_gamma(sigma, rank):
    """Two values of γ on either side of a head's threshold, within rounding."""
    share = (sigma[:rank].sum() / sigma.sum()).item()
    return share - 1e-7, share + 1e-7


def test_a_layer_that_only_one_file_steers_is_a_difference(fresh, as_authors, inspect):
    entries = as_authors(prism := fresh("prism"))

    def with_layers(*layers):
        return entries | {"layers": list(layers), **{name: entries[name][[*layers]] for name in ("proj", "norm_diffs")}}

    run = inspect(prism, with_layers(-1, -2, 1))  # Layer 0 has no signal.
    assert run.returncode == 0 and "EQUAL: all 8 shared heads" in run.stdout
    assert "value heads, which only the first" in run.stdout
    run = inspect(prism, with_layers(-1, -2))
    assert run.returncode == 1 and run.differing == {("key", 1, head): "in the first file only" for head in (0, 1)}
    assert set(inspect(with_layers(3), prism).differing.values()) == {"in the second file only"}
    assert len(inspect(prism, with_layers(1, 3, 2) | {"layers": [1, 2, 3]}).differing) == 4


def test_an_independent_run_is_equal_and_a_run_on_other_pairs_is_not(inspect, tmp_path):
    pairs = [fields for _, fields in read_pairs()[:8]]
    ours = steering.learn_prism(tiny_model("qwen3"), tiny_tokenizer(), pairs, delta_min=0.01)
    folder = str(save_tiny("qwen3", tmp_path / "model"))
    for given, differing in ((pairs, 0), (pairs[1:], 12)):
        learned = map(torch.as_tensor, reference.prism_learn(folder, given, gamma=0.998, delta_min=0.01))
        entries = {"layers": [0, 1, 2, 3], "min_diff": 0.01}
        for prefix, projector, weight in zip("kv", learned, learned, strict=False):
            entries |= {f"{prefix}_proj": projector, f"{prefix}_norm_diffs": weight.expm1().log() + 0.01}
        assert len(inspect(ours, entries).differing) == differing


@pytest.mark.parametrize(("spectra", "angle"), [(True, 0.005), (False, 0.05)])
def test_a_turned_head_is_named_with_its_angle(spectra, angle, fresh, as_authors, inspect):
    prism = fresh("prism")
    port, basis = as_authors(prism), prism.key.spectrum.basis[2, 1]
    turn(port["proj"][2, 1], basis[:, 0], basis[:, -1], angle)
    own = prism if spectra else as_authors(prism)
    for run in (inspect(own, port), inspect(port, own)):
        assert (run.returncode, run.failed, run.differing) == (1, {}, {("key", 2, 1): "another subspace"})
        assert run.report["comparison"]["heads"][5]["largest_angle"] == pytest.approx(math.degrees(angle), rel=1e-3)
        assert ("neither file holds spectra" in run.stdout) != spectra


@pytest.mark.parametrize(
    ("difference", "damage"),
    [
        ("another weight", lambda port: port["norm_diffs"][1, 0].add_(1e-3)),
        ("another weight", lambda port: port["proj"][1, 0].mul_(1.001)),
        ("another rank", lambda port: port["proj"][1, 0].copy_(torch.eye(16))),
        ("gated in the second file only", lambda port: port["proj"][1, 0].zero_()),
        ("NaN or infinity", lambda port: port["proj"][1, 0, 2].fill_(torch.nan)),
    ],
)
def test_a_damaged_head_is_named(difference, damage, fresh, as_authors, inspect):
    damage(port := as_authors(fresh("prism")))
    run = inspect(fresh("prism"), port)
    assert (run.returncode, run.differing) == (1, {("key", 1, 0): difference})
    assert f"key layer 1 head 0: {difference}" in run.stdout


def test_only_the_product_of_weight_and_projector_counts(fresh, inspect):
    key = (port := fresh("prism")).key
    key.projector[0], key.weight[0] = torch.eye(16), 0
    key.projector[1:] *= key.weight[1:, :, None, None]
    key.weight[1:] = 1
    assert inspect(fresh("prism"), port).returncode == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_file_saved_in_half_precision_is_equal(dtype, fresh, as_authors, inspect):
    port = as_authors(fresh("prism"))
    assert (
        inspect(fresh("prism"), port | {name: port[name].to(dtype) for name in ("proj", "norm_diffs")}).returncode == 0
    )


def test_a_rank_on_its_threshold_may_fall_either_way_but_only_by_the_last_vector(fresh, as_authors, inspect):
    spectrum = fresh("prism").key.spectrum
    low, high = (fresh("prism").refit(gamma=gamma) for gamma in nudged_gamma(spectrum.sigma[2, 1], 6))
    assert (high.key.rank - low.key.rank).sum() == 1
    for run in (inspect(low, as_authors(high)), inspect(as_authors(low), high)):
        assert run.returncode == 0 and "either rank is right: key layer 2 head 1" in run.stdout
    port = as_authors(high)
    port["proj"][2, 1] = leading_projector(spectrum.basis[2, 1].roll(-1, 1), torch.tensor(6))
    assert inspect(high, port).differing == {("key", 2, 1): "another subspace"}


@pytest.mark.parametrize(("side", "channel"), [(0, "positive"), (1, "negative")])
def test_sekas_ranks_may_sit_on_their_threshold(side, channel, fresh, inspect):
    def at(gamma):
        seka = fresh("seka")
        ranks = steering.reference.energy_rank(seka.sigma, gamma)
        positive, leading = leading_projector(seka.basis, ranks)
        on = (seka.discriminability >= seka.delta_min)[..., None, None]
        return replace(seka, gamma=gamma, positive=positive * on, negative=(torch.eye(16) - leading) * on)

    low, high = map(at, nudged_gamma(fresh("seka").sigma[side, 2, 1], 4))
    run = inspect(low, replace(high, basis=None, sigma=None))
    assert run.returncode == 0 and f"either rank is right: {channel} layer 2 head 1" in run.stdout
    assert inspect(low, at(0.99)).returncode == 1


def test_a_head_on_the_gate_may_be_on_or_off(fresh, as_authors, inspect):
    score = (prism := fresh("prism")).key.discriminability[2, 1].item()
    for margin, differing in ((1e-6, {}), (1e-3, {("key", 2, 1): "gated in the second file only"})):
        on, off = prism.refit(delta_min=score * (1 - margin)), prism.refit(delta_min=score * (1 + margin))
        found = inspect(on, as_authors(off)).differing
        assert {place: cause for place, cause in found.items() if cause != "another weight"} == differing


def test_tied_vectors_may_mix_and_no_others(fresh, as_authors, inspect):
    prism = fresh("prism")
    sigma, basis, rank = prism.key.spectrum.sigma[2, 1], prism.key.spectrum.basis[2, 1], prism.key.rank[2, 1]
    sigma[rank] = sigma[rank - 1]
    prism = prism.refit(gamma=nudged_gamma(sigma, rank)[0] - 1e-3)
    for inside, returncode in ((rank - 1, 0), (0, 1)):
        port = as_authors(prism)
        turn(port["proj"][2, 1], basis[:, inside], basis[:, rank], 0.7)
        assert inspect(prism, port).returncode == returncode


def test_a_weak_head_may_lose_what_cancels_in_float32(fresh, as_authors, inspect):
    prism, generator = fresh("prism"), torch.Generator().manual_seed(0)
    neutral, positive, shift = torch.randn(3, 4, 2, 200, 16, generator=generator, dtype=torch.float64)
    contrast = Contrast.of(neutral + 30, positive + 30, positive + 30 - 1e-3 * shift)
    scores, narrow = prism.key.discriminability, contrast.omega_positive.float() - contrast.omega_negative.float()
    ours = replace(
        prism, gamma=0.99, value=None, key=Channel.fit(Spectrum.of(contrast), scores, 0.99, 0.01, "released")
    )
    port = as_authors(ours)
    port["proj"] = leading_projector(torch.linalg.svd(narrow).U, ours.key.rank)
    assert inspect(ours, port).returncode == 0
    blind = replace(ours.key, spectrum=replace(ours.key.spectrum, positive_size=None))
    assert inspect(replace(ours, key=blind), port).returncode == 1


def test_ccs_is_compared_by_direction_and_block(fresh, inspect):
    ccs = fresh("ccs")
    narrow = {name: Moments(c.count, c.mean.float(), c.covariance.float()) for name, c in ccs.classes.items()}
    rounded = replace(ccs, classes=narrow).refit()
    assert inspect(ccs, replace(rounded, vector=3 * rounded.vector)).returncode == 0
    for other, difference in (
        (ccs.refit(k=7), "another direction"),
        (ccs.refit(r=0.9), "another direction"),
        (ccs.refit(method="unprojected"), "another direction"),
        (replace(ccs, vector=-ccs.vector), "another direction"),
        (replace(ccs, vector=ccs.vector * torch.nan), "NaN or infinity"),
        (ccs.refit(layer=1), "another block"),
    ):
        run = inspect(ccs, other)
        assert (run.returncode, run.report["comparison"]["vector"]["difference"]) == (1, difference)


def test_files_with_nothing_in_common_are_not_comparable(fresh, as_authors, inspect, tmp_path):
    entries = as_authors(prism := fresh("prism"))
    halves = [tmp_path / f"m_{side}_proj.pt" for side in ("pos", "neg")]
    for path in halves:
        torch.save({"layers": entries["layers"], "proj": entries["proj"]}, path)
    for pair in (
        (prism, fresh("seka")),
        (prism, fresh("ccs")),
        (prism, entries | {"proj": entries["proj"][..., :8, :8]}),
        (prism, entries | {"layers": [1, 2, 3, 4]}),
        (entries, entries | {"layers": [4, 5, 6, 7]}),
        halves,
    ):
        assert inspect(*pair).returncode == 2
