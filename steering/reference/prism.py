"""Prism-Δ (Ge et al., arXiv 2603.10705) for one channel. Prism-ΔV does the same to keys and to values."""

from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from .subspace import EPS32, decompose, energy_rank, leading_projector

Profile = Literal["released", "paper"]


@dataclass(frozen=True)
class Contrast:
    """All that a fit needs of `H`, `H⁺` and `H⁻`, as sums over rows, so that batches add up."""

    rows: int
    cross_positive: Tensor  # HᵀH⁺
    cross_shift: Tensor  # Hᵀ(H⁺ − H⁻)
    shift_norms: Tensor  # Σ‖h⁺ − h⁻‖
    shift_squares: Tensor  # ‖H⁺ − H⁻‖²
    positive_squares: Tensor  # ‖H⁺‖²

    @classmethod
    def of(cls, neutral: Tensor, positive: Tensor, negative: Tensor) -> Self:
        """From three `[..., N, d]`. Nothing is centred."""
        neutral, positive = neutral.double(), positive.double()
        shift = positive - negative
        return cls(
            rows=neutral.shape[-2],
            cross_positive=neutral.mT @ positive,
            cross_shift=neutral.mT @ shift,
            shift_norms=shift.norm(dim=-1).sum(-1),
            shift_squares=shift.square().sum((-2, -1)),
            positive_squares=positive.square().sum((-2, -1)),
        )

    def __add__(self, other: Self) -> Self:
        return type(self)(**{name: total + getattr(other, name) for name, total in vars(self).items()})

    @property
    def omega_delta(self) -> Tensor:
        return self.cross_shift / self.rows

    @property
    def omega_positive(self) -> Tensor:
        return self.cross_positive / self.rows

    @property
    def omega_negative(self) -> Tensor:
        return self.omega_positive - self.omega_delta

    @property
    def has_signal(self) -> Tensor:
        """False where `H⁺` and `H⁻` differ by rounding alone, which must never become a projector."""
        return self.shift_squares.sqrt() > 16 * EPS32 * self.positive_squares.sqrt()

    def discriminability(self, profile: Profile) -> Tensor:
        return (self.shift_squares.sqrt() if profile == "released" else self.shift_norms) / self.rows


def prism_spectrum(contrast: Contrast) -> tuple[Tensor, Tensor]:
    """`U` and `σ` of `Ω_Δ`. A head without signal has `σ = 0`, and so rank 0."""
    return decompose(contrast.omega_delta * contrast.has_signal[..., None, None])


def prism_projection(
    basis: Tensor, sigma: Tensor, discriminability: Tensor, *, gamma: float, delta_min: float, profile: Profile
) -> tuple[Tensor, Tensor]:
    """The projector `P` and the weight `w`. Only the released code has the hard gate."""
    rank = energy_rank(sigma, gamma)
    if profile == "released":
        rank = rank * (discriminability >= delta_min)
    return leading_projector(basis, rank), torch.nn.functional.softplus(discriminability - delta_min)


def prism_fit(
    neutral: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    gamma: float,
    delta_min: float,
    profile: Profile = "released",
) -> tuple[Tensor, Tensor]:
    """Three `[..., N, d]` to `P [..., d, d]` and `w [...]`."""
    contrast = Contrast.of(neutral, positive, negative)
    discriminability = contrast.discriminability(profile)
    return prism_projection(
        *prism_spectrum(contrast), discriminability, gamma=gamma, delta_min=delta_min, profile=profile
    )


def prism_matrix(projector: Tensor, weight: Tensor, gain: float) -> Tensor:
    return gain * weight[..., None, None] * projector


def edit(x: Tensor, mask: Tensor, matrix: Tensor) -> Tensor:
    """`x + Mx` on the highlighted tokens: `x [B, T, H, d]`, `mask [B, T]`, `matrix [H, d, d]`."""
    return torch.where(mask[..., None, None], x + torch.einsum("hij,bthj->bthi", matrix, x), x)


def prism_edit(x: Tensor, mask: Tensor, projector: Tensor, weight: Tensor, *, gain: float) -> Tensor:
    return edit(x, mask, prism_matrix(projector, weight, gain))
