"""A port's kernels against the float64 reference."""

from collections.abc import Iterator
from typing import Any

import torch

from steering.checks.check import NotCovered, check
from steering.checks.comparison import Comparison, close
from steering.ports import Port

from .backend import bits, kernel_check, launch
from .cases import LAYOUTS, AddCase, EditCase, add_cases, edit_cases, pinned_adds, pinned_edits

# The two widths of number. bfloat16 moves through memory as float16 does.
WIDTHS = ("float32", "float16")
REPEATS = 3


def _agrees(port: Port, case: EditCase | AddCase) -> Iterator[Comparison]:
    x, steer, judge = case.problem()
    yield judge(steer(port, x))


def _edit_check(precision: str) -> Any:
    statement = f"In {precision}, the edit kernel gives x + Mx for every layout, size and mask."
    cases = {"pinned": pinned_edits(precision), "strategy": edit_cases(precision)}
    return kernel_check(f"edit_{precision}", "edit_kernel", statement, _agrees, **cases)


def _add_check(precision: str) -> Any:
    statement = f"In {precision}, the add kernel gives h + α‖h‖v/‖v‖, for attention sinks and tiny states too."
    cases = {"pinned": pinned_adds(precision), "strategy": add_cases(precision)}
    return kernel_check(f"add_{precision}", "add_kernel", statement, _agrees, **cases)


test_edit_float32, test_edit_float16, test_edit_bfloat16 = map(_edit_check, (*WIDTHS, "bfloat16"))
test_add_float32, test_add_float16, test_add_bfloat16 = map(_add_check, (*WIDTHS, "bfloat16"))


@check(
    "kernel.edit_untouched",
    "edit_kernel",
    pinned=[
        EditCase(precision, 2, 9, 2, size, layout, marks)
        for precision in WIDTHS
        for layout in LAYOUTS
        for size, marks in ((80, "scattered"), (16, "last"), (16, "empty"))
    ],
)
def test_edit_untouched(port: Port, case: EditCase) -> Iterator[Comparison]:
    """Unmarked tokens and the view's neighbours in memory keep every bit, and never reach a marked token."""
    buffer, x, mask, matrix = case.tensors()
    original, _, judge = case.problem()
    others = torch.ones_like(buffer, dtype=torch.bool)
    LAYOUTS[case.layout][1](others)[mask] = False
    # Multiplying by a mask, or adding zero, changes each of the first three; a stray store changes the last.
    poison = buffer.new_tensor([torch.nan, torch.inf, -0.0, 1.0, 2.0])
    buffer[others] = poison[torch.arange(int(others.sum()), device=buffer.device) % len(poison)]
    before = [bits(buffer[others]), bits(matrix)]
    launch(port, "edit_kernel", x, mask, matrix)
    yield close("the bits outside the marked tokens", bits(buffer[others]), before[0])
    yield close("the bits of the matrix", bits(matrix), before[1])
    yield judge(torch.where(mask[..., None, None], x, original))


def _repeats(port: Port, case: EditCase | AddCase) -> Iterator[Comparison]:
    first, *others = (bits(steer(port, x)) for x, steer, _ in (case.problem() for _ in range(REPEATS)))
    return (close("the bits of a repeated run", other, first) for other in others)


@check(
    "kernel.edit_repeats",
    "edit_kernel",
    pinned=[EditCase(precision, 2, 50, 2, size, marks="scattered") for precision in WIDTHS for size in (64, 256)],
)
def test_edit_repeats(port: Port, case: EditCase) -> Iterator[Comparison]:
    """The edit kernel gives the same bits each time."""
    return _repeats(port, case)


@check("kernel.add_repeats", "add_kernel", pinned=[AddCase(precision, 2, 20, 2560) for precision in WIDTHS])
def test_add_repeats(port: Port, case: AddCase) -> Iterator[Comparison]:
    """The add kernel gives the same bits each time."""
    return _repeats(port, case)


@check("kernel.gpu", pinned=[None])
def test_gpu(port: Port, case: None) -> Iterator[Comparison]:
    """The kernel checks run on a GPU."""
    if not torch.cuda.is_available():
        raise NotCovered("there is no GPU, so races and the compiled code's results are not seen")
    yield close("a sum on the GPU", torch.ones(3, device="cuda").sum().item(), 3)
