"""The steps of action.yml: plan, install and verify. They need only the standard library."""

import hashlib
import json
import os
import platform
import secrets
import shlex
import subprocess
import sys
import venv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

SUITE = Path(__file__).resolve().parents[1]
REPORTS = {"json": "verdict.json", "junit": "verdict.xml", "markdown": "verdict.md", "html": "verdict.html"}
MAX_SUMMARY_BYTES = 1_000_000  # GitHub drops a summary of more than 1 MiB.

Inputs = dict[str, str]


class Stop(Exception):
    """The cause and the fix, for an annotation."""


def plan(inputs: Inputs) -> int:
    write_outputs(key=cache_key(inputs), environment=str(environment(inputs)))
    return 0


def install(inputs: Inputs) -> int:
    """An environment from the cache lacks nothing, but may hold another commit of the suite."""
    folder = environment(inputs)
    record = folder / "installed"
    kind = record.read_text() if record.exists() else None
    if kind is None:
        venv.create(folder, clear=True, with_pip=True, symlinks=os.name != "nt")
        pip(inputs, "-r", SUITE / "requirements-light.txt", *own_requirements(inputs))
    pip(inputs, "--no-deps", "--force-reinstall", SUITE)
    if kind != "full" and needs_everything(inputs):
        pip(inputs, SUITE, *own_requirements(inputs))
        kind = "full"
    record.write_text(kind := kind or "light")
    write_outputs(key=f"{cache_key(inputs)}-{kind}")
    return 0


def verify(inputs: Inputs) -> int:
    folder = Path(inputs["reports"]).absolute()
    paths = {option: folder / name for option, name in REPORTS.items()}
    for path in paths.values():
        path.unlink(missing_ok=True)  # An earlier run's verdict must not stand for this one.
    port = [f"--exec={inputs['exec']}"] if inputs["exec"] else ["--", inputs["port"]]
    options = [*more_arguments(inputs), *(f"--{option}={path}" for option, path in paths.items())]
    status, last_line = run(python(inputs), "-P", "-m", "steering", "verify", *options, *port)
    verdict = json.loads(paths["json"].read_bytes()) if paths["json"].exists() else None
    status = status if verdict else 2
    write_outputs(outcome={0: "passed", 1: "failed"}.get(status, "incomplete"), reports=str(folder))
    if verdict is None:
        raise Stop(f"steering verify gave no verdict: {last_line}")
    for level, title, message in annotations(verdict):
        annotate(level, message, title=title, **port_file(inputs))
    if status and not any(check["status"] == "failed" for check in verdict["checks"]):
        annotate("error", "No check failed, but the run has not passed; the summary says why.", title="steering")
    summary = paths["markdown"].read_bytes()
    if len(summary) > MAX_SUMMARY_BYTES:  # Cut before a line, so that no character is halved.
        kept, _, _ = summary[:MAX_SUMMARY_BYTES].rpartition(b"\n")
        summary = b"This summary is cut short; verdict.md is whole.\n\n" + kept
    with Path(os.environ["GITHUB_STEP_SUMMARY"]).open("ab") as file:
        file.write(summary)
    return status


def annotations(verdict: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Each one's level, title and message."""
    for check in verdict["checks"]:
        if check["status"] == "failed":
            known = (f"Behaves like: {each['cause']}. Fix: {each['mend']}." for each in check["behaves_like"])
            lines = check["statement"], check["message"] or check["reason"], *known
            yield "error", check["id"], "\n".join(lines)
    yield from (("warning", "steering", warning) for warning in verdict["warnings"])


def port_file(inputs: Inputs) -> dict[str, str]:
    """The file to pin annotations to, if the port is one in the repository."""
    workspace = Path(os.environ["GITHUB_WORKSPACE"]).resolve()
    named = (Path(name).resolve() for name in (inputs["port"], inputs["port"].rpartition(":")[0]))
    found = next((path for path in named if path.is_file() and path.is_relative_to(workspace)), None)
    return {"file": found.relative_to(workspace).as_posix()} if found else {}


def needs_everything(inputs: Inputs) -> bool:
    if inputs["install"] != "auto":
        return inputs["install"] == "full"
    if {"--model", "--kernels", "--require-gpu"} & {word.partition("=")[0] for word in more_arguments(inputs)}:
        return True
    status, _ = run(python(inputs), "-P", SUITE / "action" / "probe.py", inputs["port"], inputs["exec"])
    return status != 0


def cache_key(inputs: Inputs) -> str:
    """An environment holds the path of its Python, so that is part of the key."""
    files = [SUITE / "pyproject.toml", SUITE / "requirements-light.txt", *own_requirements(inputs)[1:]]
    settings = sys.version, sys.executable, platform.machine(), *(inputs[name] for name in ("install", "port", "exec"))
    parts = repr([settings, *(Path(path).read_bytes() for path in files)])
    return f"steering-{sys.platform}-{hashlib.sha256(parts.encode()).hexdigest()[:24]}"


def environment(inputs: Inputs) -> Path:
    return Path(os.environ["RUNNER_TEMP"], cache_key(inputs))


def python(inputs: Inputs) -> Path:
    return environment(inputs) / ("Scripts" if os.name == "nt" else "bin") / "python"


def own_requirements(inputs: Inputs) -> list[str | Path]:
    return ["-r", Path(inputs["requirements"]).absolute()] if inputs["requirements"] else []


def more_arguments(inputs: Inputs) -> list[str]:
    try:
        return shlex.split(inputs["arguments"])
    except ValueError as error:
        raise Stop(f"the input arguments cannot be split into words ({error}); check its quotes") from None


def pip(inputs: Inputs, *arguments: str | Path) -> None:
    status, last_line = run(python(inputs), "-P", "-m", "pip", "install", "--disable-pip-version-check", *arguments)
    if status:
        raise Stop(f"pip could not install what the port needs: {last_line}")


def run(*command: str | Path) -> tuple[int, str]:
    """The exit status and the last line. Meanwhile the runner takes no line of the log for a command."""
    token, last_line = secrets.token_hex(16), ""
    # A port that runs as `python port.py` finds its requirements too.
    variables = {"PYTHONUTF8": "1", "PATH": os.pathsep.join([str(Path(command[0]).parent), os.environ["PATH"]])}
    print(f"::stop-commands::{token}", flush=True)
    try:
        pipes: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8", "errors": "replace"}
        with subprocess.Popen(command, env=os.environ | variables, **pipes) as process:
            for line in process.stdout or ():
                print(line, end="", flush=True)
                last_line = line.strip() or last_line
        return process.returncode, last_line
    finally:
        print(f"\n::{token}::", flush=True)


def annotate(level: str, message: str, **properties: str) -> None:
    def escaped(text: str, special: str = "") -> str:
        return "".join(f"%{ord(each):02X}" if each in f"%\r\n{special}" else each for each in text)

    listed = ",".join(f"{name}={escaped(value, ':,')}" for name, value in properties.items())
    print(f"::{level} {listed}::{escaped(message)}", flush=True)


def write_outputs(**values: str) -> None:
    end = secrets.token_hex(16)
    with Path(os.environ["GITHUB_OUTPUT"]).open("a", encoding="utf-8") as file:
        file.writelines(f"{name}<<{end}\n{value}\n{end}\n" for name, value in values.items())


def read_inputs() -> Inputs:
    inputs = {name: str(value or "").strip() for name, value in json.loads(os.environ["STEERING_INPUTS"]).items()}
    if sys.version_info < (3, 11):  # noqa: UP036
        raise Stop("the suite needs Python 3.11 or later; run actions/setup-python first")
    if bool(inputs["port"]) == bool(inputs["exec"]):
        raise Stop("give exactly one of the inputs port and exec")
    if inputs["install"] not in ("auto", "light", "full"):
        raise Stop(f"the input install is {inputs['install']!r}; use auto, light or full")
    more_arguments(inputs)
    os.chdir(Path(os.environ["GITHUB_WORKSPACE"], inputs["working-directory"]))
    return inputs


def main(step: str) -> int:
    try:
        return {"plan": plan, "install": install, "verify": verify}[step](read_inputs())
    except (Stop, OSError) as error:
        annotate("error", str(error), title="steering")
        return 2


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
    sys.exit(main(sys.argv[1]))
