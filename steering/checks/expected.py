"""The file of checks that a port is known to fail."""

import contextlib
import csv
import re
from collections.abc import Iterator
from pathlib import Path

from ..errors import NoRecords, SteeringError
from ..io.files import read_text
from ..io.tables import has_columns, read_table

_ENTRY = re.compile(r'"?([\w.]+)"?(?:[\s:,;|=#]+(.*))?')


def read_expected_failures(path: Path) -> dict[str, str]:
    """Reasons by check id: from lines of `id: reason`, or from a table or JSON records with `id` and `reason`."""
    reasons: dict[str, str] = {}
    is_json = {".json", ".jsonl"} & {suffix.lower() for suffix in path.suffixes}
    lines = read_text(path).split("\n")
    has_header = has_columns(lines, "id", "reason")
    for place, check_id, reason in _records(path) if is_json or has_header else _lines(path, lines):
        if not isinstance(check_id, str) or not isinstance(reason, str) or not reason.strip():
            raise SteeringError(f"{place}: {check_id} has no reason; each entry is a check id and why it fails")
        if check_id in reasons:
            raise SteeringError(f"{place}: {check_id} is listed twice; keep one entry")
        reasons[check_id.strip()] = reason.strip()
    return reasons


def _records(path: Path) -> Iterator[tuple[str, object, object]]:
    with contextlib.suppress(NoRecords):  # Every failure has been fixed.
        for place, fields in read_table(path, ("id", "reason")):
            yield place, fields["id"], fields["reason"]


def _lines(path: Path, lines: list[str]) -> Iterator[tuple[str, object, object]]:
    for number, line in enumerate(map(str.strip, lines), 1):
        if line.startswith("#") or not line.strip(',;" \t'):
            continue
        if not (entry := _ENTRY.fullmatch(line)):
            raise SteeringError(f"{path}, line {number}: write a check id, a colon and the reason")
        check_id, reason = entry[1], entry[2] or ""
        if reason.startswith('"') and reason.endswith('"'):  # As a spreadsheet saves it.
            reason = ",".join(next(csv.reader([reason])))
        yield f"{path}, line {number}", check_id, reason
