"""Every name of the first release still leads somewhere. `names.json` was recorded from it, and is never edited."""

import inspect
import json
import runpy
import sys
from importlib import import_module
from importlib.resources import files
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from pkgutil import resolve_name

import pytest
from typer.main import get_command

import steering
from steering.cli import app
from steering.cli.options import Deferred
from steering.faults import catalogue
from steering.moved import MOVED
from steering.ports import load_port

NAMES = json.loads(Path(__file__).with_name("names.json").read_text("utf-8"))
# What the manual, the YAML files and the printed snippets name, beside checks, cases and faults.
OBJECTS = [
    "steering.checks.environment:environment",
    "steering.evals.harness:HarnessTask",
    "steering.evals.model:SteeredLM",
    "steering.ports:load_port",
    "steering.ports:start_port",
]
PORTS = ["steering.ports.reference", "steering.kernels.port", "steering.kernels.port:float16"]
TASKS = ["biasbios", "counterfact", "goemotions", "lost_in_the_middle", "prompt_highlighting", "pronoun_change"]


@pytest.mark.parametrize("name", NAMES["signatures"])
def test_arguments_keep_their_names_places_and_defaults(name):
    released = inspect.signature(eval(f"lambda {NAMES['signatures'][name][1:-1]}: None")).parameters.values()
    now = inspect.signature(attrgetter(name)(steering)).parameters
    for place, each in enumerate(released):
        assert each.default is each.empty or now[each.name].default == each.default
        if each.kind is each.POSITIONAL_OR_KEYWORD:
            assert (list(now)[place], now[each.name].kind) == (each.name, each.kind)
    added = now.keys() - {each.name for each in released}
    assert all(now[each].default is not now[each].empty or now[each].kind.name == "VAR_KEYWORD" for each in added)


@pytest.mark.parametrize("words", NAMES["flags"])
def test_commands_keep_their_flags(words):
    command = get_command(app)
    for word in words.split()[1:]:
        command = command.get_command(command.context_class(command), word)
        command = command.resolved() if isinstance(command, Deferred) else command
    flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    assert set(NAMES["flags"][words].split()) <= flags


def test_checks_keep_their_ids_and_the_names_that_snippets_import():
    assert {id: resolve_name(path).check.id for id, path in NAMES["checks"].items()} == {
        id: id for id in NAMES["checks"]
    }


@pytest.mark.parametrize("path", NAMES["cases"])
def test_cases_keep_their_fields(path):
    assert set(NAMES["cases"][path].split()) <= inspect.signature(resolve_name(path)).parameters.keys()


@pytest.mark.parametrize("module", NAMES["faults"])
def test_faults_stay_ports_and_stay_in_the_catalogue(module):
    catalogued = catalogue()
    for name in NAMES["faults"][module].split():
        assert resolve_name(f"{module}:{name}") in catalogued
        assert load_port(f"{module}:{name}").functions


@pytest.mark.parametrize("path", OBJECTS)
def test_objects_import(path):
    assert resolve_name(path) is not None


@pytest.mark.parametrize("spec", PORTS)
def test_our_own_ports_load(spec):
    if "kernels" in spec:
        pytest.importorskip("triton")
    assert load_port(spec).offers("prism_edit")


def test_the_task_files_stay_in_their_folder():
    assert all((files("steering.evals") / "tasks" / f"{task}.yaml").is_file() for task in TASKS)


@pytest.mark.parametrize(
    "module",
    ["steering.evals.speedup", "steering.regression.activations", "steering.regression.kernel_compilation"],
)
def test_modules_that_run_as_programs_are_found(module):
    """As `python -m` finds them, but without their minutes of work."""
    if "kernel" in module:
        pytest.importorskip("triton")
    spec = find_spec(module)
    assert spec.has_location or spec.loader.get_code(module)
    assert '__name__ == "__main__"' in inspect.getsource(import_module(module))


def test_an_old_name_imports_and_runs_the_module_of_the_new_one(tmp_path, monkeypatch, capsys):
    (tmp_path / "new_home.py").write_text("import sys\nif __name__ == '__main__':\n    print(sys.argv[1:])\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(MOVED, "steering.old_home", "new_home")
    monkeypatch.setattr(sys, "argv", ["-m", "90"])
    runpy.run_module("steering.old_home", run_name="__main__", alter_sys=True)
    assert capsys.readouterr().out == "['90']\n"
    assert import_module("steering.old_home") is import_module("new_home")
