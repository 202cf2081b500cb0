"""Exit status 0 means that the checks asked for ran to the end, on the port that was named, and that one passed."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

EXITS = {"os": "import os; os._exit(0)", "C": "import ctypes; ctypes.CDLL(None).exit(0)"}


def run(*command, cwd):
    return subprocess.run([sys.executable, "-m", *map(str, command)], cwd=cwd, capture_output=True, text=True)


@pytest.mark.parametrize("how", EXITS)
def test_a_port_that_ends_the_process_fails_and_the_verdict_is_written(numpy_port, tmp_path, how):
    port = numpy_port(add=f"def ccs_add(*_, alpha): {EXITS[how]}")
    done = run(
        "steering", "verify", port, "--select", "P8.zero_gain,sequence.ccs_add", "--json", "v.json", cwd=tmp_path
    )
    verdict = json.loads((tmp_path / "v.json").read_text())
    assert (done.returncode, verdict["passed"]) == (1, False)
    assert [check["status"] for check in verdict["checks"]] == ["passed", "failed"]
    assert "exited with status 0" in verdict["checks"][1]["message"]


def test_a_port_cannot_choose_the_status_at_its_import_or_at_the_end(numpy_port, tmp_path):
    assert run("steering", "verify", numpy_port(add=EXITS["os"]), cwd=tmp_path).returncode == 2
    port = numpy_port(add="import atexit, os; atexit.register(os._exit, 0)\ndef ccs_add(*_, alpha): pass")
    assert run("steering", "verify", port, "--select", "sequence.ccs_add", cwd=tmp_path).returncode == 1


def test_a_port_that_ends_a_benchmark_does_not_pass_it(tmp_path):
    from steering.models.tiny import save_tiny

    (tmp_path / "port.py").write_text(f"def prism_logits(*_, **__): {EXITS['C']}")
    model = save_tiny("llama", tmp_path / "model")
    arguments = f"--model {model} --tasks counterfact --data sample --methods prism --port port.py --out out"
    done = run("steering", "bench", *arguments.split(), cwd=tmp_path)
    assert done.returncode == 2 and "exited with status 0 before its work was done" in done.stderr


def test_a_failure_is_kept_when_the_port_dies_in_the_diagnosis(numpy_port, tmp_path):
    dies = (
        f"calls = []\ndef ccs_add(hidden, *_, alpha):\n if calls: {EXITS['os']}\n calls.append(1)\n return -hidden - 1"
    )
    done = run(
        "steering", "verify", numpy_port(add=dies), "--select", "oracle.ccs_add", "--json", "v.json", cwd=tmp_path
    )
    assert done.returncode == 1 and "is off by" in json.loads((tmp_path / "v.json").read_text())["checks"][0]["message"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--select", "P8.zero_gain,prism_edti"], "did you mean prism_edit?"),
        (["--select", "nothing", "--select", "P8.zero_gain"], "--select nothing matches no check"),
        (["--select", "P8.zero_gain,"], "stray comma"),
        (["--select", ""], "--select is empty"),
        (["--model", ""], "--model is empty"),
        (["--expected-failures", ""], "--expected-failures is empty"),
    ],
)
def test_options_that_would_check_less_than_was_meant_are_refused(verify, numpy_port, arguments, words):
    done = verify(numpy_port(), *arguments)
    assert done.returncode == 2 and words in done.stderr


def test_an_empty_port_name_is_not_the_reference(verify):
    assert "the port is empty" in verify("").stderr


def test_checks_of_the_reference_pass_no_other_port(verify, numpy_port, tmp_path):
    done = verify(numpy_port(), "--select", "reference", "--require", "--junit", tmp_path / "v.xml")
    assert done.returncode == 1 and "no check of the port passed" in done.stdout
    assert ElementTree.parse(tmp_path / "v.xml").getroot()[0].get("failures") == "1"
    assert verify("--select", "reference").returncode == 0


def test_a_model_that_no_check_used_is_not_passed(verify, numpy_port, tmp_path):
    from steering.models.tiny import save_tiny

    done = verify(numpy_port(), "--select", "P8.zero_gain,model.spans", "--model", save_tiny("llama", tmp_path / "m"))
    assert done.returncode == 1 and "no whole-model check passed" in done.stdout


@pytest.mark.parametrize(
    ("add", "status", "words"),
    [
        ("prism_edt = prism_edit; del prism_edit", 2, "did you mean prism_edit?"),
        ("ccsAdd = ccs_add; del ccs_add", 2, "did you mean ccs_add?"),
        ("precison = 'float16'; del precision", 0, "did you mean precision?"),
        ("prism_fit_one = prism_fit", 0, "PASSED"),
    ],
)
def test_a_misspelt_name_gets_a_suggestion(verify, numpy_port, add, status, words):
    done = verify(numpy_port(add=add), "--select", "sequence.prism_fit")
    assert done.returncode == status and words in done.stdout + done.stderr


@pytest.mark.parametrize("body", ["raise MemoryError", "import no_such_library"])
def test_a_check_that_cannot_run_neither_passes_nor_blames_the_port(verify, numpy_port, body):
    port = numpy_port(add=f"def ccs_add(*_, alpha): {body}")
    done = verify(port, "--select", "P8.zero_gain,sequence.ccs_add", "--require")
    assert done.returncode == 2 and "INCOMPLETE: 1 passed, 0 failed, 1 not covered" in done.stdout


def test_a_module_in_the_working_folder_comes_before_an_installed_one(tmp_path):
    (tmp_path / "this.py").write_text("def ccs_add(hidden, *_, alpha): return hidden")
    command = [sys.executable, "-P", "-m", "steering", "verify", "this", "--select", "sequence.ccs_add"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 1


@pytest.mark.parametrize(
    ("add", "arguments"),
    [("del prism_edit", "--select P8"), ("", "--select P8.zero_gain,P88"), ("", "-k no_such_check")],
)
def test_pytest_fails_whenever_the_verdict_does(numpy_port, tmp_path, add, arguments):
    command = "pytest", "--pyargs", "steering.properties", "--port", numpy_port(add=add), "--junitxml", "v.xml"
    assert run(*command, *arguments.split(), cwd=tmp_path).returncode == 1
    assert ElementTree.parse(tmp_path / "v.xml").getroot()[0].get("failures") == "1"


def test_pytest_fails_when_the_port_ends_it(numpy_port, tmp_path):
    port = numpy_port(add=f"def ccs_add(*_, alpha): {EXITS['C']}")
    done = run("pytest", "--pyargs", "steering.properties", "--port", port, "--select", "ccs_add", cwd=tmp_path)
    assert done.returncode == 2


def test_pytest_can_select_kernel_checks_by_keyword(tmp_path):
    pytest.importorskip("triton")
    done = run("pytest", "--pyargs", "steering.regression", "-k", "kernel and test_add_repeats", cwd=tmp_path)
    assert done.returncode == 0 and "PASSED: 1 passed" in done.stdout, done.stdout
