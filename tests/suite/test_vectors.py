import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from steering.faults import as_port, catalogue
from steering.faults.ccs_add import FirstTokenSkipped
from steering.ports import load_port, wire
from steering.properties.vectors import CASES, write_vectors

STORED = Path(__file__).parents[1] / "data"


@pytest.fixture(scope="module")
def vectors(tmp_path_factory):
    write_vectors(folder := tmp_path_factory.mktemp("vectors"), "released", "float32")
    return folder


def each_vector(folder, pattern="*-*.json"):
    return [wire.loads(path.read_text()) for path in sorted(folder.glob(pattern))]


def answer(port, vectors, outputs):
    outputs.mkdir(exist_ok=True)
    for vector in vectors:
        port.calls = []
        port.call(vector["function"], **vector["arguments"])
        (outputs / f"{vector['name']}.json").write_text(wire.dumps({"results": port.calls[0].results}))
        yield vector, port.calls[0].results


def test_a_right_port_meets_the_stated_tolerances_and_passes(cli, vectors, numpy_port, tmp_path):
    caught = set()
    for vector, results in answer(load_port(str(numpy_port())), each_vector(vectors), tmp_path / "out"):
        caught |= vector["catches"].keys()
        assert vector["catches"]
        for name, expected in vector["expected"].items():
            error = np.abs(results[name] - expected["value"])
            error = np.linalg.norm(error) if expected["measure"] == "norm" else error.max(tuple(range(2, error.ndim)))
            assert np.all(error <= expected["tolerance"]), (vector["name"], name)
    assert cli("vectors", vectors, "--judge", tmp_path / "out", "--require").returncode == 0
    # One shows only as an error that is not raised, and the other only in vectors of the other profile.
    missed = {fault.describe()["name"] for each in CASES for fault in catalogue(each)} - caught
    assert missed == {"zero-vector-ignored", "gate-under-paper"}


def test_a_faulty_ports_outputs_fail_and_are_named(cli, vectors, tmp_path):
    list(answer(as_port(FirstTokenSkipped), each_vector(vectors, "ccs_add-*"), tmp_path))
    done = cli("vectors", vectors, "--judge", tmp_path)
    assert done.returncode == 1
    assert "behaves like: the first token left unsteered" in done.stdout and "there is no output" in done.stdout


@pytest.mark.parametrize(
    ("text", "words"), [("{", "not JSON"), ("[]", 'needs "results"'), ('{"results": {"hidden": [1]}}', "shape")]
)
def test_a_damaged_output_fails_its_vector(cli, tmp_path, text, words):
    (tmp_path / "ccs_add-02.json").write_text(text)
    done = cli("vectors", STORED / "vectors-v1", "--judge", tmp_path)
    assert done.returncode == 1 and words in done.stdout


def test_stored_vectors_still_open(cli, numpy_port, tmp_path):
    list(answer(load_port(str(numpy_port())), each_vector(STORED / "vectors-v1"), tmp_path / "out"))
    done = cli("vectors", STORED / "vectors-v1", "--judge", tmp_path / "out", "--require")
    assert done.returncode == 0 and "4 passed" in done.stdout


def test_a_verdict_keeps_every_field_of_the_stored_one(cli, tmp_path):
    cli("verify", "steering.faults.ccs_add:FixedStep", "--select", "sequence.ccs_add", "--json", tmp_path / "now.json")
    old, new = (json.loads(path.read_text()) for path in (STORED / "verdict-v1.json", tmp_path / "now.json"))
    assert (new["format"], new["version"]) == (old["format"], old["version"]) and old.keys() <= new.keys()
    assert all(old[part][0].keys() <= new[part][0].keys() for part in ("checks", "claims", "behaves_like"))


def test_bad_usage_gets_one_line(cli, tmp_path):
    shutil.copytree(STORED / "vectors-v1", later := tmp_path / "later")
    (later / "index.json").write_text('{"format": "steering-vectors", "version": 2}')
    for words, *arguments in [
        ("cannot read", tmp_path, "--judge", tmp_path),
        ("holds no output", STORED / "vectors-v1", "--judge", tmp_path),
        ("upgrade", later, "--judge", tmp_path),
        ("precision 'int8'", tmp_path, "--precision", "int8"),
    ]:
        done = cli("vectors", *arguments)
        assert (done.returncode, len(done.stderr.splitlines())) == (2, 1) and words in done.stderr
