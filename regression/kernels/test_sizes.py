"""Offsets that do not fit in 32 bits, and more tokens than a grid's second axis holds."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from steering.checks.check import NotCovered, check
from steering.checks.comparison import Comparison
from steering.ports import Port

from .backend import needing_memory
from .cases import AddCase, EditCase, Problem

EDIT = EditCase("float16", 3, 3, 3, 128, marks="scattered", seed=1)
ADD = AddCase("float16", 3, 3, 2560)
INT32 = 2**31


@dataclass(frozen=True)
class Far:
    """A small view whose three places along one axis are 2³⁰ elements apart."""

    axis: int

    def attempt(self, port: Port, problem: Problem) -> Iterator[Comparison]:
        """Only the pages that are used take memory on a CPU. The view starts midway, so that an offset that wraps
        round lands inside the buffer, and gives a wrong answer in place of a crash."""
        x, steer, judge = problem
        strides = list(x.stride())
        strides[self.axis] = INT32 // 2
        with needing_memory(9):
            yield judge(steer(port, x.new_empty(2 * INT32 + x.numel()).as_strided(x.shape, strides, INT32).copy_(x)))


@dataclass(frozen=True)
class Large:
    """A small case repeated along the batch until it has more than so many elements."""

    elements: int = INT32

    def attempt(self, port: Port, problem: Problem, gigabytes: int) -> Iterator[Comparison]:
        x, steer, judge = problem
        if self.elements >= INT32 and not x.is_cuda:
            raise NotCovered("filling 2³¹ elements needs a GPU")
        copies = self.elements // x.numel() + 2
        with needing_memory(gigabytes):
            steered = steer(port, x.repeat(copies, *[1] * (x.ndim - 1))).unflatten(0, (copies, -1))
            yield from map(judge, torch.aminmax(steered, dim=0))


@check("kernel.edit_far", "edit_kernel", pinned=[Far(axis) for axis in range(3)])
def test_edit_far(port: Port, case: Far) -> Iterator[Comparison]:
    """The edit kernel reaches a row, a token or a head that lies 2³¹ elements away."""
    return case.attempt(port, EDIT.problem())


@check("kernel.add_far", "add_kernel", pinned=[Far(1)])
def test_add_far(port: Port, case: Far) -> Iterator[Comparison]:
    """The add kernel reaches a token that lies 2³¹ elements away."""
    return case.attempt(port, replace(ADD, batch=1).problem())


@check("kernel.edit_large", "edit_kernel", pinned=[Large()])
def test_edit_large(port: Port, case: Large) -> Iterator[Comparison]:
    """The edit kernel serves a full tensor of more than 2³¹ elements."""
    return case.attempt(port, EDIT.problem(), gigabytes=5)


@check("kernel.add_large", "add_kernel", pinned=[Large()])
def test_add_large(port: Port, case: Large) -> Iterator[Comparison]:
    """The add kernel serves a full tensor of more than 2³¹ elements."""
    return case.attempt(port, ADD.problem(), gigabytes=9)
