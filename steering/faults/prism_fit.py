"""Faults in fitting Prism-Δ."""

import numpy as np
from numpy import ndarray

from ..numerics.precision import EPS32, rounded
from .fault import Fault


class PrismFit(Fault):
    spoils = ("prism_fit",)

    def prism_fit(self, *given: ndarray, gamma: float, delta_min: float) -> tuple[ndarray, ndarray]:
        neutral, positive, negative = (self.rows(each.astype(np.float64)) for each in given)
        basis, sigma = self.decompose(self.omega(neutral, positive, negative))
        score = self.score(positive - negative)
        on = self.has_signal(positive, negative) and not self.gated(score, delta_min)
        rank = min(self.rank(self.energy(sigma), gamma), self.most_rank(sigma)) if on else 0
        projector = self.projector(basis, sigma, rank)
        return rounded(projector, self.precision), rounded(self.weight(score, delta_min), self.precision)

    def rows(self, rows: ndarray) -> ndarray:
        return rows

    def omega(self, neutral: ndarray, positive: ndarray, negative: ndarray) -> ndarray:
        return neutral.T @ (positive - negative) / len(neutral)

    def decompose(self, omega: ndarray) -> tuple[ndarray, ndarray]:
        return np.linalg.svd(omega)[:2]

    def energy(self, sigma: ndarray) -> ndarray:
        return sigma.cumsum()

    def rank(self, energy: ndarray, gamma: float) -> int:
        return int((energy < gamma * energy[-1]).sum()) + 1

    def most_rank(self, sigma: ndarray) -> int:
        return int((sigma > len(sigma) * EPS32 * sigma.max()).sum())

    def projector(self, basis: ndarray, sigma: ndarray, rank: int) -> ndarray:
        return basis[:, :rank] @ basis[:, :rank].T

    def has_signal(self, positive: ndarray, negative: ndarray) -> bool:
        return bool(np.linalg.norm(positive - negative) > 16 * EPS32 * np.linalg.norm(positive))

    def score(self, shift: ndarray) -> float:
        return float(np.linalg.norm(shift, axis=None if self.profile == "released" else 1).sum() / len(shift))

    def gated(self, score: float, delta_min: float) -> bool:
        return self.profile == "released" and score < delta_min

    def weight(self, score: float, delta_min: float) -> float:
        return np.logaddexp(0, score - delta_min)


class RightVectors(PrismFit):
    """right singular vectors in place of left ones; build P from the columns of U, with Ω_Δ = Hᵀ(H⁺ − H⁻)/N."""

    def decompose(self, omega: ndarray) -> tuple[ndarray, ndarray]:
        return super().decompose(omega.T)


class SymmetrisedOmega(PrismFit):
    """Ω_Δ made symmetric before it is decomposed; take the SVD of Ω_Δ as it is."""

    def decompose(self, omega: ndarray) -> tuple[ndarray, ndarray]:
        return super().decompose(omega + omega.T)


class CentredRows(PrismFit):
    """rows centred before the cross-covariance; subtract no mean."""

    def omega(self, neutral: ndarray, positive: ndarray, negative: ndarray) -> ndarray:
        return super().omega(neutral - neutral.mean(0), positive, negative)


class NormalisedRows(PrismFit):
    """rows scaled to unit length; use the keys and values as they are."""

    def rows(self, rows: ndarray) -> ndarray:
        return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12)


class PositiveOnly(PrismFit):
    """the subspace of Ω⁺, as in SEKA; decompose Ω⁺ − Ω⁻."""

    def omega(self, neutral: ndarray, positive: ndarray, negative: ndarray) -> ndarray:
        return super().omega(neutral, positive, 0 * negative)


class SumOfConditions(PrismFit):
    """Ω⁺ and Ω⁻ added; subtract them."""

    def omega(self, neutral: ndarray, positive: ndarray, negative: ndarray) -> ndarray:
        return super().omega(neutral, positive, -negative)


class ShiftCovariance(PrismFit):
    """the covariance of H⁺ − H⁻ with itself; multiply by the neutral rows, Hᵀ(H⁺ − H⁻)."""

    def omega(self, neutral: ndarray, positive: ndarray, negative: ndarray) -> ndarray:
        return super().omega(positive - negative, positive, negative)


class PositiveAsNeutral(PrismFit):
    """H⁺ in place of H on the left of the product; multiply by the neutral rows."""

    def omega(self, neutral: ndarray, positive: ndarray, negative: ndarray) -> ndarray:
        return super().omega(positive, positive, negative)


class OmegaInBfloat16(PrismFit):
    """Ω_Δ rounded to bfloat16; accumulate and decompose in float32 or better."""

    def omega(self, neutral: ndarray, positive: ndarray, negative: ndarray) -> ndarray:
        return rounded(super().omega(neutral, positive, negative), "bfloat16").astype(np.float64)


class OmegaInFloat16(PrismFit):
    """Ω_Δ rounded to float16; accumulate and decompose in float32 or better."""

    precision = "float16"

    def omega(self, neutral: ndarray, positive: ndarray, negative: ndarray) -> ndarray:
        return rounded(super().omega(neutral, positive, negative), "float16").clip(-65504, 65504).astype(np.float64)


class RowsCapped(PrismFit):
    """only the first 512 rows used; sum over every row."""

    def rows(self, rows: ndarray) -> ndarray:
        return rows[:512]


class LastBlockDropped(PrismFit):
    """the rows after the last whole block of 128 left out; add the remainder too."""

    def rows(self, rows: ndarray) -> ndarray:
        return rows[: len(rows) // 128 * 128 or None]


class SquaredEnergy(PrismFit):
    """energy summed over squared singular values; sum the singular values themselves."""

    def energy(self, sigma: ndarray) -> ndarray:
        return np.square(sigma).cumsum()


class RankOneShort(PrismFit):
    """k counts the values below γ, and stops one short; add the one that crosses γ."""

    def rank(self, energy: ndarray, gamma: float) -> int:
        return max(super().rank(energy, gamma) - 1, 1)


class RankOneLong(PrismFit):
    """k is one more than the least rank that reaches γ; add one only once."""

    def rank(self, energy: ndarray, gamma: float) -> int:
        return super().rank(energy, gamma) + 1


class RankAsShareOfDimensions(PrismFit):
    """γ read as a share of the dimensions; it is a share of the sum of singular values."""

    def rank(self, energy: ndarray, gamma: float) -> int:
        return int(np.ceil(gamma * len(energy)))


class GammaAsShareDropped(PrismFit):
    """γ read as the share of energy to drop; it is the share to keep."""

    def rank(self, energy: ndarray, gamma: float) -> int:
        return super().rank(energy, 1 - gamma)


class EnergyNotNormalised(PrismFit):
    """γ compared with the cumulative energy itself; divide it by the total first."""

    def rank(self, energy: ndarray, gamma: float) -> int:
        return int((energy < gamma).sum()) + 1


class GammaIgnored(PrismFit):
    """γ fixed at 0.998; use the argument."""

    def rank(self, energy: ndarray, gamma: float) -> int:
        return super().rank(energy, 0.998)


class RankCapped(PrismFit):
    """k capped at 64, as by a truncated SVD; allow every rank up to d."""

    def most_rank(self, sigma: ndarray) -> int:
        return min(super().most_rank(sigma), 64)


class RankPastNumericalRank(PrismFit):
    """γ = 1 keeps directions whose singular value is zero; cap k at the numerical rank."""

    def rank(self, energy: ndarray, gamma: float) -> int:
        return len(energy) if gamma == 1 else super().rank(energy, gamma)

    def most_rank(self, sigma: ndarray) -> int:
        return len(sigma) * bool(sigma.any())


class AbsoluteRankThreshold(PrismFit):
    """singular values under a fixed 1e-6 taken as zero; make the threshold relative to σ₁."""

    def most_rank(self, sigma: ndarray) -> int:
        return min(super().most_rank(sigma), int((sigma > 1e-6).sum()))


class SmallestVectors(PrismFit):
    """the last k singular vectors kept; sort the values in falling order and keep the first."""

    def projector(self, basis: ndarray, sigma: ndarray, rank: int) -> ndarray:
        return super().projector(basis[:, ::-1], sigma, rank)


class ProjectorScaledBySigma(PrismFit):
    """directions weighted by their singular values; P = U_kU_kᵀ has no σ in it."""

    def projector(self, basis: ndarray, sigma: ndarray, rank: int) -> ndarray:
        return super().projector(basis * np.sqrt(sigma / (sigma[0] or 1)), sigma, rank)


class NoiseBecomesProjector(PrismFit):
    """rounding noise taken for signal; return P = 0 when ‖H⁺ − H⁻‖ is within rounding of ‖H⁺‖."""

    def has_signal(self, positive: ndarray, negative: ndarray) -> bool:
        return True


class ProjectorFromZero(NoiseBecomesProjector):
    """a rank of at least one even when Ω_Δ = 0; return P = 0 for a head without signal."""

    def most_rank(self, sigma: ndarray) -> int:
        return max(super().most_rank(sigma), 1)


class ZeroEnergyDivided(PrismFit):
    """NaN from dividing by a total energy of zero; return P = 0 for a head without signal."""

    def projector(self, basis: ndarray, sigma: ndarray, rank: int) -> ndarray:
        return super().projector(basis, sigma, rank) * (sigma.sum() / sigma.sum())


class GateMissing(PrismFit):
    """no hard gate under `released`; return P = 0 when D < δ_min."""

    def gated(self, score: float, delta_min: float) -> bool:
        return False


class GateUnderPaper(PrismFit):
    """a hard gate under `paper`; keep P, and let the weight fall."""

    profile = "paper"

    def gated(self, score: float, delta_min: float) -> bool:
        return score < delta_min


class GateOnWeight(PrismFit):
    """the gate compares w with δ_min; compare D."""

    def gated(self, score: float, delta_min: float) -> bool:
        return super().gated(self.weight(score, delta_min), delta_min)


class ScoreAsRootMeanSquare(PrismFit):
    """D as ‖H⁺ − H⁻‖_F/√N; divide by N under `released`, and average the rows' norms under `paper`."""

    def score(self, shift: ndarray) -> float:
        return float(np.linalg.norm(shift) / np.sqrt(len(shift)))


class ScoreOfMeanShift(PrismFit):
    """D as the norm of the mean shift; take the norms before averaging."""

    def score(self, shift: ndarray) -> float:
        return float(np.linalg.norm(shift.mean(0)))


class ScoreOverRowsLessOne(PrismFit):
    """D divided by N − 1; divide by N."""

    def score(self, shift: ndarray) -> float:
        return super().score(shift) * len(shift) / max(len(shift) - 1, 1)


class SigmoidWeight(PrismFit):
    """a sigmoid for the weight; use softplus."""

    def weight(self, score: float, delta_min: float) -> float:
        return np.exp(-np.logaddexp(0, delta_min - score))


class ReluWeight(PrismFit):
    """max(D − δ_min, 0) for the weight; use softplus."""

    def weight(self, score: float, delta_min: float) -> float:
        return max(score - delta_min, 0)


class UniformWeight(PrismFit):
    """a weight of one for every head; use softplus(D − δ_min)."""

    def weight(self, score: float, delta_min: float) -> float:
        return 1


class WeightWithoutThreshold(PrismFit):
    """softplus(D) for the weight; subtract δ_min first."""

    def weight(self, score: float, delta_min: float) -> float:
        return super().weight(score, 0)


class SoftplusOverflows(PrismFit):
    """log(1 + exp(x)) overflows for a large D; use logaddexp(0, x)."""

    def weight(self, score: float, delta_min: float) -> float:
        return np.log1p(np.exp(np.float32(score - delta_min)))
