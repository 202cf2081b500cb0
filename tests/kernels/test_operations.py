import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from steering import SteeringError, SteeringWarning, kernels, reference
from steering.kernels import HeadEdit, ScaledEdit, Tokens, VectorAdd
from steering.ports import load_port

pytest.importorskip("triton")


def inputs(size=24, device="cpu", dtype=torch.float32):
    random = torch.Generator().manual_seed(0)
    x = torch.randn(2, 3, 7, size, generator=random).to(device, dtype).transpose(1, 2)
    matrix = torch.randn(3, size, size, generator=random) / size**0.5
    matrix[1] = 0
    return x, torch.rand(2, 7, generator=random) < 0.6, matrix


def exact(x, mask, matrix):
    return reference.edit(x.cpu().double(), mask, matrix.double()).to(x)


def edited(x, mask, matrix):
    x = x.clone()
    HeadEdit(matrix)(x, Tokens(mask))
    return x


@pytest.fixture
def launched(monkeypatch):
    """The launches that were started."""
    from steering.kernels.launches import Launch

    seen, run = [], Launch.run
    monkeypatch.setattr(Launch, "run", lambda launch: (seen.append(launch), run(launch)))
    return seen


@pytest.fixture
def cpu_as_gpu(monkeypatch):
    """Sends CPU tensors down the route that CUDA tensors take."""
    monkeypatch.setattr(kernels.routes, "has_kernels", lambda x: x.dtype in kernels.routes.DTYPES)
    monkeypatch.setattr(kernels.routes, "_triton_failed", False)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_plain_pytorch_rounds_once(dtype):
    x, mask, matrix = inputs(dtype=dtype)
    torch.testing.assert_close(edited(x, mask, matrix), exact(x, mask, matrix))
    hidden, vector = 300 * x[:, :, 0], matrix[0, 0]
    expected = reference.ccs_add(hidden.double(), vector.double(), alpha=0.2).to(dtype)
    torch.testing.assert_close(VectorAdd(vector, 0.2)(hidden), expected)


def test_plain_pytorch_over_several_blocks():
    x, mask, matrix = inputs()
    x, mask = x.repeat(1, 200, 1, 1), mask.repeat(1, 200)
    torch.testing.assert_close(edited(x, mask, matrix), exact(x, mask, matrix))


@pytest.mark.parametrize("size", [1, 3, 24])
def test_functions_have_the_signatures_of_the_reference(size):
    x, mask, matrix = inputs(size)
    before, weight = x.clone(), torch.tensor([0.5, 1.0, 2.0])
    for name, arguments, keywords in [
        ("edit", (x, mask, matrix), {}),
        ("prism_edit", (x, mask, matrix, weight), {"gain": -0.3}),
        ("ccs_add", (x[:, :, 0], matrix[0, 0]), {"alpha": 0.2}),
        ("ccs_add", (x[:, :0, 0], matrix[0, 0]), {"alpha": 0.2}),
    ]:
        ours, theirs = (getattr(module, name)(*arguments, **keywords) for module in (kernels, reference))
        torch.testing.assert_close(ours, theirs)
    assert x.equal(before)


def test_strided_channels():
    x, mask, matrix = inputs()
    x = x.repeat_interleave(2, -1)[..., ::2]
    expected = exact(x, mask, matrix)
    HeadEdit(matrix).fused(x, Tokens(mask))
    torch.testing.assert_close(x, expected)
    vector = matrix[0, 0]
    torch.testing.assert_close(kernels.ccs_add(x[0, 0], vector, alpha=1), reference.ccs_add(x[0, 0], vector, alpha=1))


def test_gated_heads_and_empty_masks_cost_nothing(cpu_as_gpu, launched):
    x, mask, matrix = inputs()
    edited(x, mask & False, matrix)
    edited(x, mask, matrix * 0)
    assert not launched
    x[:, :, 1] = torch.inf  # Any product with it would be NaN.
    assert edited(x, mask, matrix)[:, :, 1].isposinf().all()
    assert [launch.instances for launch in launched] == [2]


@pytest.mark.parametrize(
    ("size", "dtype", "launches"), [(256, torch.float32, 1), (264, torch.float32, 0), (16, torch.float64, 0)]
)
def test_what_the_kernel_does_not_serve_goes_to_pytorch(cpu_as_gpu, launched, size, dtype, launches):
    x, mask, matrix = inputs(size, dtype=dtype)
    torch.testing.assert_close(edited(x, mask, matrix), exact(x, mask, matrix))
    assert len(launched) == launches


def test_operands_are_prepared_once(cpu_as_gpu, launched):
    x, mask, matrix = inputs()
    edit, tokens = HeadEdit(matrix), Tokens(mask)
    edit(x, tokens)
    edit(x, tokens)
    first, second = (launch.arguments[1:4] for launch in launched)
    assert all(one is other for one, other in zip(first, second, strict=True))


def test_gradients_flow_to_activations_and_operands(cpu_as_gpu):
    x, mask, matrix = inputs(4, dtype=torch.float64)
    x, matrix = x.requires_grad_(), (matrix.double() + 0.1).requires_grad_()
    assert torch.autograd.gradcheck(lambda x, matrix: edited(x, mask, matrix), (x, matrix), fast_mode=True)
    assert torch.autograd.gradcheck(lambda x, v: VectorAdd(v[0, 0], 0.3)(x), (x, matrix), fast_mode=True)
    assert edited(x.float(), mask, matrix.float()).grad_fn


def test_gradients_after_inference_mode():
    x, mask, matrix = inputs()
    edit, add, tokens = HeadEdit(matrix), VectorAdd(matrix[0, 0], 0.3), Tokens(mask)
    with torch.inference_mode():
        edit(add(x), tokens)
    steered = add(x.requires_grad_())
    edit(steered, tokens)
    steered.sum().backward()
    assert x.grad.isfinite().all()


def test_both_trace_as_one_graph():
    x, mask, matrix = inputs()
    edit, add = HeadEdit(matrix), VectorAdd(matrix[0, 0], 0.3)

    def steer(x, tokens):
        x = add(x)
        edit(x, tokens)
        return x

    compiled = torch.compile(steer, backend="aot_eager", fullgraph=True)
    for each in (mask, ~mask):
        torch.testing.assert_close(compiled(x, Tokens(each)), steer(x, Tokens(each)))


def scaled(x, gains, matrices):
    x = x.clone()
    ScaledEdit(matrices)(x, gains)
    return x


@pytest.mark.parametrize("triton", [False, True])
@pytest.mark.parametrize(("size", "dtype"), [(24, torch.float32), (24, torch.float16), (256, torch.float16)])
def test_each_token_may_have_its_own_gain(size, dtype, triton, launched, request):
    if triton:
        request.getfixturevalue("cpu_as_gpu")
    x, mask, matrix = inputs(size, dtype=dtype)
    gains, matrix = mask * torch.linspace(-2, 1, 14).view(2, 7), matrix.to(dtype).float()
    hidden, vector, wide = x[:, :, 0].clone(), matrix[0, 0], x.double()
    expected = (wide + gains[..., None, None] * (exact(wide, mask, matrix) - wide)).to(dtype)
    for each in (x, expected):
        each[~mask], each[:, :, 1] = torch.inf, torch.inf  # Any product with these would be NaN.
    torch.testing.assert_close(scaled(x, gains[None], matrix[None]), expected)
    expected = reference.ccs_add(hidden.double(), vector.double(), alpha=0.2 * gains[..., None])
    torch.testing.assert_close(VectorAdd(vector, 0.2)(hidden, gains), expected.to(dtype))
    assert len(launched) == 2 * triton


def test_the_operators_are_registered_rightly():
    x, mask, matrix = inputs()
    gains = mask.float()
    torch.library.opcheck(torch.ops.steering.edit, (x, gains[None], torch.tensor([0, -1, 2]), matrix[None], False))
    torch.library.opcheck(torch.ops.steering.add, (x[:, :, 0], gains, matrix[0, 0], False))


@pytest.mark.parametrize(
    "error",
    [RuntimeError("Failed to find C compiler."), subprocess.CalledProcessError(1, ["gcc"]), ImportError("libcuda.so")],
)
def test_where_triton_cannot_build_there_is_one_warning_and_plain_pytorch(error, cpu_as_gpu, monkeypatch):
    from steering.kernels.launches import Launch

    monkeypatch.setattr(Launch, "run", run := Mock(side_effect=error))
    x, mask, matrix = inputs()
    expected, added = exact(x, mask, matrix), reference.ccs_add(x, matrix[0, 0], alpha=0.2)
    uses = [
        (lambda: edited(x, mask, matrix), expected),
        (lambda: scaled(x, mask[None].float(), matrix[None]), expected),
        (lambda: VectorAdd(matrix[0, 0], 0.2)(x), added),
        (lambda: VectorAdd(matrix[0, 0], 0.2)(x, torch.ones(x.shape[:-1])), added),
    ]
    for first in uses:
        monkeypatch.setattr(kernels.routes, "_triton_failed", False)
        with pytest.warns(SteeringWarning, match="C compiler and Python's headers") as warned:
            for use, result in [first, *uses]:
                torch.testing.assert_close(use(), result)
        assert len(warned) == 1
    assert run.call_count == len(uses)
    with pytest.raises(type(error)):  # The checks of the kernels must not pass on plain PyTorch.
        kernels.edit(x, mask, matrix)


def test_misfits_are_refused_before_any_launch(launched):
    x, mask, matrix = inputs()
    for arguments in [(x, mask[:, :5], matrix), (x, mask, matrix[:2]), (x, mask, matrix[..., :8])]:
        for function in (kernels.edit, edited):
            with pytest.raises(SteeringError, match="do not fit"):
                function(*arguments)
    with pytest.raises(SteeringError, match="do not fit"):
        kernels.ccs_add(x, torch.ones(5), alpha=1)
    with pytest.raises(SteeringError, match="is zero"):
        VectorAdd(torch.zeros(5), 1)
    assert not launched


def test_kernels_say_what_they_do_not_serve():
    x, mask, matrix = inputs()
    for refused, reason in [(x.bfloat16(), "needs a GPU"), (x.double(), "float64"), (x.requires_grad_(), "gradient")]:
        with pytest.raises(NotImplementedError, match=reason):
            kernels.edit(refused, mask, matrix)


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_the_port_answers_in_its_precision(precision):
    port = load_port("steering.kernels.port" + (":float16" if precision == "float16" else ""))
    x, mask, matrix = inputs(dtype=getattr(torch, precision))
    answer = port.functions["prism_edit"](x.numpy(), mask.numpy(), matrix.numpy(), np.ones(3), gain=1.0)
    assert port.precision == answer.dtype == precision
    np.testing.assert_allclose(answer, exact(x, mask, matrix), atol=16 * np.finfo(precision).eps)


def test_the_bfloat16_port_needs_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SteeringError, match="needs a GPU"):
        load_port("steering.kernels.port:bfloat16")


def test_triton_is_not_imported_until_a_kernel_runs():
    script = "import sys, steering.kernels.port; sys.exit('triton' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.gpu
def test_cuda_tensors_take_the_kernels_without_waiting(launched):
    x, mask, matrix = inputs(device=f"cuda:{torch.cuda.device_count() - 1}")
    edit, add, tokens, expected = HeadEdit(matrix), VectorAdd(matrix[0, 0], 0.3), Tokens(mask), exact(x, mask, matrix)
    torch.cuda.set_sync_debug_mode("error")
    try:
        edit(x, tokens)
        add(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(launched) == 2
    torch.testing.assert_close(x, expected)
