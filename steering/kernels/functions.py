"""The Triton kernels with the reference's signatures. Tensors on the CPU go through Triton's interpreter."""

from torch import Tensor

from ..reference import prism_matrix
from .operations import HeadEdit, VectorAdd
from .tokens import Tokens


def edit(x: Tensor, mask: Tensor, matrix: Tensor) -> Tensor:
    edited = x.clone()
    HeadEdit(matrix).fused(edited, Tokens(mask))
    return edited


def prism_edit(x: Tensor, mask: Tensor, projector: Tensor, weight: Tensor, *, gain: float) -> Tensor:
    # Folded in float64, so that the matrix is rounded once.
    return edit(x, mask, prism_matrix(projector.double(), weight.double(), gain))


def ccs_add(hidden: Tensor, vector: Tensor, *, alpha: float) -> Tensor:
    return VectorAdd(vector, alpha).fused(hidden)
