"""Offsets that do not fit in 32 bits, and more tokens than a grid's second axis holds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from steering.checks.check import NotCovered, check
from steering.checks.comparison import Comparison
from steering.ports import Port

from .kernel_backend import launch, launch_add, needing_memory
from .kernel_cases import AddCase, EditCase

EDIT = EditCase("float16", 3, 3, 3, 128, marks="scattered", seed=1)
ADD = AddCase("float16", 3, 3, 2560)
INT32 = 2**31


@dataclass(frozen=True)
class Far:
    """A small view whose three places along one axis are 2³⁰ elements apart."""

    axis: int

    def spread(self, tensor: Tensor) -> Tensor:
        """Only the pages that are used take memory on a CPU. The view starts midway, so that an offset that wraps
        round lands inside the buffer, and gives a wrong answer in place of a crash."""
        strides = list(tensor.stride())
        strides[self.axis] = INT32 // 2
        buffer = tensor.new_empty(2 * INT32 + tensor.numel())
        return buffer.as_strided(tensor.shape, strides, INT32).copy_(tensor)


@dataclass(frozen=True)
class Large:
    """A small case repeated along the batch until it has more than so many elements."""

    elements: int = INT32

    def copies(self, tensor: Tensor) -> int:
        if self.elements >= INT32 and not tensor.is_cuda:
            raise NotCovered("filling 2³¹ elements needs a GPU")
        return self.elements // tensor.numel() + 2


def _every_copy(judge: Callable[[Tensor], Comparison], result: Tensor, copies: int) -> Iterator[Comparison]:
    for extreme in torch.aminmax(result.unflatten(0, (copies, -1)), dim=0):
        yield judge(extreme)


@check("kernel.edit_far", "edit_kernel", pinned=[Far(axis) for axis in range(3)])
def test_edit_far(port: Port, case: Far) -> Iterator[Comparison]:
    """The edit kernel reaches a row, a token or a head that lies 2³¹ elements away."""
    _, inputs = EDIT.build()
    judge = EDIT.judge(inputs)
    with needing_memory(9):
        x = case.spread(inputs.x)
        launch(port, "edit_kernel", x, inputs.mask, inputs.matrix)
    yield judge(x)


@check("kernel.add_far", "add_kernel", pinned=[Far(1)])
def test_add_far(port: Port, case: Far) -> Iterator[Comparison]:
    """The add kernel reaches a token that lies 2³¹ elements away."""
    hidden, vector = ADD.build()
    judge = ADD.judge(hidden[:1], vector)
    with needing_memory(9):
        yield judge(launch_add(port, case.spread(hidden[:1]), vector, ADD.alpha))


@check("kernel.edit_large", "edit_kernel", pinned=[Large()])
def test_edit_large(port: Port, case: Large) -> Iterator[Comparison]:
    """The edit kernel serves a full tensor of more than 2³¹ elements."""
    _, inputs = EDIT.build()
    judge, copies = EDIT.judge(inputs), case.copies(inputs.x)
    with needing_memory(5):
        x = inputs.x.repeat(copies, 1, 1, 1)
        launch(port, "edit_kernel", x, inputs.mask.repeat(copies, 1), inputs.matrix)
        yield from _every_copy(judge, x, copies)


@check("kernel.add_large", "add_kernel", pinned=[Large()])
def test_add_large(port: Port, case: Large) -> Iterator[Comparison]:
    """The add kernel serves a full tensor of more than 2³¹ elements."""
    hidden, vector = ADD.build()
    judge, copies = ADD.judge(hidden, vector), case.copies(hidden)
    with needing_memory(9):
        yield from _every_copy(judge, launch_add(port, hidden.repeat(copies, 1, 1), vector, ADD.alpha), copies)
