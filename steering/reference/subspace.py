"""From a matrix to a projector on its leading left singular vectors."""

import torch
from torch import Tensor

EPS32 = torch.finfo(torch.float32).eps


def decompose(omega: Tensor) -> tuple[Tensor, Tensor]:
    """Left singular vectors `[..., d, d]`, as columns, and falling singular values `[..., d]`."""
    basis, sigma, _ = torch.linalg.svd(omega)
    return basis, sigma


def energy_rank(sigma: Tensor, gamma: float) -> Tensor:
    """The smallest `k` whose singular values (not their squares) hold the fraction γ, up to the numerical rank."""
    energy = sigma.double().cumsum(-1)
    rank = (energy < gamma * energy[..., -1:]).sum(-1) + 1
    numerical_rank = (sigma > sigma.shape[-1] * EPS32 * sigma[..., :1]).sum(-1)
    return rank.minimum(numerical_rank)


def leading_projector(basis: Tensor, rank: Tensor) -> Tensor:
    """`U_k U_kᵀ`, with a `k` for each head."""
    kept = torch.arange(basis.shape[-1], device=basis.device) < rank[..., None]
    return (basis * kept[..., None, :]) @ basis.mT
