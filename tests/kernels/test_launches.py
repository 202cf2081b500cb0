"""The CUDA route, as far as it goes without a GPU: Triton's own launcher, with a driver that only names a target."""

from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from steering.kernels import launches  # noqa: E402
from steering.regression.kernels.compilation import evidence  # noqa: E402
from steering.regression.kernels.test_compilation import shortcomings  # noqa: E402

pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="Triton cannot compile under TRITON_INTERPRET")


def edit_launch(x, count=100):
    heads, width = x.shape[2], launches.padded(x.shape[3])
    places = torch.empty(2, count, dtype=torch.long)
    return launches.edit_launch(x, places, torch.arange(heads), x.new_empty(heads, width, width))


@pytest.fixture
def build(monkeypatch):
    """The kernel that Triton's launcher builds for a launch on sm_90."""
    driver = SimpleNamespace(
        get_current_device=lambda: "absent",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    return lambda launch: launch.program.warmup(*launch.arguments, grid=(launch.instances,), **launch._options)


def test_ahead_of_time_code_is_what_a_launch_would_run(build):
    x = torch.empty(2, 64, 8, 128, dtype=torch.bfloat16)
    for launch in (edit_launch(x), launches.add_launch(x.view(-1, 1024), x, torch.empty(1024))):
        assert launch.compile(90).asm["cubin"] == build(launch).asm["cubin"]


def test_another_prompt_or_layout_compiles_nothing(build):
    x = torch.empty(2, 64, 8, 128, dtype=torch.bfloat16)
    others = [edit_launch(x[:1, :5], 1), edit_launch(x[:, :, :1], 4096), edit_launch(x.transpose(1, 2), 17)]
    assert all(build(other) is build(edit_launch(x)) for other in others)


def test_strides_past_32_bits_and_odd_sizes_compile(build):
    far = torch.empty(8 * 64, dtype=torch.float16).as_strided((1, 1, 8, 64), (2**33, 2**31, 64, 1))
    for x in (far, torch.empty(1, 1, 3, 1)):
        assert evidence(build(edit_launch(x)))["spilled_bytes"] == 0


def test_the_compilation_check_sees_narrow_accesses():
    misaligned = torch.empty(2, 8, 2, 17, dtype=torch.float16)[..., 1:]
    made = {"kernel": "edit", "precision": "float16", "size": 16} | evidence(edit_launch(misaligned).compile(80))
    assert any("stores under 16 bytes" in each.what for each in shortcomings(made) if not each.holds)


@pytest.mark.parametrize("count", [1, 64, 65, 103_219, 5_000_000])
@pytest.mark.parametrize("heads", [1, 8, 1000])
def test_a_gpu_grid_covers_every_token_with_no_idle_program(monkeypatch, count, heads):
    monkeypatch.setattr(launches, "_instances", lambda device: 6 * 132)
    launch = edit_launch(torch.empty(1, 1, heads, 16, dtype=torch.float16), count)
    named = dict(zip(launch.program.arg_names, launch.arguments, strict=True))
    per_program, programs = named["steps"] * named["ROWS"], launch.instances // heads
    assert (programs - 1) * per_program < count <= programs * per_program
    assert launch.instances <= max(heads, 6 * 132)
