import json
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


@pytest.fixture
def numpy_port(tmp_path):
    """Writes the example port with some lines changed or added, and returns its path."""

    def write(*changes, add="", name="port.py"):
        source = (EXAMPLES / "numpy_port.py").read_text()
        for old, new in changes:
            assert old in source
            source = source.replace(old, new)
        (tmp_path / name).write_text(f"{source}\n{add}\n")
        return tmp_path / name

    return write


@pytest.fixture
def verify(cli, tmp_path):
    def call(*arguments):
        done = cli("verify", *arguments, "--json", tmp_path / "verdict.json")
        if done.returncode != 2:
            done.verdict = json.loads((tmp_path / "verdict.json").read_text())
            done.checks = {each["id"]: each for each in done.verdict["checks"]}
            done.claims = {each["id"]: each["status"] for each in done.verdict["claims"]}
        return done

    return call
