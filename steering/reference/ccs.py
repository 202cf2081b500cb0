"""Contrastive covariance steering (Xenos et al., arXiv 2610.14025)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Moments:
    """All that a fit needs of one class. Batches add up without cancellation, as each is centred first."""

    count: int
    mean: Tensor  # μ_c, [..., d]
    covariance: Tensor  # Σ_c, divided by n_c, [..., d, d]

    @classmethod
    def of(cls, rows: Tensor) -> Self:
        """From `[..., n, d]`."""
        count, mean = rows.shape[-2], rows.double().mean(-2)
        centred = rows - mean[..., None, :]
        return cls(count, mean, centred.mT @ centred / count)

    def __add__(self, other: Self) -> Self:
        count = self.count + other.count
        share, step = other.count / count, other.mean - self.mean
        covariance = self.covariance.lerp(other.covariance, share) + share * (1 - share) * _outer(step)
        return type(self)(count, self.mean + share * step, covariance)


def _outer(vector: Tensor) -> Tensor:
    return vector[..., :, None] * vector[..., None, :]


def displacements(classes: Sequence[Moments]) -> Tensor:
    """Each `δ_c = μ_c − μ_G`, where `μ_G` is the mean of the class means, not of the samples."""
    means = torch.stack([moments.mean for moments in classes])
    return means - means.mean(0)


def scatters(classes: Sequence[Moments]) -> Tensor:
    """Each `S_c`: the second moment about `μ_G`."""
    return torch.stack([moments.covariance for moments in classes]) + _outer(displacements(classes))


def ccs_contrast(classes: Sequence[Moments], *, target: int, r: float) -> Tensor:
    """`A_t = S_t − r·mean(S_c for c ≠ t)`."""
    others = list(scatters(classes))
    own = others.pop(target)
    return own - r * torch.stack(others).mean(0)


def ccs_solve(classes: Sequence[Moments], *, target: int, k: int, r: float) -> tuple[Tensor, Tensor]:
    """`v = Pδ_t` and `P`, on the `k` algebraically largest eigenvalues, negative ones included."""
    _, rising = torch.linalg.eigh(ccs_contrast(classes, target=target, r=r))
    projector = rising[..., -k:] @ rising[..., -k:].mT
    return torch.einsum("...ij,...j->...i", projector, displacements(classes)[target]), projector


def ccs_fit(classes: Sequence[Tensor], *, target: int, k: int, r: float) -> tuple[Tensor, Tensor]:
    """A list of `[..., n_c, d]` to `v [..., d]` and `P [..., d, d]`."""
    return ccs_solve([Moments.of(rows) for rows in classes], target=target, k=k, r=r)


def ccs_add(hidden: Tensor, vector: Tensor, *, alpha: float) -> Tensor:
    """`h + α‖h‖·v/‖v‖` on every token, the first included: `hidden [B, T, d]`, `vector [d]`."""
    if not vector.any():
        raise ValueError("the steering vector is zero, so it has no direction")
    return hidden + alpha * hidden.norm(dim=-1, keepdim=True) * (vector / vector.norm())
