"""How far two correct float32 runs may differ, from no more than a file records."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ..reference import energy_rank
from ..reference.subspace import EPS32

# Activations are good to 16ε, and a difference of them, which may be a thousandth of their size, to this share.
FLOOR = 16 * EPS32 / 1e-3
# Of D and w: rounding errors add like a random walk, over a sum of up to 2²⁰ terms.
SUM_ERROR = 2**10 * EPS32
# The gap at the cut as a share of σ₁, for files with no spectrum. Real heads have gaps this small at γ = 0.998.
USUAL_GAP = 4e-5


def solver_error(size: int) -> float:
    """The relative backward error of a stable float32 decomposition."""
    return (16 + size) * EPS32


def entry_error(size: int) -> float:
    """The part of that error that falls on one pair of directions."""
    return solver_error(size) / math.sqrt(size)


def storage_error(projectors: Tensor) -> float:
    """Of forming `UUᵀ` in float32 and storing it. A file that was saved in half precision shows it in its values."""
    finite = projectors.nan_to_num(0, 0, 0)
    halves = (dtype for dtype in (torch.bfloat16, torch.float16) if finite.to(dtype).to(finite).equal(finite))
    # Whole numbers are exact in any precision, so they show nothing.
    stored = next(halves, torch.float32) if finite.frac().any() else torch.float32
    return torch.finfo(stored).eps + 2 * solver_error(projectors.shape[-1])


@dataclass(frozen=True, eq=False)
class Cut:
    """A spectrum whose leading vectors span a projector."""

    basis: Tensor  # As columns, [d, d]
    values: Tensor  # Falling, [d]
    noise: float  # Of one entry of the matrix that was decomposed.
    ranks: range  # Every rank that rounding could lead to.

    @classmethod
    def by_energy(cls, basis: Tensor, sigma: Tensor, gamma: float, cancelled: float) -> Self:
        """`cancelled` is the norm of `Ω⁺` where the matrix is `Ω⁺ − Ω⁻`, whose rounding errors do not cancel."""
        size, energy = len(sigma), sigma.sum().item()
        slack = solver_error(size) + (EPS32 * cancelled / energy if energy else 0)
        low, high = (int(energy_rank(sigma, gamma + side * slack)) for side in (-1, 1))
        noise = entry_error(size) * sigma[0].item() + EPS32 * cancelled / math.sqrt(size)
        return cls(basis.double(), sigma, noise, range(low, high + 1))

    def complement(self) -> Self:
        size = len(self.values)
        ranks = range(size + 1 - self.ranks.stop, size + 1 - self.ranks.start)
        return type(self)(self.basis.flip(1), -self.values.flip(0), self.noise, ranks)

    def projector(self, rank: int) -> Tensor:
        return self.basis[:, :rank] @ self.basis[:, :rank].T

    def leaks(self, rank: int) -> Tensor:
        """How far rounding can move each entry of `UᵀPU`: noise over gap (Davis–Kahan). Tied vectors mix freely."""
        inside = torch.arange(len(self.values)) < rank
        gaps = (self.values[:, None] - self.values).abs()
        across = (self.noise / gaps).nan_to_num(0).clamp(max=1) * (inside[:, None] != inside)
        return across + across @ across

    def unexplained(self, difference: Tensor, rank: int) -> Tensor:
        """What rounding cannot account for in the difference of two projectors."""
        leaks = self.leaks(rank)
        return difference - self.basis @ (self.basis.T @ difference @ self.basis).clamp(-leaks, leaks) @ self.basis.T
