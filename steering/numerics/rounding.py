"""Bounds on what rounding does to sums, decompositions and stored projectors."""

import numpy as np
from numpy.linalg import norm

from .precision import EPS32, EPSILON, UNDERFLOW

# Activations are good to 16ε, and a difference of them, which may be a thousandth of their size, to this fraction.
DIFFERENCE_NOISE = 16 * EPS32 / 1e-3
# The relative error of a sum of up to 2²⁰ terms, whose rounding errors add like a random walk.
LONG_SUM_NOISE = 2**10 * EPS32


def sum_noise(left: np.ndarray, right: np.ndarray) -> float:
    """A bound on the Frobenius error of `leftᵀ right / n` in float32, in any order of summation.

    Rounding errors add like a random walk (Higham and Mary, 2019) over partial sums, which have a drift and a spread.
    """
    rows = len(left)
    drift = norm(left.T @ right) / rows
    spread = np.sqrt(np.mean(np.square(left).sum(1) * np.square(right).sum(1)))
    return float(EPS32 * (np.sqrt(rows) * drift + 2 * spread))


def solver_noise(dim: int) -> float:
    """The relative backward error of a stable float32 decomposition: its stopping rule, and one rounding a step."""
    return (16 + dim) * EPS32


def entry_noise(dim: int) -> float:
    """The part of that error that falls on one pair of directions."""
    return solver_noise(dim) / dim**0.5


def storage_noise(dim: int, precision: str, rank: float = 1) -> float:
    """The Frobenius error of forming `UUᵀ` from vectors that are orthonormal in float32, and storing it."""
    return (EPSILON[precision] + 2 * solver_noise(dim)) * max(rank, 1) ** 0.5 + dim * UNDERFLOW[precision]
