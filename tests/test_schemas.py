"""`steering schema`, against the stored files of version 1."""

import json
from pathlib import Path

import pytest

from steering.cli.schema import FORMATS

DATA = Path(__file__).parent / "data"

each_format = pytest.mark.parametrize("name", sorted(FORMATS.names))


@each_format
def test_a_stored_file_fits_its_schema_and_a_damaged_one_does_not(cli, name):
    jsonschema = pytest.importorskip("jsonschema")
    schema, stored = json.loads(cli("schema", name).stdout), json.loads((DATA / f"{name}-v1.json").read_text("utf-8"))
    jsonschema.validate(stored, schema)
    lists = [field for field, value in stored.items() if isinstance(value, list)]
    for damaged in [stored | {"format": "other"}, stored | {lists[0]: [3]}, {"format": stored["format"]}]:
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(damaged, schema)


@each_format
def test_a_stored_file_survives_a_round_trip_whole(name, tmp_path):
    stored, again = DATA / f"{name}-v1.json", tmp_path / "again.json"
    FORMATS[name].load().load(stored).save(again)
    assert json.loads(again.read_text("utf-8")) == json.loads(stored.read_text("utf-8"))


def test_a_format_goes_by_its_full_name_too_and_an_unknown_one_gets_one_line(cli):
    assert cli("schema", "steering-speed").stdout == cli("schema", "speed").stdout
    done = cli("schema", "sped")
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1) and "speed" in done.stderr
