"""The reference on cases worked out by formula, at the thresholds where ports are free and it is not."""

import math

import pytest
import torch
from torch.testing import assert_close

from steering import reference

EPS32 = 2.0**-23
EYE = torch.eye(4, dtype=torch.float64)


def diagonal(*values):
    return torch.tensor(values, dtype=torch.float64).diag()


def random(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("gamma", "rank"), [(0.01, 1), (0.5, 1), (0.5 + 1e-9, 2), (0.75, 2), (0.875, 3), (0.9, 4), (1, 4)]
)
def test_the_rank_is_the_least_that_reaches_gamma(gamma, rank):
    assert reference.energy_rank(torch.tensor([4.0, 2, 1, 1]), gamma) == rank


@pytest.mark.parametrize(("last", "rank"), [(3, 2), (3.01, 3), (0, 2)])
def test_the_numerical_rank_ends_at_d_epsilons_of_the_largest_value(last, rank):
    assert reference.energy_rank(torch.tensor([[8, 2, 8 * last * EPS32], [0, 0, 0]]), 1).tolist() == [rank, 0]


@pytest.mark.parametrize(("epsilons", "rank"), [(16, 0), (16.5, 4)])
def test_signal_begins_above_sixteen_epsilons(epsilons, rank):
    projector, _ = reference.prism_fit(EYE, 4 * EYE, 4 * (1 - epsilons * EPS32) * EYE, gamma=1, delta_min=0)
    assert_close(projector.trace().item(), float(rank))


@pytest.mark.parametrize(
    ("profile", "delta_min", "score", "kept"),
    [("released", 1.25, 1.25, 1), ("released", 1.26, 1.25, 0), ("paper", 9, 1.75, 1)],
)
def test_the_profiles_differ_in_d_and_in_the_gate(profile, delta_min, score, kept):
    rows = EYE, EYE + diagonal(3, 4, 0, 0), EYE
    projector, weight = reference.prism_fit(*rows, gamma=0.5, delta_min=delta_min, profile=profile)
    assert_close(projector, diagonal(0, kept, 0, 0))
    assert_close(weight.item(), math.log1p(math.exp(score - delta_min)))


def test_the_default_profile_is_released():
    assert not reference.prism_fit(EYE, 2 * EYE, EYE, gamma=0.5, delta_min=9)[0].any()


@pytest.mark.parametrize("profile", ["released", "paper"])
def test_heads_in_a_batch_are_fitted_as_they_are_alone(profile):
    rows = random(3, 2, 3, 7, 5)
    rows[2, 0, 1] = rows[1, 0, 1]
    together = reference.prism_fit(*rows, gamma=0.8, delta_min=1.1, profile=profile)
    seka = reference.seka_fit(*rows, gamma=0.8, delta_min=1.1)
    ccs = reference.ccs_fit(list(rows), target=1, k=2, r=0.5)
    for index in torch.cartesian_prod(torch.arange(2), torch.arange(3)).tolist():
        head = rows[:, *index]
        alone = reference.prism_fit(*head, gamma=0.8, delta_min=1.1, profile=profile)
        alone += reference.seka_fit(*head, gamma=0.8, delta_min=1.1) + reference.ccs_fit(
            list(head), target=1, k=2, r=0.5
        )
        assert_close([each[*index] for each in together + seka + ccs], list(alone))


def test_batches_of_rows_add_up():
    rows = random(3, 9, 4).float() + 1000
    parts = reference.Contrast.of(*rows[:, :2]) + reference.Contrast.of(*rows[:, 2:])
    assert_close(vars(parts), vars(reference.Contrast.of(*rows.double())), rtol=1e-12, atol=0)
    moments, exact = reference.Moments.of(rows[:, :2]) + reference.Moments.of(rows[:, 2:]), rows.double()
    assert_close(
        vars(moments),
        {"count": 9, "mean": exact.mean(1), "covariance": torch.stack([x.T.cov(correction=0) for x in exact])},
    )


@pytest.mark.parametrize(("delta_min", "kept"), [(1.25, 1), (1.26, 0)])
def test_seka_keeps_the_head_of_one_spectrum_and_the_tail_of_the_other(delta_min, kept):
    positive, negative = reference.seka_fit(
        EYE, diagonal(4, 1, 0, 0), diagonal(1, 5, 0, 0), gamma=0.6, delta_min=delta_min
    )
    assert_close((positive, negative), (kept * diagonal(1, 0, 0, 0), kept * diagonal(1, 0, 1, 1)))


def test_seka_halves_its_edit_only_when_it_has_both_projectors():
    assert_close(reference.seka_matrix(diagonal(1, 0), diagonal(1, 1), 3, 5), diagonal(4, 2.5))
    assert_close(reference.seka_matrix(diagonal(1, 0), None, 3, 5), diagonal(3, 0))


def test_the_edit_multiplies_from_the_left():
    matrix = torch.tensor([[[0.0, 1], [0, 0]]])
    assert reference.edit(torch.tensor([[[[1.0, 2]]]]), torch.tensor([[True]]), matrix).flatten().tolist() == [3, 2]


def test_only_a_vector_that_is_all_zero_is_refused():
    hidden = torch.tensor([[[3.0, 4]]])
    assert reference.ccs_add(hidden, torch.tensor([0.0, 2]), alpha=0.2).flatten().tolist() == [3, 5]
    with pytest.raises(ValueError, match="zero"):
        reference.ccs_add(hidden, torch.zeros(2), alpha=0.2)
