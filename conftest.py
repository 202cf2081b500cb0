import os
import subprocess
import sys
from pathlib import Path

import pytest

# The tests run one process a core; torch's own threads would fight over them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Each shape runs once or twice, so optimising it costs more than it saves.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no core waits for one at the end."""
    items.sort(key=lambda item: item.path.name != "test_manual.py")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("slow: run with --slow")
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def real_data():
    if "STEERING_DATA" not in os.environ:
        pytest.skip("STEERING_DATA does not name the folder of real data")
    return Path(os.environ["STEERING_DATA"])


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs `steering` in this process, which spares each test the import of torch."""
    from steering.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["steering", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return subprocess.CompletedProcess(sys.argv, stop.value.code, *capsys.readouterr())

    return run
