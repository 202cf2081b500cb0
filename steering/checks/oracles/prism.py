"""What a Prism-Δ fit may return: the exact answer in float64, and how far rounding can move it.

Written in NumPy from the definitions, sharing nothing with the reference, so that each checks the other.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...numerics.precision import EPS32, EPSILON, UNDERFLOW
from ...numerics.rounding import solver_noise, sum_noise
from ...ports import Port
from ..comparison import Comparison, close, near, norm
from .subspaces import Spectrum

# The reference draws the line of "no signal" at 16ε₃₂. Ports are held only to cases well on either side of it.
CLEARLY_NOISE, CLEARLY_SIGNAL = 2 * EPS32, 5e-4


def discriminability(shift: np.ndarray, profile: str) -> float:
    total = norm(shift) if profile == "released" else np.linalg.norm(shift, axis=1).sum()
    return float(total / len(shift))


def observed(projector: np.ndarray, weight: np.ndarray, precision: str) -> tuple[np.ndarray, float]:
    """`P` and `w` as the edit sees them. Only their product counts, so a scale may move from one to the other."""
    if not weight or not projector.any():
        return np.zeros_like(projector), 0.0
    scale = norm(projector) ** 2 / trace if (trace := np.trace(projector)) else 1.0
    if abs(scale - 1) <= 2 * (EPSILON[precision] + solver_noise(len(projector))):
        scale = 1.0
    return projector / scale, float(weight * scale)


@dataclass(frozen=True)
class PrismOracle:
    omega: np.ndarray
    spectrum: Spectrum
    weight: float
    weight_tolerance: float
    # Both are true where D or the signal sits on its threshold.
    may_be_off: bool
    may_be_on: bool

    @classmethod
    def of(
        cls,
        port: Port,
        neutral: np.ndarray,
        positive: np.ndarray,
        negative: np.ndarray,
        *,
        gamma: float,
        delta_min: float,
        input_error: float = 0.0,
    ) -> "PrismOracle":
        """`input_error` is relative, for activations that the port computed itself or that were rounded again."""
        neutral, positive, negative = (np.asarray(each, np.float64) for each in (neutral, positive, negative))
        (rows, dim), shift, epsilon = neutral.shape, positive - negative, EPSILON[port.precision]
        omega = neutral.T @ shift / rows
        basis, sigma, _ = np.linalg.svd(omega)

        # A port may take Ω⁺ − Ω⁻, whose rounding errors do not cancel.
        noise = sum_noise(neutral, positive) + sum_noise(neutral, negative) + solver_noise(dim) * norm(omega)
        shift_error = input_error * (norm(positive) + norm(negative))
        # Independent errors in the rows average out.
        noise += 2 * shift_error * norm(neutral) / rows**1.5
        ranks = _ranks(sigma, gamma, noise, rows)
        if ranks[-1] > (exact_rank := int((sigma > 1e-12 * sigma[0]).sum())) >= ranks[0] and not input_error:
            # Zero singular values are clear where their computed values stay well under d·ε·σ₁, the usual cut-off.
            size = sum(np.linalg.norm(neutral.T @ side / rows, 2) for side in (positive, negative))
            if dim >= 16 and (1 + np.sqrt(rows) / 6) * size <= dim * sigma[0] / 2:
                ranks = range(ranks[0], exact_rank + 1)

        score = discriminability(shift, port.profile)
        score_error = (epsilon + (np.sqrt(rows * dim) + 8) * EPS32) * score + EPS32 * abs(delta_min)
        score_error += shift_error / (rows if port.profile == "released" else np.sqrt(rows))
        weight = float(np.logaddexp(0, score - delta_min))
        # The slope of softplus is at most min(w, 1); log(1 + exp(x)) also loses one absolute ε₃₂.
        weight_error = min(weight, 1) * score_error + 2 * epsilon * weight + 4 * EPS32 * (1 + weight)
        signal = norm(shift) / norm(positive) if positive.any() else np.inf if shift.any() else 0.0
        margin = score - delta_min if port.profile == "released" else np.inf
        return cls(
            omega,
            Spectrum(basis, sigma, noise, ranks, port.precision),
            weight,
            weight_error + UNDERFLOW[port.precision],
            may_be_off=signal < CLEARLY_SIGNAL or norm(omega) <= noise or margin <= score_error,
            may_be_on=signal > CLEARLY_NOISE and bool(omega.any()) and margin >= -score_error,
        )

    def judge(self, projector: np.ndarray, weight: np.ndarray) -> Iterator[Comparison]:
        projector, seen_weight = observed(projector, weight, self.spectrum.precision)
        if not self.may_be_on:
            what = "w·P of a head that is gated or has no signal"
            yield near(what, seen_weight * projector, np.zeros_like(projector), EPS32 * self.weight)
        elif seen_weight or not self.may_be_off:
            subspace = list(self.spectrum.judge(projector))
            yield from subspace
            scale = close("the weight w", seen_weight, self.weight, self.weight_tolerance)
            if subspace or not scale.holds:
                yield scale


def _ranks(sigma: np.ndarray, gamma: float, noise: float, rows: int) -> range:
    """The singular values move by at most √d·noise in sum (Mirsky), and a port may drop those near zero."""
    dim, energy = len(sigma), sigma.cumsum()
    slack = np.sqrt(dim) * noise + dim * EPS32 * energy[-1]
    low, high = (int((energy < gamma * energy[-1] + side * slack).sum()) + 1 for side in (-1, 1))
    certain = int((sigma > max(rows, dim) * EPS32 * sigma[0] + noise).sum())
    return range(max(min(low, certain), 1), min(high, dim) + 1)
