"""Each operation chooses its route for each tensor: Triton on a GPU, and otherwise plain PyTorch."""

import torch
from torch import Tensor

from ..errors import SteeringError
from .operators import BLOCK, live_heads, scaled_add, scaled_edit
from .routes import MAX_HEAD_SIZE, launched, launches, needs_gradient, require_kernel, wide
from .tokens import Tokens, send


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
            self._traceable(x, tokens)
        elif self._size > MAX_HEAD_SIZE or not launched(x, self._launch, x, tokens):
            self._gathered(x, tokens)

    def fused(self, x: Tensor, tokens: Tokens) -> None:
        """By the Triton kernel, which is interpreted if `x` is on the CPU."""
        require_kernel(x, self._matrix, self._size)
        if self._has_work(x, tokens):
            self._launch(x, tokens)

    def _launch(self, x: Tensor, tokens: Tokens) -> None:
        heads, matrices = self._operands(x.device, x.dtype, launches().padded(self._size))
        launches().edit_launch(x, tokens.on(x.device), heads, matrices).run()

    def _gathered(self, x: Tensor, tokens: Tokens) -> None:
        heads, matrices = self._operands(x.device, wide(x.dtype), self._size)
        for rows, columns in tokens.on(x.device).split(BLOCK, 1):
            place = rows, columns, heads[:, None]
            picked = x[place].to(matrices.dtype)
            x[place] = torch.baddbmm(picked, picked, matrices).to(x.dtype)

    def _traceable(self, x: Tensor, tokens: Tokens) -> None:
        """With no shape that depends on the mask, and nothing kept for later calls, so that it can be traced."""
        matrices = self._matrix[None].to(x.device)
        scaled_edit(x, tokens.mask[None].to(x.device, wide(x.dtype)), live_heads(matrices), matrices)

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


class ScaledEdit:
    """`x += Σ gains[k]·M[k]·x` in place on a strided `[B, T, H, d]` view, for `M [K, H, d, d]`."""

    def __init__(self, matrices: Tensor) -> None:
        self._matrices = matrices
        self._prepared: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def __call__(self, x: Tensor, gains: Tensor) -> None:
        """`gains` is `[K, B, T]`."""
        if gains.shape[:1] + x.shape != gains.shape + self._matrices.shape[1:3] or len(gains) != len(self._matrices):
            raise SteeringError(
                f"activations {list(x.shape)} do not fit gains {list(gains.shape)} and matrices "
                f"{list(self._matrices.shape)}; they must be [B, T, H, d], [K, B, T] and [K, H, d, d]"
            )
        if x.device not in self._prepared or self._matrices.requires_grad:
            with torch.inference_mode(False):  # A later call may need gradients.
                matrices = send(self._matrices.to(wide(x.dtype)), x.device)
                self._prepared[x.device] = live_heads(matrices), matrices
        scaled_edit(x, gains.to(x.device), *self._prepared[x.device])


class VectorAdd:
    """`h + α‖h‖·v/‖v‖` on every token of `[..., d]`, as a new tensor."""

    def __init__(self, vector: Tensor, alpha: float | Tensor) -> None:
        if not vector.any():
            raise SteeringError("the steering vector is zero, so it has no direction; learn from classes that differ")
        vector = vector.cpu().double()
        self.step = alpha * vector / vector.norm()
        self._prepared: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def __call__(self, hidden: Tensor, gains: Tensor | None = None) -> Tensor:
        """`gains [...]`, on the device of `hidden`, multiplies α for each token."""
        self._check_shapes(hidden)
        if _is_traced(hidden, self.step):
            step = self.step.to(hidden.device, wide(hidden.dtype))
            return scaled_add(hidden, step.new_ones(hidden.shape[:-1]) if gains is None else gains, step)
        if gains is not None:
            return scaled_add(hidden, gains, self._operand(hidden))
        steered = hidden.new_empty(hidden.shape)
        if launched(hidden, self._launch, hidden, steered):
            return steered
        before = hidden.to(wide(hidden.dtype))
        return torch.addcmul(before, before.norm(dim=-1, keepdim=True), self._operand(hidden), out=steered)

    def fused(self, hidden: Tensor) -> Tensor:
        """By the Triton kernel, which is interpreted if `hidden` is on the CPU."""
        require_kernel(hidden, self.step)
        self._check_shapes(hidden)
        steered = hidden.new_empty(hidden.shape)
        self._launch(hidden, steered)
        return steered

    def _launch(self, hidden: Tensor, steered: Tensor) -> None:
        if hidden.numel():
            launches().add_launch(hidden.reshape(-1, hidden.shape[-1]), steered, self._operand(hidden)).run()

    def _check_shapes(self, hidden: Tensor) -> None:
        if hidden.shape[-1:] != self.step.shape:
            raise SteeringError(
                f"activations {list(hidden.shape)} do not fit a vector {list(self.step.shape)}; "
                "they must be [..., d] and [d]"
            )

    def _operand(self, hidden: Tensor) -> Tensor:
        if (key := (hidden.device, wide(hidden.dtype))) not in self._prepared:
            with torch.inference_mode(False):  # A later call may need the gradient of its gains.
                self._prepared[key] = send(self.step.detach().to(wide(hidden.dtype)), hidden.device)
        return self._prepared[key]


def _is_traced(x: Tensor, operand: Tensor) -> bool:
    return torch.compiler.is_compiling() or needs_gradient(x, operand)
