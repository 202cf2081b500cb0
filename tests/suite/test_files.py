"""Users' files as they are really saved, and our own written whole or not at all."""

import gzip

import pytest

from steering.checks.expected import read_expected_failures
from steering.errors import SteeringError
from steering.io import files

LINES = '{"a": 1, "b": "é"}\n{"a": 2, "b": ""}\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.jsonl", ("\ufeff" + LINES.replace("\n", "\r\n\r\n")).encode()),
        ("zipped.jsonl.gz", gzip.compress(LINES.encode())),
        ("array.json", '[\n {"A": 1, " b": "é"},\n {"a": 2, "b": ""}\n]'.encode()),
        ("joined.json", LINES.replace("\n", "").encode()),
    ],
    ids=["bom", "zipped", "array", "joined"],  # gzip's bytes hold the time, and xdist's workers must agree on ids
)
def test_variants_read_like_the_clean_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert [record.fields for record in files.read_records(tmp_path / name)] == [{"a": 1, "b": "é"}, {"a": 2, "b": ""}]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (LINES.encode("utf-16"), "not UTF-8"),
        (b'{"a": 1}\n\n{"a": }', "line 3, column 7"),
        (b'{"a": 1}\n7', "line 2: a record must be"),
        (b'{"a": 1, "a": 2}', "given twice"),
        (b"[" * 100 + b"]" * 100, "nested more than 64"),
        (b"[" * 100_000, "nested more than 64"),
        (b"\n", "no records"),
    ],
    ids=range(7),
)
def test_a_bad_file_names_its_cause(tmp_path, content, words):
    (tmp_path / "bad.jsonl").write_bytes(content)
    with pytest.raises(SteeringError, match=words):
        files.read_records(tmp_path / "bad.jsonl")


def test_a_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 1 << 20)
    (tmp_path / "big.gz").write_bytes(gzip.compress(b" " * (2 << 20)))
    with pytest.raises(SteeringError, match="more than 1 MiB"):
        files.read_text(tmp_path / "big.gz")


@pytest.mark.parametrize(
    ("stop", "seen"),
    [(OSError(28, "No space left on device"), SteeringError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_write_that_stops_leaves_the_earlier_file(tmp_path, stop, seen):
    files.write_text(path := tmp_path / "report", "earlier")
    with pytest.raises(seen), files.replacing(path) as scratch:
        scratch.write_text("half")
        raise stop
    assert (path.read_text(), list(tmp_path.iterdir())) == ("earlier", [path])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("known.txt", "\ufeff# ours\r\n\r\n  P6.scale: fixed threshold, for now\r\n"),
        ("known.txt", "P6.scale  # fixed threshold, for now"),
        ("known.csv", 'ID,Reason\n"P6.scale","fixed threshold, for now"\n,\n'),
        ("known.csv", "Our port\nReason;Owner;ID;\nfixed threshold, for now;kernels;P6.scale;\n"),
        ("known.tsv", "P6.scale\tfixed threshold, for now\n"),
        ("known.json", '[{"Id": "P6.scale", "Reason": "fixed threshold, for now"}]'),
    ],
)
def test_expected_failures_read_in_any_usual_form(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_expected_failures(tmp_path / name) == {"P6.scale": "fixed threshold, for now"}


@pytest.mark.parametrize(("name", "text"), [("a.txt", "# none\n"), ("a.csv", "id,reason\n"), ("a.json", "[]")])
def test_the_list_of_expected_failures_may_be_empty(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_expected_failures(tmp_path / name) == {}


@pytest.mark.parametrize(
    ("text", "words"), [("P6.scale:\n", "line 1: P6.scale has no reason"), ("a.b: c\na.b: d", "twice")]
)
def test_an_expected_failure_needs_one_reason(tmp_path, text, words):
    (tmp_path / "known.txt").write_text(text)
    with pytest.raises(SteeringError, match=words):
        read_expected_failures(tmp_path / "known.txt")
