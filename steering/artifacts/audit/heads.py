"""One head of Prism-Δ or SEKA, in any file, and how far two correct float32 runs may differ on it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from ...methods.projections import Highlighting
from ...numerics.precision import EPS32, is_finite, precision_of
from ...numerics.rounding import DIFFERENCE_NOISE, LONG_SUM_NOISE, entry_noise, solver_noise, storage_noise
from ...numerics.subspaces import Cut
from ...reference import energy_rank

# The gap at the cut as a fraction of σ₁, for files with no spectrum. Real heads have gaps this small at γ = 0.998.
USUAL_GAP = 4e-5


@dataclass(frozen=True, eq=False)
class Head:
    """A head that is not finite holds zeros. What its file does not record is None."""

    finite: bool
    stored: np.ndarray  # P as the file has it, [d, d]
    stored_weight: float
    storage_noise: float
    score: float | None = None  # D
    delta_min: float | None = None
    cut: Cut | None = None

    @cached_property
    def scale(self) -> float:
        """The factor by which the stored matrix exceeds a projector."""
        scale = float(np.square(self.stored).sum() / trace) if (trace := self.stored.trace()) else 1.0
        return 1.0 if abs(scale - 1) <= self.storage_noise else scale

    @cached_property
    def gated(self) -> bool:
        return not (self.stored_weight and self.stored.any())

    @property
    def weight(self) -> float:
        """Only `w·P` is observable, so a scale or a gate counts the same in either factor."""
        return 0.0 if self.gated else self.stored_weight * self.scale

    @property
    def projector(self) -> np.ndarray:
        return self.stored / self.scale * (not self.gated)

    @cached_property
    def rank(self) -> int:
        return round(self.projector.trace())

    @property
    def margin(self) -> float | None:
        """`D − δ_min`."""
        return None if self.score is None or self.delta_min is None else self.score - self.delta_min

    def weighs(self, weight: float) -> bool:
        return abs(self.weight - weight) <= (LONG_SUM_NOISE + 2 * self.storage_noise) * abs(weight)


# By layer and head, in the order of the file.
Heads = dict[tuple[int, int], Head]


def heads_of(artifact: Highlighting, tensors: dict[str, torch.Tensor | None], complement: bool = False) -> Heads:
    """From a channel's tensors, named as Prism-Δ's are. With `complement`, P spans the vectors after the cut."""
    arrays = {name: tensor.double().numpy() for name, tensor in tensors.items() if tensor is not None}
    _, count, size, _ = arrays["projector"].shape
    noise = storage_noise(size, precision_of(arrays["projector"]))

    def head(row: int, index: int) -> Head:
        own = {name: array[row, index] for name, array in arrays.items()}
        if not all(map(is_finite, own.values())):
            return Head(False, np.zeros((size, size)), 0.0, noise)
        cut = None
        if "basis" in own and artifact.gamma is not None:
            cut = _cut(own["basis"], own["sigma"], artifact.gamma, own.get("positive_size", 0))
            cut = cut.complement() if complement else cut
        weight, score = float(own.get("weight", 1)), own.get("discriminability")
        return Head(True, own["projector"], weight, noise, score, artifact.delta_min, cut)

    return {(layer, index): head(row, index) for row, layer in enumerate(artifact.layers) for index in range(count)}


def _cut(basis: np.ndarray, sigma: np.ndarray, gamma: float, cancelled: float) -> Cut:
    """`cancelled` is the norm of `Ω⁺` where the matrix is `Ω⁺ − Ω⁻`, whose rounding errors do not cancel."""
    size, energy = len(sigma), sigma.sum()
    slack = solver_noise(size) + (EPS32 * cancelled / energy if energy else 0)
    low, high = (int(energy_rank(torch.from_numpy(sigma), gamma + side * slack)) for side in (-1, 1))
    return Cut(basis, sigma, entry_noise(size) * sigma[0] + EPS32 * cancelled / size**0.5, range(low, high + 1))


def difference(first: Head, second: Head) -> str | None:
    """The first way in which the heads differ by more than rounding."""
    if not (first.finite and second.finite):
        return "NaN or infinity"
    if first.gated or second.gated:
        known = [(each.margin, each.delta_min or 0) for each in (first, second) if each.margin is not None]
        on_the_gate = known and all(abs(margin) <= LONG_SUM_NOISE * abs(gate) for margin, gate in known)
        which = "first" if first.gated else "second"
        return None if first.gated == second.gated or on_the_gate else f"gated in the {which} file only"
    cut, change = first.cut or second.cut, first.projector - second.projector
    if first.rank != second.rank:
        if not (cut and first.rank in cut.ranks and second.rank in cut.ranks):
            return "another rank"
        change -= cut.projector(first.rank) - cut.projector(second.rank)
    tolerance = DIFFERENCE_NOISE + first.storage_noise + second.storage_noise
    if cut:
        change = cut.unexplained(change, (second if first.cut else first).rank)
    else:
        tolerance += entry_noise(len(change)) / USUAL_GAP
    # The Frobenius norm is an upper bound that spares most heads a decomposition.
    if np.linalg.norm(change) > tolerance and np.linalg.norm(change, 2) > tolerance:
        return "another subspace"
    return None if first.weighs(second.weight) or second.weighs(first.weight) else "another weight"
