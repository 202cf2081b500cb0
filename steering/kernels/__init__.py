"""The two steering operations: fused Triton kernels on a GPU, plain PyTorch elsewhere."""

from .functions import ccs_add, edit, prism_edit
from .operations import HeadEdit, ScaledEdit, VectorAdd
from .tokens import Tokens

__all__ = ["HeadEdit", "ScaledEdit", "Tokens", "VectorAdd", "ccs_add", "edit", "prism_edit"]
