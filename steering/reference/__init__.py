"""The mathematics: tensors in, tensors out. Leading dimensions of a fit are a batch of heads."""

from .ccs import Moments, ccs_add, ccs_contrast, ccs_fit, ccs_solve, displacements, scatters
from .prism import Contrast, Profile, edit, prism_edit, prism_fit, prism_matrix, prism_projection, prism_spectrum
from .seka import seka_fit, seka_matrix, seka_projectors
from .subspace import decompose, energy_rank, leading_projector

__all__ = [
    "Contrast",
    "Moments",
    "Profile",
    "ccs_add",
    "ccs_contrast",
    "ccs_fit",
    "ccs_solve",
    "decompose",
    "displacements",
    "edit",
    "energy_rank",
    "leading_projector",
    "prism_edit",
    "prism_fit",
    "prism_matrix",
    "prism_projection",
    "prism_spectrum",
    "scatters",
    "seka_fit",
    "seka_matrix",
    "seka_projectors",
]
