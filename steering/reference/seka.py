"""SEKA (Li et al., arXiv 2603.01281): separate projectors for `Ω⁺` and `Ω⁻`, on keys only."""

from torch import Tensor

from .prism import Contrast
from .subspace import decompose, energy_rank, leading_projector


def seka_projectors(contrast: Contrast, *, gamma: float, delta_min: float) -> tuple[Tensor, Tensor]:
    """`P⁺` spans the leading vectors of `Ω⁺`; `P⁻` spans those of `Ω⁻` after its leading ones."""

    def split(omega: Tensor) -> tuple[Tensor, Tensor]:
        basis, sigma = decompose(omega)
        rank = energy_rank(sigma, gamma)
        return leading_projector(basis, rank), leading_projector(basis.flip(-1), basis.shape[-1] - rank)

    (positive, _), (_, negative) = split(contrast.omega_positive), split(contrast.omega_negative)
    kept = (contrast.discriminability("released") >= delta_min)[..., None, None]
    return positive * kept, negative * kept


def seka_fit(
    neutral: Tensor, positive: Tensor, negative: Tensor, *, gamma: float, delta_min: float
) -> tuple[Tensor, Tensor]:
    return seka_projectors(Contrast.of(neutral, positive, negative), gamma=gamma, delta_min=delta_min)


def seka_matrix(positive: Tensor, negative: Tensor | None, gain_pos: float, gain_neg: float) -> Tensor:
    """The `M` of `k′ = k + Mk`."""
    if negative is None:
        return gain_pos * positive
    return (gain_pos * positive + gain_neg * negative) / 2
