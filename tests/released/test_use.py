"""What users wrote for the first release, or stored with it, still works. The files beside this are never edited."""

import json
import os
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from steering.checks.environment import environment
from steering.models.tiny import save_tiny

HERE = Path(__file__).parent
DATA = HERE.parent / "data"

pytestmark = pytest.mark.filterwarnings("ignore::steering.SteeringWarning")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny("llama", tmp_path_factory.mktemp("tiny"))


@pytest.fixture(autouse=True)
def users_folder(tiny, tmp_path, monkeypatch):
    for name, folder in {"tiny": tiny, "ports": HERE / "ports", "tasks": HERE / "tasks", "stored": DATA}.items():
        shutil.copytree(folder, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STEERING_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def steering(cli):
    def run(line):
        done = cli(*shlex.split(line))
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def python(line, **variables):
    done = subprocess.run(
        [sys.executable, *shlex.split(line)], capture_output=True, text=True, env=os.environ | variables
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_program_runs(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["program.py", "tiny"])
    runpy.run_path(str(HERE / "program.py"))


def test_the_commands_run(steering):
    Path("moods.tsv").write_text("".join(f"I {mood} the {x}\t{mood}\n" for mood in ("love", "hate") for x in "abcd"))
    steering("learn prism --model tiny --gamma 0.9 --delta-min 0 --profile released --out p.safetensors")
    steering("learn ccs --model tiny --data moods.tsv --text-column 1 --label-column 2 --target love --k 2 --out c")
    steering("generate --model tiny --artifact p.safetensors --gain-k 2 --layers last2 --max-new-tokens 2 'a **b** c'")
    steering("generate --model tiny --artifact c --alpha 0.3 --target hate --max-new-tokens 2 'I am'")
    steering("export p.safetensors --format authors --keys-only --out p_diff_proj.pt")
    steering("inspect p.safetensors p_diff_proj.pt --model tiny --json inspection.json")
    steering("export c --format gguf --alpha 0.2 --out c.gguf")
    steering("bench --model tiny --tasks counterfact --methods vanilla,prism --data sample --limit 2 --out trial")
    steering("compare trial trial --margin 0.01 --level 0.95")


def test_a_copy_of_a_task_file_runs_under_lm_eval():
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    metadata = {"data": "sample", "main_metric_only": True}
    manager = TaskManager(include_path="tasks", include_defaults=False, metadata=metadata)
    manager.load(["biasbios"])  # This registers the model.
    arguments = "pretrained=tiny,method=vanilla,dtype=float32"
    results = simple_evaluate(
        "steering", arguments, ["biasbios"], device="cpu", limit=1, task_manager=manager, bootstrap_iters=0
    )
    assert len(results["samples"]["biasbios"]) == 1


def test_the_numpy_port_passes_under_pytest():
    assert " 4 passed" in python("-m pytest --pyargs steering.regression --port ports/numpy_port.py --select real")


def test_the_plugin_keeps_its_flags():
    flags = json.loads((HERE / "names.json").read_text("utf-8"))["pytest_flags"].split()
    shown = python("-m pytest --pyargs steering.properties --help").replace("=", " ").split()
    assert set(flags) <= set(shown)


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_the_c_port_passes(steering):
    subprocess.run(["cc", "-O1", "-o", "port", "ports/port.c", "-lm"], check=True)
    assert "4 passed" in steering("verify --exec ./port --exec-timeout 60 --select real --require")


def test_the_jax_port_passes(steering):
    pytest.importorskip("jax")
    steering("verify ports/jax_port.py --select model.prefill --require")


def test_the_triton_port_passes():
    pytest.importorskip("triton")
    python("-m steering verify ports/triton_kernel.py --kernels --select kernel.add_repeats --require")


@pytest.mark.parametrize("snippet", sorted((HERE / "snippets").iterdir()), ids=lambda path: path.stem)
def test_a_printed_snippet_reproduces_its_failure(snippet, monkeypatch):
    if snippet.stem == "kernel":
        pytest.importorskip("triton")
    Path("idle.py").write_text("def edit_kernel(x, mask, matrix):\n    pass\n")
    monkeypatch.setattr(environment, "model", None)
    with pytest.raises(AssertionError, match="is off by"):
        exec(snippet.read_text("utf-8"), {})


def test_the_snippet_in_a_stored_verdict_reproduces_its_failure():
    (check,) = json.loads((DATA / "verdict-v1.json").read_text("utf-8"))["checks"]
    with pytest.raises(AssertionError, match="is off by"):
        exec(check["snippet"], {})


@pytest.mark.parametrize(
    "line",
    [
        *(f"inspect stored/{kind}-v1.safetensors" for kind in ("prism", "seka", "ccs")),
        "compare stored/results-v1.json stored/results-v1.json",
    ],
)
def test_stored_files_open(steering, line):
    steering(line)


def test_stored_vectors_judge_their_own_answers(steering):
    Path("outputs").mkdir()
    for path in DATA.glob("vectors-v1/*_*.json"):
        results = {name: each["value"] for name, each in json.loads(path.read_text("utf-8"))["expected"].items()}
        Path("outputs", path.name).write_text(json.dumps({"results": results}))
    assert "4 passed" in steering("vectors stored/vectors-v1 --judge outputs --require")


@pytest.mark.slow
def test_the_modules_run_as_programs():
    pytest.importorskip("triton")
    assert "--model" in python("-m steering.evals.speedup --help")
    assert '"kernel": "edit"' in python("-m steering.regression.kernel_compilation 90", TRITON_INTERPRET="0")
