"""How each program is tiled and started: on a GPU, in Triton's interpreter, or compiled for a GPU that is not here."""

from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import mangle_type

from .programs import add_program, edit_program


class Launch(NamedTuple):
    program: Any
    instances: int  # All on the grid's first axis, as the others end at 65,535.
    arguments: tuple[Any, ...]  # A tensor on the right device first, and the constants last.
    warps: int
    stages: int = 1

    @property
    def _options(self) -> dict[str, Any]:
        return {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}

    def run(self) -> None:
        tensor = self.arguments[0]
        program, arguments = (self.program, self.arguments) if tensor.is_cuda else _interpreted(self)
        # Triton launches on the current device, wherever the tensors are. On a short prompt, switching to it shows.
        elsewhere = tensor.is_cuda and tensor.get_device() != torch.cuda.current_device()
        with torch.cuda.device(tensor.device) if elsewhere else nullcontext():
            program.run(*arguments, grid=(self.instances,), warmup=False, **self._options)

    def compile(self, capability: int) -> Any:
        """The kernel that `run` would build on a GPU of that compute capability (80 for sm_80). Needs no GPU."""
        signature, constants, hints = {}, {}, {}
        for parameter, value in zip(self.program.params, self.arguments, strict=True):
            number = value.data_ptr() if isinstance(value, Tensor) else value
            special = not parameter.do_not_specialize
            if parameter.is_constexpr or (special and number == 1):
                signature[parameter.name], constants[parameter.name] = "constexpr", value
                continue
            signature[parameter.name] = mangle_type(value)
            if special and number % 16 == 0:
                hints[parameter.num,] = [["tt.divisibility", 16]]
        return triton.compile(
            triton.compiler.ASTSource(self.program, signature, constants, hints),
            target=GPUTarget("cuda", capability, 32),
            options=self._options,
        )


def _interpreted(launch: Launch) -> tuple[Any, tuple[Any, ...]]:
    from triton.runtime.interpreter import InterpretedFunction

    if launch.arguments[0].dtype == torch.bfloat16:
        raise NotImplementedError("bfloat16 needs a GPU: Triton's interpreter gets its products wrong")
    # With NumPy 2.4, the interpreter of Triton 3.6 can only loop up to a constant.
    named = zip(launch.program.arg_names, launch.arguments, strict=True)
    arguments = tuple(tl.constexpr(value) if name == "steps" else value for name, value in named)
    return InterpretedFunction(launch.program.fn), arguments


@cache
def padded(size: int) -> int:
    """Triton's blocks are powers of two, and those of a product at least 16."""
    return max(16, 1 << (size - 1).bit_length())


@cache
def _edit_tiling(size: int, dtype: torch.dtype) -> tuple[int, int, int, int, int]:
    """WIDTH, ROWS, DEPTH, warps and stages. Each fits the 99 KiB of shared memory of the smallest Ampere GPUs."""
    width = padded(size)
    if dtype == torch.float32:
        return width, min(64, 4096 // width), 16, 4, 2
    if width <= 128:
        # Looking up a token's place takes half of the stages: five is the least that double-buffers the tokens.
        return width, 64, width, 4, 5
    return width, 64, 32, 8, 3


@cache
def _instances(device: int) -> int:
    """How many programs to start: whole waves, whether a multiprocessor holds one, two or three at a time.

    The interpreter gets few, so that small inputs loop there too.
    """
    return 6 * torch.cuda.get_device_properties(device).multi_processor_count if device >= 0 else 4


def edit_launch(x: Tensor, places: Tensor, heads: Tensor, matrices: Tensor) -> Launch:
    return _edit_launch(x, places, places.shape[1], heads, matrices, scaled=False)


def scaled_edit_launch(x: Tensor, gains: Tensor, heads: Tensor, matrices: Tensor) -> Launch:
    """The grid covers all tokens, whatever `gains [B, T]` holds; those with a gain of zero are not read."""
    return _edit_launch(x, gains, gains.numel(), heads, matrices, scaled=True)


def _edit_launch(x: Tensor, tokens: Tensor, count: int, heads: Tensor, matrices: Tensor, *, scaled: bool) -> Launch:
    """A few long-lived programs for each head, so that each loads its matrix once and streams tokens past it."""
    size, head_count = x.shape[3], heads.shape[0]
    width, rows, depth, warps, stages = _edit_tiling(size, x.dtype)
    blocks = -(-count // rows)
    steps = -(-blocks // max(1, _instances(x.get_device()) // head_count))
    constants = size, width, rows, depth, scaled
    arguments = (x, tokens, heads, matrices, count, x.shape[1], head_count, steps, *x.stride(), *constants)
    return Launch(edit_program, head_count * -(-blocks // steps), arguments, warps, stages)


def add_launch(hidden: Tensor, steered: Tensor, step: Tensor, gains: Tensor | None = None) -> Launch:
    """`hidden` is `[tokens, d]`. A program holds whole rows in registers, so it reads each once."""
    count, size = hidden.shape
    width = padded(size)
    rows, warps = max(1, 2048 // width), min(32, max(4, width // 512))
    constants = size, width, rows, gains is not None
    arguments = (hidden, steered, step, step if gains is None else gains, count, *hidden.stride(), *constants)
    return Launch(add_program, -(-count // rows), arguments, warps)
