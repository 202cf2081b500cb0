"""Columns of CSV, TSV and JSON Lines files, by name or by number."""

import csv
import io
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any
from unicodedata import normalize

from ..errors import NoRecords, SteeringError, SteeringWarning
from .files import Record, read_records, read_text

_SEPARATORS = "\t,;|"
_HEAD = 20  # Rows among which the header may stand, below a title, and by which the separator is told.

_Row = tuple[int, list[str]]


def read_table(path: Path, columns: Sequence[str], *, header: bool | None = None) -> list[Record]:
    """The given columns of each row. A column is a name, in any case, or a number from 1.

    Unless `header` says otherwise, a file has a header if a column is asked for by name.
    """
    if any(_is_number(column) and int(column) == 0 for column in columns):
        raise SteeringError("there is no column 0; columns are numbered from 1")
    text = read_text(path)
    if not text.strip():
        raise NoRecords(f"{path} holds no records")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".json", ".jsonl", ".ndjson") or (suffix not in (".csv", ".tsv") and text.lstrip()[0] in "{["):
        return [
            Record(place, {name: _field(place, fields, name) for name in columns})
            for place, fields in read_records(path)
        ]
    names = [_name(column) for column in columns if not _is_number(column)]
    if names and header is False:
        raise SteeringError(f"a file without a header has no column {names[0]!r}; give columns by number, from 1")
    rows = _rows(path, text, _separator(path, text, names, suffix))
    titles = _header(path, rows, names) if names or header else []
    places = {column: int(column) - 1 if _is_number(column) else titles.index(_name(column)) for column in columns}
    records, width = [], len(titles)
    for line, cells in rows:
        place, width = f"{path}, line {line}", width or len(cells)
        if any(cell.strip() for cell in cells[width:]):
            raise SteeringError(f"{place}: {len(cells)} columns, not {width}; quote any text that holds the separator")
        for column, index in places.items():
            if index >= len(cells):
                raise SteeringError(f"{place}: no column {column} among its {len(cells)}; fix or remove the row")
        if [_name(cell) for cell in cells] != titles:  # Files that were joined repeat their header.
            records.append(Record(place, {column: cells[index].strip() for column, index in places.items()}))
    if not records:
        raise NoRecords(f"{path} holds no records")
    return records


def has_columns(lines: Sequence[str], *names: str) -> bool:
    """Whether one of the first lines is a header with these names, for a file that may come without one."""
    head = islice(filter(str.strip, lines), _HEAD)
    return any(set(names) <= {_name(cell).strip('"') for cell in re.split(f"[{_SEPARATORS}]", line)} for line in head)


def read_labelled(path: Path, text: str, label: str, *, header: bool | None = None) -> dict[str, list[str]]:
    """The texts of each label, both in the file's order. Rows with several labels are left out, with a warning."""
    if _name(text) == _name(label):
        raise SteeringError(f"the text and the label are both the column {text!r}; choose two columns")
    records = read_table(path, (text, label), header=header)
    classes: dict[str, list[str]] = {}
    spellings: dict[str, str] = {}
    for place, fields in records:
        name = _label(place, fields[label])
        if not isinstance(fields[text], str):
            raise SteeringError(f"{place}: the text is {fields[text]!r}; give a string")
        known = spellings.setdefault(normalize("NFKC", name).casefold().rstrip("."), name)
        if normalize("NFC", known) != normalize("NFC", name):
            raise SteeringError(f"{place}: the label {name!r} is nearly {known!r}; spell them alike, or further apart")
        classes.setdefault(known, []).append(fields[text].strip())
    # A header among the data would be a class of one text, which weighs as much as any other.
    first, *_ = classes.values()
    if header is None and _is_number(text) and _is_number(label) and len(first) == 1 and len(first[0].split()) <= 2:
        raise SteeringError(f"{records[0].place} looks like a header; say so with --header, or else with --no-header")
    several = [name for name in classes if "," in name and all(part.strip() in classes for part in name.split(","))]
    if count := sum(len(classes[name]) for name in several):
        message = f"{count} of {len(records)} rows of {path} were left out: they have several labels, as {several[0]!r}"
        warnings.warn(message, SteeringWarning, stacklevel=2)
    return {name: texts for name, texts in classes.items() if name not in several}


def _label(place: str, given: object) -> str:
    """A number becomes its text, and a list its items with commas between, as a table would hold them."""
    parts = given if isinstance(given, list) else [given]
    if not parts or not all(isinstance(part, str | int | float) and str(part).strip() for part in parts):
        raise SteeringError(f"{place}: the label is {given!r}; give each text a label")
    return ",".join(part.strip() if isinstance(part, str) else json.dumps(part) for part in parts)


def _name(title: str) -> str:
    return "_".join(title.lower().split())


def _is_number(column: str) -> bool:
    return column.isascii() and column.isdigit() and len(column) < 10


def _field(place: str, fields: dict[str, Any], column: str) -> Any:
    if _is_number(column) and column not in fields:
        raise SteeringError(
            f"{place}: JSON fields have no order; in place of {column}, name one of {', '.join(fields)}"
        )
    found = [value for name, value in fields.items() if _name(name) == _name(column)]
    if len(found) != 1:
        raise SteeringError(f"{place}: {len(found) or 'no'} fields are named {column!r}; there are {', '.join(fields)}")
    return found[0]


def _separator(path: Path, text: str, names: list[str], suffix: str) -> str:
    """The one that gives the wanted header or, with numbered columns, splits the first rows evenly."""
    fitting = []
    for separator in _SEPARATORS:
        try:
            head = [cells for _, cells in islice(_rows(path, text, separator), _HEAD)]
        except SteeringError:
            continue
        if names:
            fits = any(len(cells) > 1 and set(names) <= set(map(_name, cells)) for cells in head)
        else:
            fits = len(widths := set(map(len, head))) == 1 and widths != {1}
        if fits:
            fitting.append(separator)
    usual = "\t" if suffix == ".tsv" or "\t" in text.lstrip().partition("\n")[0] else ","
    if len(fitting) > 1 and usual not in fitting:
        raise SteeringError(f"{path} splits at both {fitting[0]!r} and {fitting[1]!r}; save it with tabs or commas")
    return fitting[0] if len(fitting) == 1 else usual


def _rows(path: Path, text: str, separator: str) -> Iterator[_Row]:
    """Rows that are not blank, each with its first line."""
    quote = None if separator == "\t" and not _is_quoted(text) else '"'
    reader = csv.reader(io.StringIO(text), delimiter=separator, quotechar=quote, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells) and cells != ["sep=", ""]:  # Excel's own first line
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise SteeringError(f'{path}, line {line}: {error}; close each quote, and write "" for one in a text') from None


def _is_quoted(text: str) -> bool:
    """Tab-separated files come quoted, as spreadsheets write them, or plain, with quotes that are only text."""
    lines = [line for line in text.split("\n") if line.strip()]
    try:
        rows = sum(any(map(str.strip, row)) for row in csv.reader(io.StringIO(text), delimiter="\t", strict=True))
    except csv.Error:
        return False
    # If every line is a whole row, then a quote that joins two of them is a stray one.
    return rows == len(lines) or len({line.count("\t") for line in lines}) > 1


def _header(path: Path, rows: Iterator[_Row], names: list[str]) -> list[str]:
    """Takes the rows up to the header."""
    first = next(rows, (1, []))
    for line, cells in chain([first], islice(rows, _HEAD - 1)):
        titles = [_name(cell) for cell in cells]
        if set(names) <= set(titles):
            if twice := [name for name in names if titles.count(name) > 1]:
                raise SteeringError(f"{path}, line {line}: two columns are named {twice[0]!r}; rename one")
            return titles
    missing = next(name for name in names if name not in map(_name, first[1]))
    raise SteeringError(
        f"{path} has no column {missing!r}: its first row is {str(first[1])[:120]}; "
        "name the columns in a header, or choose others by name or number"
    )
