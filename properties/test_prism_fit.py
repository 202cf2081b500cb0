"""Claims P1 to P7: what a Prism-Δ fit is, as seen through a port."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from steering.checks.check import check
from steering.checks.comparison import Comparison, close, near, norm, within
from steering.checks.oracles.prism import PrismOracle, discriminability
from steering.checks.oracles.subspaces import is_projector
from steering.numerics.precision import rounded
from steering.numerics.subspaces import LOOSEST_BOUND, rank_of
from steering.ports import Port

from .cases import Triplet, orthonormal
from .fits import PrismFit, map_rows, same_prism_fit
from .pinned import CLEAR_FITS
from .strategies import choice, triplets


@check("P1.shared_term", "prism_fit", pinned=CLEAR_FITS, strategy=triplets())
def test_shared_term(port: Port, case: Triplet) -> Iterator[Comparison]:
    """A term added to both H⁺ and H⁻ changes neither P nor w."""
    before = case.arguments(port)
    term = before["neutral"] @ orthonormal(case.random(1), case.dim, case.dim)
    return same_prism_fit(port, before, before | {side: before[side] + term for side in ("positive", "negative")})


@check("P2.most_energy", "prism_fit", pinned=CLEAR_FITS, strategy=triplets())
def test_most_energy(port: Port, case: Triplet) -> Iterator[Comparison]:
    """‖PΩ_Δ‖² is σ₁² + … + σ_k², the most that a projector of its rank can keep."""
    if fit := PrismFit.of(port, case.arguments(port)):
        omega, spectrum, rank = fit.oracle.omega, fit.oracle.spectrum, rank_of(fit.projector)
        best = np.square(spectrum.values[:rank]).sum()
        # The port's optimum is that of a matrix within `noise`; each side's energy moves by 2‖Ω‖·noise at most.
        tolerance = 4 * (norm(omega) + spectrum.noise) * spectrum.noise + spectrum.storage(rank) * norm(omega @ omega.T)
        if tolerance <= LOOSEST_BOUND * norm(omega) ** 2:
            yield close("the energy kept", np.sum(omega * (fit.projector @ omega)), best, tolerance)


@check(
    "P3.null_direction",
    "prism_fit",
    pinned=[Triplet(dim=32, rows=40, spectrum="flat", gamma=1.0)],
    strategy=triplets(dim=choice(24, 32, 40), spectrum=choice("flat", "tied"), gamma=choice(1.0), gate=choice(0.0)),
)
def test_null_direction(port: Port, case: Triplet) -> Iterator[Comparison]:
    """Where Ω⁺u = Ω⁻u, Ω_Δ loses a rank, so even γ = 1 cannot keep all of the space."""
    arguments = case.arguments(port)
    arguments["negative"][:, 0] = arguments["positive"][:, 0]
    if (fit := PrismFit.of(port, arguments)) and fit.oracle.spectrum.ranks[-1] < case.dim:
        yield within("the rank of P", rank_of(fit.projector), 1, case.dim - 1)


@check(
    "P4.shared_direction",
    "prism_fit",
    pinned=[replace(case, spectrum="deficient") for case in CLEAR_FITS],
    strategy=triplets(spectrum=choice("deficient")),
)
def test_shared_direction(port: Port, case: Triplet) -> Iterator[Comparison]:
    """A direction with uᵀΩ⁺ = uᵀΩ⁻ is outside the subspace: Pu = 0."""
    if fit := PrismFit.of(port, case.arguments(port)):
        spectrum = fit.oracle.spectrum
        shared, rank = spectrum.basis[:, -1], spectrum.ranks[-1]
        if rank < case.dim and (leak := spectrum.leaks(rank)[-1]) <= LOOSEST_BOUND:
            yield near("Pu", fit.projector @ shared, np.zeros(case.dim), leak + spectrum.storage(rank))


@check("P4.counterexample", "prism_fit", pinned=[()])
def test_counterexample(port: Port, _: tuple[()]) -> Iterator[Comparison]:
    """Ω⁺u = Ω⁻u does not give Pu = 0: for Ω⁺ = [[1,1],[0,0]], Ω⁻ = [[1,0],[0,0]] and u = e₁, Pu = u."""
    rows = {"neutral": [[1, 0]], "positive": [[1, 1]], "negative": [[1, 0]]}
    arguments = {name: rounded(row, port.precision) for name, row in rows.items()} | {"gamma": 0.9, "delta_min": 0.0}
    if fit := PrismFit.of(port, arguments):
        yield near("Pu", fit.projector[:, 0], np.array([1.0, 0.0]), fit.oracle.spectrum.tolerance() or 0.0)


@check("P5.projector", "prism_fit", pinned=CLEAR_FITS, strategy=triplets())
def test_projector(port: Port, case: Triplet) -> Iterator[Comparison]:
    """P is symmetric and idempotent, and its trace is its rank."""
    if fit := PrismFit.of(port, case.arguments(port)):
        yield from is_projector(fit.projector, port.precision)
        rank = max(rank_of(fit.projector), 1)
        tolerance = np.sqrt(case.dim) * fit.oracle.spectrum.storage(rank)
        yield close("the trace of P", np.trace(fit.projector), rank, tolerance)


@check("P5.least_rank", "prism_fit", pinned=CLEAR_FITS, strategy=triplets())
def test_least_rank(port: Port, case: Triplet) -> Iterator[Comparison]:
    """k is the least rank whose singular values hold the fraction γ of their sum."""
    if (fit := PrismFit.of(port, case.arguments(port))) and len(ranks := fit.oracle.spectrum.ranks) < case.dim:
        yield within("the rank of P", rank_of(fit.projector), ranks[0], ranks[-1])


@check("P5.rank_grows", "prism_fit", pinned=CLEAR_FITS, strategy=triplets())
def test_rank_grows(port: Port, case: Triplet) -> Iterator[Comparison]:
    """k does not fall as γ grows."""
    gammas = (0.8 * case.gamma, case.gamma) if case.seed % 2 else (case.gamma, (1 + case.gamma) / 2)
    low, high = (PrismFit.of(port, case.arguments(port) | {"gamma": gamma}) for gamma in gammas)
    if low and high and gammas[0] < gammas[1]:
        yield within("the rank at the larger γ", rank_of(high.projector), low=rank_of(low.projector))


@check("P6.row_order", "prism_fit", pinned=CLEAR_FITS, strategy=triplets())
def test_row_order(port: Port, case: Triplet) -> Iterator[Comparison]:
    """The order of the rows changes neither P nor w."""
    before, order = case.arguments(port), case.random(1).permutation(case.rows)
    return same_prism_fit(port, before, map_rows(before, lambda rows: rows[order]))


SCALES = (4.0, 0.3, 0.125)
EACH_SCALE = [replace(case, seed=seed) for case in CLEAR_FITS for seed in range(len(SCALES))]


@check("P6.scale", "prism_fit", pinned=EACH_SCALE, strategy=triplets())
def test_scale(port: Port, case: Triplet) -> Iterator[Comparison]:
    """With the gate open, a positive scale leaves P unchanged."""
    before, scale = case.arguments(port) | {"delta_min": 0.0}, SCALES[case.seed % len(SCALES)]
    return same_prism_fit(port, before, map_rows(before, lambda rows: scale * rows), weight=False)


@check("P6.swap", "prism_fit", pinned=CLEAR_FITS, strategy=triplets())
def test_swap(port: Port, case: Triplet) -> Iterator[Comparison]:
    """Swapping H⁺ with H⁻ changes neither P nor w."""
    before = case.arguments(port)
    return same_prism_fit(port, before, before | {"positive": before["negative"], "negative": before["positive"]})


@check("P6.rotation", "prism_fit", pinned=CLEAR_FITS, strategy=triplets())
def test_rotation(port: Port, case: Triplet) -> Iterator[Comparison]:
    """Rotating all inputs by Q gives QᵀPQ and the same w."""
    before, rotation = case.arguments(port), orthonormal(case.random(1), case.dim, case.dim)
    return same_prism_fit(port, before, map_rows(before, lambda rows: rows @ rotation), rotation)


@check("P7.weight_grows", "prism_fit", pinned=CLEAR_FITS, strategy=triplets())
def test_weight_grows(port: Port, case: Triplet) -> Iterator[Comparison]:
    """w is positive, and larger when D is."""
    arguments = case.arguments(port)
    larger = map_rows(arguments, lambda rows: rounded(4 * rows, port.precision))
    if (low := PrismFit.of(port, arguments)) and (high := PrismFit.of(port, larger)):
        tolerance = low.oracle.weight_tolerance + high.oracle.weight_tolerance
        if high.oracle.weight - low.oracle.weight > tolerance:
            yield within("w", low.weight, low=np.nextafter(0, 1))
            yield within("w at four times the D", high.weight, low=np.nextafter(low.weight, np.inf))


@check("P7.duplicated_rows", "prism_fit", pinned=CLEAR_FITS, strategy=triplets(gate=choice(0.0, 0.5)))
def test_duplicated_rows(port: Port, case: Triplet) -> Iterator[Comparison]:
    """The same rows twice leave w unchanged under `paper`, and divide D by √2 under `released`."""
    once = case.arguments(port)
    if fit := PrismFit.of(port, map_rows(once, lambda rows: rounded(np.r_[rows, rows], port.precision))):
        expected = PrismOracle.of(port, **once).weight
        if port.profile == "released":
            score = discriminability(once["positive"].astype(np.float64) - once["negative"], "released")
            expected = np.logaddexp(0, score / np.sqrt(2) - once["delta_min"])
        yield close("w of the rows twice", fit.weight, expected, fit.oracle.weight_tolerance)
