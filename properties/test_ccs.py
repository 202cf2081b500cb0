"""Claims C1 to C6: what a CCS fit is, as seen through a port."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from steering.checks.check import check
from steering.checks.comparison import Comparison, close, near, norm, within
from steering.checks.oracles.subspaces import is_projector
from steering.numerics.subspaces import LOOSEST_BOUND
from steering.ports import Port

from .cases import Classes, orthonormal
from .fits import CcsFit, map_rows, same_ccs_fit
from .pinned import CLEAR_CCS_FITS as CASES
from .strategies import classes


def centred(arguments: dict) -> list[np.ndarray]:
    rows = [each.astype(np.float64) for each in arguments["classes"]]
    centre = np.mean([each.mean(0) for each in rows], axis=0)
    return [each - centre for each in rows]


def shortfall(fit: CcsFit, k: int) -> float:
    """How far below the maximum tr(PA) can be, when P is the optimum for a matrix within `noise` of A."""
    return 2 * np.sqrt(k) * fit.oracle.spectrum.noise


@check("C1.most_contrast", "ccs_fit", pinned=CASES, strategy=classes())
def test_most_contrast(port: Port, case: Classes) -> Iterator[Comparison]:
    """The target's energy in P, less r times the others' mean energy, is the sum of the top k eigenvalues of A_t."""
    arguments = case.arguments(port)
    fit, k = CcsFit.of(port, arguments), arguments["k"]
    energies = [np.sum(rows * (rows @ fit.projector)) / len(rows) for rows in centred(arguments)]
    contrast = energies.pop(arguments["target"]) - case.r * np.mean(energies)
    tolerance = shortfall(fit, k) + fit.oracle.spectrum.storage(k) * norm(fit.oracle.contrast)
    if tolerance <= LOOSEST_BOUND * norm(fit.oracle.contrast):
        yield close("the contrast of energies", contrast, fit.oracle.spectrum.values[:k].sum(), tolerance)


@check("C2.projection", "ccs_fit", pinned=CASES, strategy=classes())
def test_projection(port: Port, case: Classes) -> Iterator[Comparison]:
    """v lies in range(P), δ_t − v is orthogonal to it, and ‖v‖ ≤ ‖δ_t‖."""
    arguments = case.arguments(port)
    fit = CcsFit.of(port, arguments)
    vector, projector, delta = fit.vector, fit.projector, fit.oracle.delta
    yield from is_projector(projector, port.precision)
    tolerance = 2 * fit.oracle.vector_tolerance(projector) + fit.oracle.spectrum.storage(arguments["k"]) * norm(delta)
    yield near("Pv", projector @ vector, vector, tolerance)
    yield near("P(δ_t − v)", projector @ (delta - vector), np.zeros(case.dim), tolerance)
    yield within("‖v‖", norm(vector), high=norm(delta), tolerance=tolerance)


@check("C2.full_rank", "ccs_fit", pinned=CASES, strategy=classes())
def test_full_rank(port: Port, case: Classes) -> Iterator[Comparison]:
    """k = d gives v = δ_t."""
    fit = CcsFit.of(port, case.arguments(port) | {"k": case.dim})
    tolerance = fit.oracle.vector_tolerance(np.eye(case.dim)) + fit.oracle.spectrum.storage(1) * norm(fit.oracle.delta)
    yield near("v at k = d", fit.vector, fit.oracle.delta, tolerance)


@check("C3.mean_and_covariance", "ccs_fit", pinned=CASES, strategy=classes())
def test_mean_and_covariance(port: Port, case: Classes) -> Iterator[Comparison]:
    """Other rows with the same means, and the same covariances when divided by n_c, give the same result."""

    def stand_in(rows: np.ndarray) -> np.ndarray:
        _, spread, axes = np.linalg.svd(rows - rows.mean(0), full_matrices=False)
        steps = np.sqrt(len(spread) / len(rows)) * spread[:, None] * axes
        return rows.mean(0) + np.r_[steps, -steps]

    before = case.arguments(port)
    return same_ccs_fit(port, before, map_rows(before, stand_in))


@check("C4.translation", "ccs_fit", pinned=CASES, strategy=classes())
def test_translation(port: Port, case: Classes) -> Iterator[Comparison]:
    """A common translation changes nothing."""
    before, step = case.arguments(port), 2 * case.scale * case.random(1).normal(size=case.dim)
    return same_ccs_fit(port, before, map_rows(before, lambda rows: rows + step))


@check("C4.duplicated_rows", "ccs_fit", pinned=CASES, strategy=classes())
def test_duplicated_rows(port: Port, case: Classes) -> Iterator[Comparison]:
    """Repeating one class's rows changes nothing."""
    before = case.arguments(port)
    chosen = case.seed % len(before["classes"])
    repeated = [np.tile(rows, (3 if index == chosen else 1, 1)) for index, rows in enumerate(before["classes"])]
    return same_ccs_fit(port, before, before | {"classes": repeated})


@check("C4.order", "ccs_fit", pinned=CASES, strategy=classes())
def test_order(port: Port, case: Classes) -> Iterator[Comparison]:
    """The order of the rows and of the classes changes nothing."""
    before, random = case.arguments(port), case.random(1)
    order = random.permutation(len(before["classes"])).tolist()
    shuffled = [random.permutation(before["classes"][index]) for index in order]
    return same_ccs_fit(port, before, before | {"classes": shuffled, "target": order.index(before["target"])})


@check("C4.rotation", "ccs_fit", pinned=CASES, strategy=classes())
def test_rotation(port: Port, case: Classes) -> Iterator[Comparison]:
    """Rotating all inputs by Q gives QᵀPQ and Qᵀv."""
    before, rotation = case.arguments(port), orthonormal(case.random(1), case.dim, case.dim)
    return same_ccs_fit(port, before, map_rows(before, lambda rows: rows @ rotation), rotation)


@check("C4.scale", "ccs_fit", pinned=CASES, strategy=classes())
def test_scale(port: Port, case: Classes) -> Iterator[Comparison]:
    """Scaling all inputs scales v and leaves P unchanged."""
    before, scale = case.arguments(port), (4.0, 0.3, 0.125)[case.seed % 3]
    return same_ccs_fit(port, before, map_rows(before, lambda rows: scale * rows), scale=scale)


@check("C5.nuisance_falls", "ccs_fit", pinned=CASES, strategy=classes())
def test_nuisance_falls(port: Port, case: Classes) -> Iterator[Comparison]:
    """The nuisance energy kept does not grow with r."""
    arguments, step = case.arguments(port), 1 + case.r
    low, high = CcsFit.of(port, arguments), CcsFit.of(port, arguments | {"r": case.r + step})
    nuisance, k = low.oracle.nuisance, arguments["k"]
    # Adding the two optimality conditions leaves step·(growth) ≤ the sum of the shortfalls.
    tolerance = (shortfall(low, k) + shortfall(high, k)) / step + 2 * low.oracle.spectrum.storage(k) * norm(nuisance)
    if tolerance <= LOOSEST_BOUND * np.trace(nuisance):
        before, after = np.sum(low.projector * nuisance), np.sum(high.projector * nuisance)
        yield within("the nuisance energy at the larger r", after, high=before, tolerance=tolerance)


@check("C5.principal_subspace", "ccs_fit", pinned=CASES, strategy=classes())
def test_principal_subspace(port: Port, case: Classes) -> Iterator[Comparison]:
    """r = 0 gives the principal subspace of the target's scatter."""
    arguments = replace(case, r=0.0).arguments(port)
    fit = CcsFit.of(port, arguments)
    if tolerance := fit.oracle.spectrum.tolerance():
        axes = np.linalg.svd(centred(arguments)[arguments["target"]]).Vh[: arguments["k"]]
        yield near("P at r = 0", fit.projector, axes.T @ axes, tolerance)


@check("C6.confound", "ccs_fit", pinned=CASES, strategy=classes())
def test_confound(port: Port, case: Classes) -> Iterator[Comparison]:
    """For an eigenvector u of A_t, uᵀv is 0 below the cut and uᵀδ_t above it."""
    arguments = case.arguments(port)
    fit, k = CcsFit.of(port, arguments), arguments["k"]
    spectrum, delta = fit.oracle.spectrum, fit.oracle.delta
    if (clear := (leaks := spectrum.leaks(k)) <= LOOSEST_BOUND).any():
        expected = np.where(np.arange(case.dim) < k, delta @ spectrum.basis, 0)
        tolerance = (leaks + spectrum.storage(k)) * norm(delta) + fit.oracle.vector_tolerance(fit.projector)
        yield close("uᵀv, by eigenvector", (fit.vector @ spectrum.basis)[clear], expected[clear], tolerance[clear])
