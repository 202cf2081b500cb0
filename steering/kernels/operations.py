"""Each operation chooses its route for each tensor: Triton on a GPU, and otherwise plain PyTorch."""

from functools import cache
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

from ..errors import SteeringError
from .tokens import Tokens, send

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
MAX_HEAD_SIZE = 256
# Tokens that plain PyTorch gathers at a time: few enough to stay in the cache until they are written back.
_BLOCK = 512


class HeadEdit:
    """`x += Mx` in place on the highlighted tokens of a strided `[B, T, H, d]` view, for `matrix [H, d, d]`."""

    def __init__(self, matrix: Tensor) -> None:
        if matrix.ndim != 3 or matrix.shape[1] != matrix.shape[2]:
            raise SteeringError(f"matrices {list(matrix.shape)} do not fit; they must be [H, d, d]")
        self._matrix, self._token_shape, self._size = matrix, matrix.shape[:2], matrix.shape[2]
        self._heads = matrix.flatten(1).any(1).nonzero()[:, 0]
        self._head_count = len(self._heads)
        self._prepared: dict[tuple[torch.device, torch.dtype, int], tuple[Tensor, Tensor]] = {}

    def __call__(self, x: Tensor, tokens: Tokens) -> None:
        if not self._has_work(x, tokens):
            return
        if _is_traced(x, self._matrix):
            self._dense(x, tokens)
        elif _has_kernels(x) and self._size <= MAX_HEAD_SIZE:
            self._launch(x, tokens)
        else:
            self._gathered(x, tokens)

    def fused(self, x: Tensor, tokens: Tokens) -> None:
        """By the Triton kernel, which is interpreted if `x` is on the CPU."""
        _require_kernel(x, self._matrix)
        if self._size > MAX_HEAD_SIZE:
            raise NotImplementedError(f"the kernel serves head sizes up to {MAX_HEAD_SIZE}")
        if self._has_work(x, tokens):
            self._launch(x, tokens)

    def _launch(self, x: Tensor, tokens: Tokens) -> None:
        launches, device = _launches(), x.device
        heads, matrices = self._operands(device, x.dtype, launches.padded(self._size))
        launches.edit_launch(x, tokens.on(device), heads, matrices).run()

    def _gathered(self, x: Tensor, tokens: Tokens) -> None:
        heads, matrices = self._operands(x.device, _wide(x), self._size)
        for rows, columns in tokens.on(x.device).split(_BLOCK, 1):
            place = rows, columns, heads[:, None]
            picked = x[place].to(matrices.dtype)
            x[place] = torch.baddbmm(picked, picked, matrices).to(x.dtype)

    def _dense(self, x: Tensor, tokens: Tokens) -> None:
        """With no shape that depends on the mask, and nothing kept for later calls, so that it can be traced."""
        wide = x.to(_wide(x), copy=True)
        edited = wide + torch.einsum("hij,bthj->bthi", self._matrix.to(wide), wide)
        x.copy_(torch.where(tokens.mask.to(x.device)[..., None, None], edited, wide))

    def _has_work(self, x: Tensor, tokens: Tokens) -> bool:
        """Refuses shapes that do not fit, as the kernel has no bounds to stop it."""
        if x.shape != tokens.mask.shape + self._token_shape:
            raise SteeringError(
                f"activations {list(x.shape)} do not fit a mask {list(tokens.mask.shape)} and matrices "
                f"{list(self._matrix.shape)}; they must be [B, T, H, d], [B, T] and [H, d, d]"
            )
        return self._head_count > 0 and (torch.compiler.is_compiling() or tokens.count > 0)

    def _operands(self, device: torch.device, dtype: torch.dtype, width: int) -> tuple[Tensor, Tensor]:
        """The heads that are not gated, and their `Mᵀ` padded to `width`."""
        if (key := (device, dtype, width)) not in self._prepared:
            matrices = self._matrix.new_zeros((self._head_count, width, width), dtype=dtype)
            matrices[:, : self._size, : self._size] = self._matrix[self._heads].mT
            self._prepared[key] = send(self._heads, device), send(matrices, device)
        return self._prepared[key]


class VectorAdd:
    """`h + α‖h‖·v/‖v‖` on every token of `[..., d]`, as a new tensor."""

    def __init__(self, vector: Tensor, alpha: float) -> None:
        if not vector.any():
            raise SteeringError("the steering vector is zero, so it has no direction; learn from classes that differ")
        vector = vector.cpu().double()
        self._step = alpha * vector / vector.norm()
        self._prepared: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def __call__(self, hidden: Tensor) -> Tensor:
        traced = _is_traced(hidden, self._step)
        if not traced and _has_kernels(hidden):
            return self.fused(hidden)
        self._check_shapes(hidden)
        wide = hidden.to(_wide(hidden))
        step = self._step.to(wide) if traced else self._operand(hidden)
        return torch.addcmul(wide, wide.norm(dim=-1, keepdim=True), step).to(hidden.dtype)

    def fused(self, hidden: Tensor) -> Tensor:
        """By the Triton kernel, which is interpreted if `hidden` is on the CPU."""
        _require_kernel(hidden, self._step)
        self._check_shapes(hidden)
        steered = hidden.new_empty(hidden.shape)
        if hidden.numel():
            _launches().add_launch(hidden.reshape(-1, hidden.shape[-1]), steered, self._operand(hidden)).run()
        return steered

    def _check_shapes(self, hidden: Tensor) -> None:
        if hidden.shape[-1:] != self._step.shape:
            raise SteeringError(
                f"activations {list(hidden.shape)} do not fit a vector {list(self._step.shape)}; "
                "they must be [..., d] and [d]"
            )

    def _operand(self, hidden: Tensor) -> Tensor:
        if (key := (hidden.device, _wide(hidden))) not in self._prepared:
            self._prepared[key] = send(self._step.to(_wide(hidden)), hidden.device)
        return self._prepared[key]


def _wide(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def _needs_gradient(x: Tensor, operand: Tensor) -> bool:
    return torch.is_grad_enabled() and (x.requires_grad or operand.requires_grad)


def _is_traced(x: Tensor, operand: Tensor) -> bool:
    return torch.compiler.is_compiling() or _needs_gradient(x, operand)


def _has_kernels(x: Tensor) -> bool:
    return x.is_cuda and x.dtype in DTYPES and _is_supported(x.get_device())


@cache
def _is_supported(gpu: int) -> bool:
    """Triton is built for Linux, and for Ampere or newer."""
    return find_spec("triton") is not None and torch.cuda.get_device_capability(gpu) >= (8, 0)


def _require_kernel(x: Tensor, operand: Tensor) -> None:
    if x.dtype not in DTYPES:
        raise NotImplementedError(f"the kernels serve float32, float16 and bfloat16, not {x.dtype}")
    if _needs_gradient(x, operand):
        raise NotImplementedError("the kernels have no gradient")


@cache
def _launches() -> ModuleType:
    """Triton is imported on first use."""
    from . import launches

    return launches
