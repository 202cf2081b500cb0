"""How far apart two subspaces are, and how far rounding can move one."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

# A wrong direction moves a projector by up to √2, so a looser bound than this proves little.
LOOSEST_BOUND = 0.1


def rank_of(projector: np.ndarray) -> int:
    """By counting eigenvalues, since a trace summed from bfloat16 entries can be off by one."""
    return int((np.linalg.eigvalsh(projector + projector.T) > 1).sum())


def unit(vector: np.ndarray) -> np.ndarray:
    return vector / (np.linalg.norm(vector) or 1)


def principal_angles(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Between two projectors, in degrees and rising. From their sines, which keep small angles exact."""
    smaller, larger = sorted((first, second), key=lambda projector: round(projector.trace()))
    sines = np.linalg.svdvals(smaller - larger @ smaller)[: round(smaller.trace())]
    return np.degrees(np.arcsin(sines.clip(max=1)))[::-1]


@dataclass(frozen=True, eq=False)
class Cut:
    """A decomposition whose leading vectors span a projector, of a matrix that is known to within `noise`."""

    basis: np.ndarray  # As columns, [d, d]
    values: np.ndarray  # Falling, [d]
    noise: float
    ranks: range  # Every rank that rounding could lead to.

    def projector(self, rank: int) -> np.ndarray:
        return self.basis[:, :rank] @ self.basis[:, :rank].T

    def complement(self) -> Self:
        end = len(self.values) + 1
        ranks = range(end - self.ranks.stop, end - self.ranks.start)
        return replace(self, basis=self.basis[:, ::-1], values=-self.values[::-1], ranks=ranks)

    def leaks(self, rank: int) -> np.ndarray:
        """For each vector, how far noise of that norm moves it across the cut (Davis–Kahan, as in Yu et al., 2015)."""
        padded = np.r_[np.inf, self.values, -np.inf]
        gaps = np.r_[self.values[:rank] - padded[rank + 1], padded[rank] - self.values[rank:]]
        return np.where(gaps > 0, 2**1.5 * self.noise / np.maximum(gaps, 1e-300), np.inf)

    def entry_leaks(self, rank: int) -> np.ndarray:
        """For each entry of `UᵀPU`, how far that noise in each entry moves it. Tied vectors mix freely."""
        inside = np.arange(len(self.values)) < rank
        gaps = np.abs(self.values[:, None] - self.values)
        across = self.noise / gaps.clip(self.noise or 1) * (inside[:, None] != inside)
        return across + across @ across

    def unexplained(self, difference: np.ndarray, rank: int) -> np.ndarray:
        """What noise in each entry cannot account for in the difference of two projectors."""
        leaks = self.entry_leaks(rank)
        return difference - self.basis @ (self.basis.T @ difference @ self.basis).clip(-leaks, leaks) @ self.basis.T
