"""The kernels as a port: on a GPU if there is one, and otherwise in Triton's interpreter.

`steering.kernels.port` is float32; `steering.kernels.port:float16` and `:bfloat16` are the other precisions.
"""

import numpy as np
import torch
from torch import Tensor

from ..errors import SteeringError
from . import functions
from .operations import HeadEdit, VectorAdd
from .tokens import Tokens


def edit_kernel(x: Tensor, mask: Tensor, matrix: Tensor) -> None:
    HeadEdit(matrix).fused(x, Tokens(mask))


def add_kernel(hidden: Tensor, vector: Tensor, *, alpha: float) -> Tensor:
    return VectorAdd(vector, alpha).fused(hidden)


class _Port:
    edit_kernel = staticmethod(edit_kernel)
    add_kernel = staticmethod(add_kernel)

    def __init__(self, precision: str) -> None:
        self.precision = precision

    def prism_edit(
        self, x: np.ndarray, mask: np.ndarray, projector: np.ndarray, weight: np.ndarray, *, gain: float
    ) -> np.ndarray:
        operands = (torch.from_numpy(np.array(array)) for array in (mask, projector, weight))
        return self._array(functions.prism_edit(self._activations(x), *operands, gain=gain))

    def ccs_add(self, hidden: np.ndarray, vector: np.ndarray, *, alpha: float) -> np.ndarray:
        return self._array(add_kernel(self._activations(hidden), torch.from_numpy(np.array(vector)), alpha=alpha))

    def _activations(self, array: np.ndarray) -> Tensor:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        return torch.from_numpy(np.array(array)).to(device, getattr(torch, self.precision))

    @staticmethod
    def _array(tensor: Tensor) -> np.ndarray:
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()


float32, float16 = _Port("float32"), _Port("float16")
precision, prism_edit, ccs_add = float32.precision, float32.prism_edit, float32.ccs_add


def __getattr__(name: str) -> _Port:
    if name != "bfloat16":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not torch.cuda.is_available():
        raise SteeringError("bfloat16 needs a GPU, as Triton's interpreter gets its products wrong; use :float16")
    return _Port(name)
