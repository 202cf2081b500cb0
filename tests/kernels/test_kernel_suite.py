"""`steering verify --kernels` as a user runs it: in a process of its own, since it sets TRITON_INTERPRET."""

import json
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")

NEED_A_GPU = {"edit_bfloat16", "add_bfloat16", "model_bfloat16", "edit_large", "add_large", "gpu"}
NEED_A_GPU |= {"edit_replayed", "add_replayed", "apply_replayed"}


def verify(folder, *arguments):
    command = [sys.executable, "-m", "steering", "verify", *arguments, "--kernels", "--json", "verdict.json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    verdict = json.loads((folder / "verdict.json").read_text("utf-8"))
    return done, verdict, {check["id"].removeprefix("kernel."): check for check in verdict["checks"]}


def test_our_kernels_pass_the_whole_suite(tmp_path):
    done, verdict, checks = verify(tmp_path, "--select", "kernel")
    assert done.returncode == 0, done.stdout
    assert {
        "compiles_sm80",
        "compiles_sm90",
        "edit_float16",
        "add_float32",
        "model_float16",
        "apply_compiled",
    } <= checks.keys()
    on_gpu = torch.cuda.is_available()
    uncovered = {id for id, check in checks.items() if check["status"] != "passed" and "memory" not in check["reason"]}
    assert uncovered == (set() if on_gpu else NEED_A_GPU)
    assert ("CUDA" if on_gpu else "interpreter") in verdict["versions"]["kernel back end"]


def test_a_failure_comes_with_a_snippet_that_reproduces_it(cli, tmp_path):
    port = tmp_path / "idle.py"
    port.write_text("def edit_kernel(x, mask, matrix):\n    pass\n")
    assert cli("verify", port, "--select", "kernel.edit_float16", "--json", tmp_path / "verdict.json").returncode == 1
    (check,) = json.loads((tmp_path / "verdict.json").read_text("utf-8"))["checks"]
    with pytest.raises(AssertionError, match="x is off by"):
        exec(check["snippet"], {})


@pytest.mark.parametrize(
    "port", ["steering.kernels.port:float16", pytest.param("steering.kernels.port", marks=pytest.mark.slow)]
)
def test_the_kernels_pass_as_a_numpy_port(cli, port):
    done = cli("verify", port, "--select", "prism_edit,ccs_add")
    assert done.returncode == 0, done.stdout
