"""Inputs for a kernel: seeded, in every layout that a model hands over, with the exact answer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from hypothesis import strategies as st
from torch import Tensor

from steering.checks.comparison import Comparison, close
from steering.checks.oracles.edits import exact_add, exact_edit
from steering.ports import Port, PortError

from .backend import device_for, launch, values

# From `B, T, H, d` to the shape of a buffer, and from that buffer to the `[B, T, H, d]` view.
LAYOUTS: dict[str, tuple[Callable[..., tuple[int, ...]], Callable[[Tensor], Tensor]]] = {
    "tokens_first": (lambda b, t, h, d: (b, t, h, d), lambda buffer: buffer),
    "heads_first": (lambda b, t, h, d: (b, h, t, d), lambda buffer: buffer.transpose(1, 2)),  # Gemma3
    "middle_block": (lambda b, t, h, d: (b, t, 3, h, d), lambda buffer: buffer[:, :, 1]),  # GPT-2, Phi-3
    "interleaved": (lambda b, t, h, d: (b, t, h, 3, d), lambda buffer: buffer[..., 2, :]),  # GPT-NeoX
    "sliced": (lambda b, t, h, d: (b, t + 3, h, d), lambda buffer: buffer[:, 2:-1]),  # A part of a cache
}
MASKS = ("full", "empty", "last", "ragged", "scattered")


class Problem(NamedTuple):
    """Activations, how to steer them or copies of them with a port's kernel, and how to judge the result."""

    x: Tensor
    steer: Callable[[Port, Tensor], Tensor]
    judge: Callable[[Tensor], Comparison]


@dataclass(frozen=True)
class EditCase:
    precision: str
    batch: int = 1
    length: int = 1
    heads: int = 1
    size: int = 16
    layout: str = "tokens_first"
    marks: str = "full"
    gain: float = 1.0
    gated: bool = False  # Every other head has a zero matrix.
    swamped: bool = False  # One large term in each sum, and many that half-precision accumulation would drop.
    seed: int = 0

    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """A buffer, the view `x` of it, the mask and the matrix."""
        device, dtype = device_for(self.precision), getattr(torch, self.precision)
        random = torch.Generator().manual_seed(self.seed)
        shape, view = LAYOUTS[self.layout]
        buffer = torch.randn(shape(self.batch, self.length, self.heads, self.size), generator=random)
        # Not symmetric, so that Mᵀ for M shows.
        matrix = self.gain * torch.randn(self.heads, self.size, self.size, generator=random) / self.size**0.5
        if self.swamped:
            buffer = 1 + buffer / 100
            matrix[:] = 64 * torch.finfo(dtype).eps * torch.logspace(-6, -1.1, self.size, base=2)[:, None]
            matrix[..., 0] = 64
        if self.gated:
            matrix[::2] = 0
        buffer = buffer.to(device, dtype)
        return buffer, view(buffer), self._mask(random).to(device), matrix.to(device, dtype)

    def _mask(self, random: torch.Generator) -> Tensor:
        column = torch.arange(self.length).expand(self.batch, -1)
        ends = torch.randint(self.length + 1, (2, self.batch, 1), generator=random)
        return {
            "full": column >= 0,
            "empty": column < 0,
            "last": column == self.length - 1,
            "ragged": (column >= ends.amin(0)) & (column < ends.amax(0)),
            "scattered": torch.rand(column.shape, generator=random) < 0.7,
        }[self.marks]

    def problem(self) -> Problem:
        _, x, mask, matrix = self.tensors()
        marked = mask.cpu().numpy()
        exact, tolerance = exact_edit(self.precision, values(x), marked, values(matrix), np.ones(self.heads), gain=1)

        def steer(port: Port, x: Tensor) -> Tensor:
            launch(port, "edit_kernel", x, mask.repeat(len(x) // self.batch, 1), matrix)
            return x

        return Problem(x, steer, lambda x: close("x", values(x), exact, tolerance * marked[..., None, None]))


@dataclass(frozen=True)
class AddCase:
    precision: str
    batch: int = 1
    length: int = 1
    size: int = 16
    alpha: float = 1.0
    scale: float = 1.0
    extremes: bool = False  # The first token is an attention sink, and the last is zero.
    sliced: bool = False  # A view with gaps between its tokens.
    seed: int = 0

    def problem(self) -> Problem:
        device, dtype = device_for(self.precision), getattr(torch, self.precision)
        random = torch.Generator().manual_seed(self.seed)
        hidden = self.scale * torch.randn(self.batch, self.length, self.size * (1 + self.sliced), generator=random)
        if self.extremes:
            hidden[:, -1] = 0
            hidden[:, 0, self.size // 3] = 12_000
        vector = (3 * torch.randn(self.size, generator=random)).to(device, dtype)
        hidden = hidden.to(device, dtype)[..., : self.size]
        exact, tolerance = exact_add(self.precision, values(hidden), values(vector), alpha=self.alpha)

        def steer(port: Port, hidden: Tensor) -> Tensor:
            result = launch(port, "add_kernel", hidden, vector, alpha=self.alpha)
            if not isinstance(result, Tensor) or (result.shape, result.dtype) != (hidden.shape, hidden.dtype):
                raise PortError("add_kernel must return a tensor with the shape and dtype of hidden")
            return result

        return Problem(hidden, steer, lambda steered: close("hidden", values(steered), exact, tolerance))


def pinned_edits(precision: str) -> list[EditCase]:
    sizes = (16, 17, 32, 64, 80, 96, 128, 200, 256)
    return [
        *(EditCase(precision, 2, 19, 2, size, marks="scattered") for size in sizes),
        *(EditCase(precision, 3, 11, 3, 80, layout, "ragged", gain=-0.3, gated=True) for layout in LAYOUTS),
        *(EditCase(precision, 2, 5, 5, 32, "heads_first", marks) for marks in MASKS),  # As many tokens as heads
        *(EditCase(precision, 1, length, 1, 16) for length in (63, 64, 65, 129, 257)),  # About the edges of blocks
        EditCase(precision, 3, 700, 3, 32, "interleaved", "scattered", gain=6.0),
        EditCase(precision, 1, 3, 1, 256, swamped=True),
    ]


def edit_cases(precision: str) -> st.SearchStrategy[EditCase]:
    return st.builds(
        EditCase,
        st.just(precision),
        batch=st.integers(1, 3),
        length=st.integers(1, 70),
        heads=st.integers(1, 3),
        size=st.integers(2, 32).map(lambda eighths: 8 * eighths),
        layout=st.sampled_from(list(LAYOUTS)),
        marks=st.sampled_from(MASKS),
        gain=st.sampled_from([1.0, 0.4, -0.3, 6.0]),
        gated=st.booleans(),
        seed=st.integers(0, 999),
    )


def pinned_adds(precision: str) -> list[AddCase]:
    return [
        *(AddCase(precision, 2, 5, size, 0.2) for size in (16, 17, 576, 2560, 5376, 16384)),
        AddCase(precision, 3, 131, 48, -0.5, sliced=True),
        AddCase(precision, 2, 4, 576, 0.2, extremes=True),
        AddCase(precision, 2, 4, 576, scale=20.0),  # No square overflows float16, but their sum does.
        AddCase(precision, 2, 4, 576, scale=1e-4),  # Every square underflows it.
    ]


def add_cases(precision: str) -> st.SearchStrategy[AddCase]:
    return st.builds(
        AddCase,
        st.just(precision),
        batch=st.integers(1, 3),
        length=st.integers(1, 20),
        size=st.integers(2, 512).map(lambda eighths: 8 * eighths),
        alpha=st.sampled_from([1.0, 0.2, -0.5, 0.0, 3.0]),
        extremes=st.booleans(),
        sliced=st.booleans(),
        seed=st.integers(0, 999),
    )
