"""What a label cell means, however the program that saved it spells a number, a list or a missing value."""

import json
import re
import unicodedata
from collections.abc import Collection

from ..errors import SteeringError

# As pandas, R, SQL and spreadsheets write it. "none" is a common class, and is not among them.
_MISSING = re.compile(r"(?i:[+-]?nan|nat|null|<na>|#?n/a|[+-]?inf(inity)?)|NA|None|\\N|\?|#[A-Z/0]+[!?]")
_WHOLE = re.compile(r"([+-]?)0*([0-9]+?)(\.0*)?")
_EXPONENT = re.compile(r"[+-]?[0-9](\.[0-9]+)?[eE][+-][0-9]+")
_DECIMAL = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_BRACKETED = re.compile(r"\[(.*)\]|c?\((.*)\)|\{(.*)\}", re.DOTALL)
_LISTING, _JOINING = r"[,;|\n]", r"[/+&]|\band\b|\s"


def is_missing(text: str) -> bool:
    return bool(_MISSING.fullmatch(text))


def is_number(text: str) -> bool:
    return bool(_DECIMAL.fullmatch(text))


def identity(label: str) -> str:
    """The same for every spelling of one label: `0`, `0.0` and `00`, or an accent in either form."""
    if _EXPONENT.fullmatch(label) and float(label).is_integer() and abs(float(label)) < 2**53:
        return str(int(float(label)))
    if whole := _WHOLE.fullmatch(label):
        return "-" * (whole[1] == "-" and whole[2] != "0") + whole[2]
    return unicodedata.normalize("NFC", label)


def likeness(label: str) -> object:
    """The same for labels so alike that one may be a slip for the other."""
    visible = "".join(each for each in unicodedata.normalize("NFKC", label) if unicodedata.category(each) != "Cf")
    plain = re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", visible.casefold().strip(" '\"").rstrip("."))
    return float(plain) if is_number(plain) and len(plain) < 16 else {"true": 1.0, "false": 0.0}.get(plain, plain)


def items(place: str, cell: object) -> list[str]:
    """The labels of a JSON value, or of a text that may be a list as JSON, Python, NumPy, R or SQL prints it."""
    parts = cell if isinstance(cell, list) else _printed_list(cell.strip()) if isinstance(cell, str) else [cell]
    if not parts or not all(isinstance(part, str | int | float) and str(part).strip() for part in parts):
        raise SteeringError(f"{place}: the label is {cell!r}; give each text a label")
    return [part.strip() if isinstance(part, str) else json.dumps(part) for part in parts]


def split(label: str, known: Collection[str]) -> list[str]:
    """The labels that one joins, as `joy|love` does, judging by the identities of those `known` to stand alone."""
    bare = found[found.lastindex or 0] if (found := _BRACKETED.fullmatch(label)) else label
    listed, joined = (_cut(bare, separators) for separators in (_LISTING, f"{_LISTING}|{_JOINING}"))
    if len(joined) > 1 and all(identity(part) in known for part in joined):
        return joined
    numbers = len(listed) > 1 and all(map(_WHOLE.fullmatch, listed)) and any(map(_WHOLE.fullmatch, known))
    return listed if listed and (numbers or any(identity(part) in known for part in listed)) else [label]


def _cut(text: str, separators: str) -> list[str]:
    return [part.strip() for part in re.split(separators, text) if part.strip()]


def _printed_list(text: str) -> list[str]:
    if not (found := _BRACKETED.fullmatch(text)):
        return [text]
    inside = found[found.lastindex or 0]
    if all(map(is_number, _cut(re.sub(_QUOTED, " ", inside), r"[,;\s]"))):
        return [_unquoted(part) for part in re.findall(rf"{_QUOTED}|[^,;\s]+", inside)]
    return _cut(inside, ",") if "," in inside and text[0] in "[{" else [text]


def _unquoted(part: str) -> str:
    if part[0] not in "'\"":
        return part
    return re.sub(r"\\(?:u([0-9a-fA-F]{4})|(.))", lambda escape: escape[2] or chr(int(escape[1], 16)), part[1:-1])
