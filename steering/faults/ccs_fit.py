"""Faults in fitting CCS."""

import numpy as np
from numpy import ndarray

from ..numerics.precision import rounded
from .fault import Fault


class CcsFit(Fault):
    spoils = ("ccs_fit",)

    def ccs_fit(self, classes: list[ndarray], *, target: int, k: int, r: float) -> tuple[ndarray, ndarray]:
        classes, target = self.classes([rows.astype(np.float64) for rows in classes]), self.target(target)
        centre = self.centre(classes)
        scatters = np.stack([self.scatter(rows, centre) for rows in classes])
        shares = self.shares(np.array([len(rows) for rows in classes]), np.arange(len(classes)) != target)
        values, vectors = np.linalg.eigh(self.contrast(scatters[target], np.tensordot(shares, scatters, 1), r))
        kept = vectors[:, self.kept(values, k)]
        vector = self.vector(kept @ kept.T, self.delta(np.stack([rows.mean(0) for rows in classes]), target, centre))
        return rounded(vector, self.precision), rounded(kept @ kept.T, self.precision)

    def classes(self, classes: list[ndarray]) -> list[ndarray]:
        return classes

    def target(self, target: int) -> int:
        return target

    def centre(self, classes: list[ndarray]) -> ndarray:
        return np.mean([rows.mean(0) for rows in classes], axis=0)

    def scatter(self, rows: ndarray, centre: ndarray) -> ndarray:
        return (rows - centre).T @ (rows - centre) / len(rows)

    def shares(self, counts: ndarray, others: ndarray) -> ndarray:
        return others / others.sum()

    def contrast(self, own: ndarray, nuisance: ndarray, r: float) -> ndarray:
        return own - r * nuisance

    def kept(self, rising: ndarray, k: int) -> ndarray:
        return np.arange(len(rising))[-k:]

    def delta(self, means: ndarray, target: int, centre: ndarray) -> ndarray:
        return means[target] - centre

    def vector(self, projector: ndarray, delta: ndarray) -> ndarray:
        return projector @ delta


class ClassesCutToSmallest(CcsFit):
    """every class cut to the size of the smallest; use all rows, since each class is averaged alone."""

    def classes(self, classes: list[ndarray]) -> list[ndarray]:
        return [rows[: min(map(len, classes))] for rows in classes]


class FirstClassAsTarget(CcsFit):
    """the first class always taken as the target; use the argument."""

    def target(self, target: int) -> int:
        return 0


class MeanOfSamples(CcsFit):
    """μ_G as the mean of all samples; average the class means."""

    def centre(self, classes: list[ndarray]) -> ndarray:
        return np.concatenate(classes).mean(0)


class ScatterAboutClassMean(CcsFit):
    """each class centred on its own mean; centre it on μ_G."""

    def scatter(self, rows: ndarray, centre: ndarray) -> ndarray:
        return super().scatter(rows, rows.mean(0))


class ScatterUncentred(CcsFit):
    """scatter about the origin; centre it on μ_G."""

    def scatter(self, rows: ndarray, centre: ndarray) -> ndarray:
        return super().scatter(rows, 0 * centre)


class ScatterUndivided(CcsFit):
    """scatter not divided by the class's size; divide by n_c."""

    def scatter(self, rows: ndarray, centre: ndarray) -> ndarray:
        return super().scatter(rows, centre) * len(rows)


class ScatterOverRowsLessOne(CcsFit):
    """scatter divided by n_c − 1; divide by n_c."""

    def scatter(self, rows: ndarray, centre: ndarray) -> ndarray:
        return super().scatter(rows, centre) * len(rows) / max(len(rows) - 1, 1)


class RawMomentsCancel(CcsFit):
    """scatter from raw float32 moments, which cancel far from the origin; centre the rows before multiplying."""

    def scatter(self, rows: ndarray, centre: ndarray) -> ndarray:
        raw, cross = rounded(rows.T @ rows / len(rows), "float32"), np.outer(rows.mean(0), centre)
        return raw - cross - cross.T + np.outer(centre, centre)


class ScatterInBfloat16(CcsFit):
    """scatter rounded to bfloat16; accumulate and decompose in float32 or better."""

    def scatter(self, rows: ndarray, centre: ndarray) -> ndarray:
        return rounded(super().scatter(rows, centre), "bfloat16").astype(np.float64)


class NuisancesSummed(CcsFit):
    """the other classes' scatters summed; average them."""

    def shares(self, counts: ndarray, others: ndarray) -> ndarray:
        return others


class NuisancesPooled(CcsFit):
    """the other classes weighted by their sizes; give each the same weight."""

    def shares(self, counts: ndarray, others: ndarray) -> ndarray:
        return counts * others / (counts @ others)


class TargetAmongNuisances(CcsFit):
    """the target counted among the other classes; leave it out of their mean."""

    def shares(self, counts: ndarray, others: ndarray) -> ndarray:
        return np.full(len(others), 1 / len(others))


class NuisancesOverAllClasses(CcsFit):
    """the other classes' sum divided by the number of all classes; divide by one less."""

    def shares(self, counts: ndarray, others: ndarray) -> ndarray:
        return others / len(others)


class PenaltyFixed(CcsFit):
    """r fixed at 1; use the argument."""

    def contrast(self, own: ndarray, nuisance: ndarray, r: float) -> ndarray:
        return own - nuisance


class ZeroPenaltyBecomesDefault(CcsFit):
    """r = 0 replaced by the default, as by `r or 1`; test for a missing value, not a false one."""

    def contrast(self, own: ndarray, nuisance: ndarray, r: float) -> ndarray:
        return own - (r or 1) * nuisance


class PenaltyAdded(CcsFit):
    """the other classes' scatter added; subtract it."""

    def contrast(self, own: ndarray, nuisance: ndarray, r: float) -> ndarray:
        return own + r * nuisance


class LargestMagnitude(CcsFit):
    """eigenvalues ranked by magnitude, as by an SVD; take the algebraically largest."""

    def kept(self, rising: ndarray, k: int) -> ndarray:
        return np.abs(rising).argsort()[-k:]


class SmallestEigenvalues(CcsFit):
    """the first k eigenvectors of a solver that sorts upwards; take the last k."""

    def kept(self, rising: ndarray, k: int) -> ndarray:
        return np.arange(k)


class PositiveEigenvaluesOnly(CcsFit):
    """negative eigenvalues dropped from the top k; keep all k."""

    def kept(self, rising: ndarray, k: int) -> ndarray:
        return np.flatnonzero(rising > 0)[-k:]


class SubspaceCapped(CcsFit):
    """k capped at the default of 32; allow every k up to d."""

    def kept(self, rising: ndarray, k: int) -> ndarray:
        return super().kept(rising, min(k, 32))


class TargetAgainstRest(CcsFit):
    """δ_t measured from the other classes' mean; measure it from μ_G, which includes the target."""

    def delta(self, means: ndarray, target: int, centre: ndarray) -> ndarray:
        return means[target] - np.delete(means, target, 0).mean(0)


class MeanNotDisplaced(CcsFit):
    """the target's mean projected as it is; subtract μ_G first."""

    def delta(self, means: ndarray, target: int, centre: ndarray) -> ndarray:
        return means[target]


class VectorUnprojected(CcsFit):
    """δ_t returned without its projection; return Pδ_t."""

    def vector(self, projector: ndarray, delta: ndarray) -> ndarray:
        return delta


class VectorNormalised(CcsFit):
    """v scaled to unit length; return Pδ_t, and normalise when steering."""

    def vector(self, projector: ndarray, delta: ndarray) -> ndarray:
        return projector @ delta / (np.linalg.norm(projector @ delta) or 1)


class VectorNegated(CcsFit):
    """v points away from the target; δ_t is μ_t − μ_G."""

    def vector(self, projector: ndarray, delta: ndarray) -> ndarray:
        return -projector @ delta
