"""What the port protocol cannot show, checked on the reference alone. These never count towards a port's claims."""

from collections.abc import Iterator

import numpy as np
import torch

from steering import reference
from steering.checks.check import check
from steering.checks.comparison import Comparison, near, norm
from steering.numerics.precision import EPSILON
from steering.numerics.subspaces import LOOSEST_BOUND
from steering.ports import Port

from .cases import Classes, Triplet, orthonormal
from .fits import ROWS
from .pinned import CLEAR_CCS_FITS, CLEAR_FITS
from .strategies import classes, triplets

EXACT = Port("the reference", {}, precision="float64")


def rounding(terms: int, size: float) -> float:
    """The worst case of a float64 sum of that many terms, on both sides of a comparison."""
    return 2 * (terms + 2) * EPSILON["float64"] * size


def contrast_of(arguments: dict) -> tuple[reference.Contrast, float]:
    """With the bound on the rounding error of its matrices."""
    neutral, positive, negative = (arguments[name] for name in ROWS)
    error = rounding(sum(neutral.shape), norm(neutral) * (norm(positive) + norm(negative)) / len(neutral))
    return reference.Contrast.of(*map(torch.from_numpy, (neutral, positive, negative))), error


@check("P1.difference", pinned=CLEAR_FITS, strategy=triplets())
def test_difference(_: Port, case: Triplet) -> Iterator[Comparison]:
    """In the reference, Ω_Δ = Ω⁺ − Ω⁻."""
    arguments = case.arguments(EXACT)
    contrast, error = contrast_of(arguments)
    positive, negative = (arguments["neutral"].T @ arguments[side] / case.rows for side in ROWS[1:])
    yield near("Ω⁺", contrast.omega_positive.numpy(), positive, error)
    yield near("Ω⁻", contrast.omega_negative.numpy(), negative, 2 * error)
    yield near("Ω_Δ", contrast.omega_delta.numpy(), positive - negative, error)


@check("P2.no_better_basis", pinned=CLEAR_FITS, strategy=triplets())
def test_no_better_basis(_: Port, case: Triplet) -> Iterator[Comparison]:
    """In the reference, no other orthonormal basis keeps more energy than U_k, for any k."""
    omega = contrast_of(case.arguments(EXACT))[0].omega_delta
    bases = reference.decompose(omega)[0].numpy(), orthonormal(case.random(1), case.dim, case.dim)
    ours, other = (np.square(basis.T @ omega.numpy()).sum(1).cumsum() for basis in bases)
    yield near("the most energy kept, by rank", np.maximum(ours, other), ours, rounding(8 * case.dim**2, ours[-1]))


@check("P3.annihilated", pinned=CLEAR_FITS, strategy=triplets())
def test_annihilated(_: Port, case: Triplet) -> Iterator[Comparison]:
    """In the reference, Ω⁺u = Ω⁻u gives Ω_Δu = 0."""
    arguments, u = case.arguments(EXACT), orthonormal(case.random(1), case.dim, 1)
    arguments["negative"] += (arguments["positive"] - arguments["negative"]) @ u @ u.T
    contrast, error = contrast_of(arguments)
    yield near(
        "Ω_Δu", contrast.omega_delta.numpy() @ u, np.zeros_like(u), 4 * error + rounding(case.dim, case.scale**2)
    )


@check("C3.scatter", pinned=CLEAR_CCS_FITS, strategy=classes())
def test_scatter(_: Port, case: Classes) -> Iterator[Comparison]:
    """In the reference, Σ_c + δ_cδ_cᵀ is the second moment about μ_G, and the δ_c sum to zero."""
    rows = case.arguments(EXACT)["classes"]
    moments = [reference.Moments.of(torch.from_numpy(each)) for each in rows]
    centre, terms = np.mean([each.mean(0) for each in rows], axis=0), sum(map(len, rows))
    size = max(norm(each) / np.sqrt(len(each)) for each in rows)
    for each, scatter in zip(rows, reference.scatters(moments), strict=True):
        yield near(
            "S_c", scatter.numpy(), (each - centre).T @ (each - centre) / len(each), rounding(terms, 4 * size**2)
        )
    total = reference.displacements(moments).sum(0).numpy()
    yield near("the sum of the δ_c", total, np.zeros(case.dim), rounding(terms, len(rows) * size))


@check("reference.seka", pinned=CLEAR_FITS, strategy=triplets())
def test_seka(_: Port, case: Triplet) -> Iterator[Comparison]:
    """In the reference, SEKA's P⁺ spans the leading vectors of Ω⁺, and P⁻ the rest of Ω⁻."""
    arguments = case.arguments(EXACT)
    contrast, error = contrast_of(arguments)
    projectors = reference.seka_projectors(contrast, gamma=0.9, delta_min=0.0)
    for side, projector in zip(ROWS[1:], projectors, strict=True):
        basis, sigma, _vh = np.linalg.svd(arguments["neutral"].T @ arguments[side] / case.rows)
        rank = int(np.searchsorted(sigma.cumsum(), 0.9 * sigma.sum())) + 1
        gap = sigma[rank - 1] - np.r_[sigma, 0][rank]
        if (tolerance := 8 * (error + rounding(case.dim, norm(sigma))) / gap) <= LOOSEST_BOUND:
            kept = basis[:, :rank] if side == "positive" else basis[:, rank:]
            yield near(f"the {side} projector", projector.numpy(), kept @ kept.T, tolerance)
