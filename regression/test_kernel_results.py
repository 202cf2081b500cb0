"""A port's kernels against the float64 reference."""

from collections.abc import Iterator
from typing import Any

import torch

from steering.checks.check import NotCovered, check
from steering.checks.comparison import Comparison, close
from steering.checks.environment import environment
from steering.ports import Port, PortError

from .kernel_backend import bits, launch, launch_add
from .kernel_cases import LAYOUTS, AddCase, EditCase, add_cases, edit_cases, pinned_adds, pinned_edits

# The two widths of number. bfloat16 moves through memory as float16 does.
WIDTHS = ("float32", "float16")
REPEATS = 3


def _edit_check(precision: str) -> Any:
    def agrees(port: Port, case: EditCase) -> Iterator[Comparison]:
        _, inputs = case.build()
        judge = case.judge(inputs)
        launch(port, "edit_kernel", *inputs)
        yield judge(inputs.x)

    agrees.__name__ = f"test_edit_{precision}"
    agrees.__doc__ = f"In {precision}, the edit kernel gives x + Mx for every layout, size and mask."
    cases, strategy = pinned_edits(precision), edit_cases(precision)
    return check(f"kernel.edit_{precision}", "edit_kernel", pinned=cases, strategy=strategy)(agrees)


def _add_check(precision: str) -> Any:
    def agrees(port: Port, case: AddCase) -> Iterator[Comparison]:
        hidden, vector = case.build()
        judge = case.judge(hidden, vector)
        yield judge(launch_add(port, hidden, vector, case.alpha))

    agrees.__name__ = f"test_add_{precision}"
    agrees.__doc__ = f"In {precision}, the add kernel gives h + α‖h‖v/‖v‖, for attention sinks and tiny states too."
    cases, strategy = pinned_adds(precision), add_cases(precision)
    return check(f"kernel.add_{precision}", "add_kernel", pinned=cases, strategy=strategy)(agrees)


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
    buffer, inputs = case.build()
    judge, original = case.judge(inputs), inputs.x.clone()
    others = torch.ones_like(buffer, dtype=torch.bool)
    LAYOUTS[case.layout][1](others)[inputs.mask] = False
    # Multiplying by a mask, or adding zero, changes each of the first three; a stray store changes the last.
    poison = buffer.new_tensor([torch.nan, torch.inf, -0.0, 1.0, 2.0])
    buffer[others] = poison[torch.arange(int(others.sum()), device=buffer.device) % len(poison)]
    before = [bits(buffer[others]), bits(inputs.matrix)]
    launch(port, "edit_kernel", *inputs)
    yield close("the bits outside the marked tokens", bits(buffer[others]), before[0])
    yield close("the bits of the matrix", bits(inputs.matrix), before[1])
    yield judge(torch.where(inputs.mask[..., None, None], inputs.x, original))


@check(
    "kernel.edit_repeats",
    "edit_kernel",
    pinned=[EditCase(precision, 2, 50, 2, size, marks="scattered") for precision in WIDTHS for size in (64, 256)],
)
def test_edit_repeats(port: Port, case: EditCase) -> Iterator[Comparison]:
    """The edit kernel gives the same bits each time."""
    runs = [case.build()[1] for _ in range(REPEATS)]
    for inputs in runs:
        launch(port, "edit_kernel", *inputs)
    for inputs in runs[1:]:
        yield close("the bits of a repeated run", bits(inputs.x), bits(runs[0].x))


@check("kernel.add_repeats", "add_kernel", pinned=[AddCase(precision, 2, 20, 2560) for precision in WIDTHS])
def test_add_repeats(port: Port, case: AddCase) -> Iterator[Comparison]:
    """The add kernel gives the same bits each time."""
    first, *others = (bits(launch_add(port, *case.build(), case.alpha)) for _ in range(REPEATS))
    for other in others:
        yield close("the bits of a repeated run", other, first)


@check("kernel.gpu", pinned=[None])
def test_gpu(port: Port, case: None) -> Iterator[Comparison]:
    """The kernel checks run on a GPU."""
    if not torch.cuda.is_available():
        if environment.require_gpu:
            raise PortError("--require-gpu was given, and PyTorch finds no CUDA device")
        raise NotCovered("there is no GPU, so races and the compiled code's results are not seen")
    yield close("a sum on the GPU", torch.ones(3, device="cuda").sum().item(), 3)
