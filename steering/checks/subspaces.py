"""Which projectors are right, given that a port's matrix differs from the exact one by rounding."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..numerics.precision import EPS32, EPSILON, UNDERFLOW
from .comparison import Comparison, near, norm, within

# A wrong direction moves a projector by up to √2, so a looser bound than this proves little.
LOOSEST_BOUND = 0.1


def sum_noise(left: np.ndarray, right: np.ndarray) -> float:
    """A bound on the Frobenius error of `leftᵀ right / n` in float32, in any order of summation.

    Rounding errors add like a random walk (Higham and Mary, 2019) over partial sums, which have a drift and a spread.
    """
    rows = len(left)
    drift = norm(left.T @ right) / rows
    spread = np.sqrt(np.mean(np.square(left).sum(1) * np.square(right).sum(1)))
    return EPS32 * (np.sqrt(rows) * drift + 2 * float(spread))


def solver_noise(dim: int) -> float:
    """The relative backward error of a stable float32 decomposition: its stopping rule, and one rounding a step."""
    return (16 + dim) * EPS32


def storage_noise(dim: int, rank: float, precision: str) -> float:
    """The Frobenius error of forming `UUᵀ` from vectors that are orthonormal in float32, and storing it."""
    return (EPSILON[precision] + 2 * solver_noise(dim)) * np.sqrt(max(rank, 1)) + dim * UNDERFLOW[precision]


def rank_of(projector: np.ndarray) -> int:
    """By counting eigenvalues, since a trace summed from bfloat16 entries can be off by one."""
    return int((np.linalg.eigvalsh(projector + projector.T) > 1).sum())


def is_projector(projector: np.ndarray, precision: str) -> Iterator[Comparison]:
    noise = storage_noise(len(projector), np.trace(projector), precision)
    yield near("Pᵀ, which should be P,", projector.T, projector, 2 * noise)
    yield near("P², which should be P,", projector @ projector, projector, 3 * noise)


@dataclass(frozen=True)
class Spectrum:
    """The exact decomposition, values falling, of a matrix that the port knows to within `noise`."""

    basis: np.ndarray
    values: np.ndarray
    noise: float
    # Every rank that rounding could lead to.
    ranks: range
    precision: str

    def projector(self, rank: int) -> np.ndarray:
        return self.basis[:, :rank] @ self.basis[:, :rank].T

    def storage(self, rank: int) -> float:
        return storage_noise(len(self.values), rank, self.precision)

    def leaks(self, rank: int) -> np.ndarray:
        """For each vector, how far rounding can move it across the cut (Davis–Kahan, as in Yu et al., 2015)."""
        padded = np.r_[np.inf, self.values, -np.inf]
        gaps = np.r_[self.values[:rank] - padded[rank + 1], padded[rank] - self.values[rank:]]
        return np.where(gaps > 0, 2**1.5 * self.noise / np.maximum(gaps, 1e-300), np.inf)

    def tolerance(self) -> float | None:
        """The bound on a right projector's error, where only one projector is right."""
        leak = self.leaks(self.ranks[0]).max()
        return leak + self.storage(self.ranks[0]) if len(self.ranks) == 1 and leak <= LOOSEST_BOUND else None

    def judge(self, projector: np.ndarray) -> Iterator[Comparison]:
        """Vectors that tie at the cut may mix freely; all others must be inside or outside. All tied: no verdict."""
        rank = rank_of(projector)
        if rank not in self.ranks:
            yield within("the rank of P", rank, self.ranks[0], self.ranks[-1])
            return
        leaks = self.leaks(rank)
        clear = leaks <= LOOSEST_BOUND
        inside, tied = self.basis[:, :rank][:, clear[:rank]], self.basis[:, ~clear]
        nearest = inside @ inside.T + tied @ (tied.T @ projector @ tied) @ tied.T
        # With a tie there are two borders, one on each side of it.
        borders = 1 if clear.all() else 2
        shape = list(is_projector(projector, self.precision))
        if clear.any():
            yield near("the projector P", projector, nearest, borders * leaks[clear].max() + self.storage(rank))
            yield from shape
        else:
            yield from (comparison for comparison in shape if not comparison.holds)
