"""Which projectors are right, given that a port's matrix differs from the exact one by rounding."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...numerics.rounding import storage_noise
from ...numerics.subspaces import LOOSEST_BOUND, Cut, rank_of
from ..comparison import Comparison, near, within


def is_projector(projector: np.ndarray, precision: str) -> Iterator[Comparison]:
    noise = storage_noise(len(projector), precision, np.trace(projector))
    yield near("Pᵀ, which should be P,", projector.T, projector, 2 * noise)
    yield near("P², which should be P,", projector @ projector, projector, 3 * noise)


@dataclass(frozen=True, eq=False)
class Spectrum(Cut):
    """The exact decomposition, beside the precision in which a port stores its projector."""

    precision: str

    def storage(self, rank: int) -> float:
        return storage_noise(len(self.values), self.precision, rank)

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
