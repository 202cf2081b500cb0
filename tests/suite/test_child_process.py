"""Ports in another process: a compiled one, and children that go wrong."""

import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from steering.errors import SteeringError
from steering.ports import PortError, start_port, wire

SOURCE = Path(__file__).parents[2] / "docs" / "examples" / "port.c"
HELLO = """read line; echo '{"protocol": 1, "functions": ["ccs_add", "prism_edit", "ccs_fit"]}'"""


def compiled(folder, old="", new=""):
    (folder / "port.c").write_text(SOURCE.read_text().replace(old, new))
    subprocess.run(["cc", "-O3", "-o", folder / "port", folder / "port.c", "-lm"], check=True)
    return shlex.quote(str(folder / "port"))


def child(script):
    return shlex.join(["sh", "-c", script])


def has_ended(pid_file):
    try:
        process = psutil.Process(int(pid_file.read_text()))
        for _ in range(100):
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
            time.sleep(0.1)
    except psutil.NoSuchProcess:
        return True
    return False


@pytest.mark.slow
def test_the_c_port_passes_every_check(cli, tmp_path):
    done = cli("verify", "--exec", compiled(tmp_path))
    assert done.returncode == 0, done.stdout


def test_a_faulty_c_port_is_shrunk_and_named(cli, tmp_path):
    command = compiled(tmp_path, "gain * weight.data[head]", "gain * weight.data[0]")
    done = cli("verify", "--exec", command, "--select", "oracle.prism_edit")
    assert done.returncode == 1
    assert "behaves like: the first head's weight" in done.stdout and "heads=2" in done.stdout


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (
            "read line; echo 'out of memory' >&2; exit 3",
            "exited with status 3 without an answer; its last words: out of",
        ),
        ("read line; kill -SEGV $$", "crashed (Segmentation fault)"),
        ("read line; echo loading...", "printed b'loading...\\n' where one line of JSON was due"),
        ("while read line; do echo '{}'; done", 'needs "results" with hidden'),
        ("sleep 60", "gave no answer in 1 s"),
        ("yes >&2", "gave no answer in 1 s"),
    ],
)
def test_a_child_that_goes_wrong_fails_clearly_and_is_ended(cli, tmp_path, script, words):
    command = child(f"sleep 60 >/dev/null 2>&1 & echo $! > {tmp_path}/pid; {HELLO}; {script}")
    done = cli("verify", "--exec", command, "--exec-timeout", 1, "--select", "sequence.ccs_add,oracle.ccs_zero_vector")
    assert done.returncode == 1
    assert words in done.stdout and "0 passed, 2 failed" in done.stdout
    assert has_ended(tmp_path / "pid")


def test_a_child_that_never_reads_cannot_block_a_large_request():
    port = start_port(child(f"{HELLO}; sleep 60"), timeout=1)
    with pytest.raises(PortError, match="no answer"):
        port.call("ccs_add", np.ones((1, 300, 1000)), np.ones(1000), alpha=1.0)
    with pytest.raises(PortError, match="not called again"):
        port.call("ccs_add", np.ones((1, 1, 1)), np.ones(1), alpha=1.0)


@pytest.mark.parametrize(
    "command",
    [
        "no-such-program",
        "",
        "'unclosed",
        "true",
        "cat",
        "sleep 60",
        child("""echo '{"protocol": 1, "functions": []}'"""),
    ],
)
def test_a_command_that_is_no_port_is_bad_input(command):
    with pytest.raises(SteeringError, match="cannot use the command"):
        start_port(command, timeout=1)


def test_the_child_ends_when_its_parent_is_killed(tmp_path):
    command = child(f"trap '' TERM HUP; echo $$ > {tmp_path}/pid; {HELLO}; sleep 60")
    code = f"import os; from steering.ports import start_port; port = start_port({command!r}); os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == -signal.SIGKILL
    assert has_ended(tmp_path / "pid")


@seed(0)
@settings(deadline=None, database=None)
@given(
    arrays.arrays(
        st.sampled_from(["float64", "float32", "float16", "int64", "bool"]), arrays.array_shapes(min_dims=0, min_side=0)
    ),
    st.text(),
)
def test_values_cross_the_wire_exactly_and_on_one_line(array, text):
    line = wire.dumps({"arrays": [array], "text": text})
    back = wire.loads(line.encode())
    assert "\n" not in line and back["text"] == text
    np.testing.assert_array_equal(back["arrays"][0], array, strict=True)


JSON = st.recursive(
    st.none() | st.integers() | st.floats() | st.sampled_from(["float32", "object", "x"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["shape", "data", "dtype", "results", "hidden", "error"]), inner)
    ),
)


@seed(0)
@settings(deadline=None, database=None, max_examples=200)
@given(st.binary() | JSON.map(wire.dumps) | st.fixed_dictionaries({"shape": JSON, "data": JSON}).map(wire.dumps))
def test_any_reply_is_an_answer_or_a_clear_error(line):
    try:
        reply = wire.loads(line)
        assert wire.results_of(reply, "ccs_add", {"hidden": np.ones(1)}) is reply["results"]["hidden"]
    except (ValueError, PortError) as error:
        assert str(error)
