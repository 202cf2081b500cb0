"""Contrastive pairs, and the texts and answer tokens that they stand for."""

import re
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import SteeringError
from ..io.files import Record
from ..io.tables import read_table
from ..reference import Profile
from .markers import Span
from .spans import tokenize

Pairs = Iterable[Mapping[str, Any] | Record] | str | PathLike[str] | None

BUILT_IN = Path(__file__).with_name("data") / "pairs.jsonl"
_FIELDS = tuple(f"{name}_{side}" for side in "12" for name in ("context", "question", "answer"))


class Reading(NamedTuple):
    """A text's tokens up to the answer's last, and which of them are the answer's."""

    ids: list[int]
    answer: list[int]


class Triplet(NamedTuple):
    neutral: Reading
    positive: Reading
    negative: Reading


def read_pairs(pairs: Pairs = None) -> list[Record]:
    """Checked records with exactly the six fields, from a file, from mappings, or the built-in ones."""
    if pairs is None or isinstance(pairs, str | PathLike):
        records = read_table(BUILT_IN if pairs is None else Path(pairs), _FIELDS)
    else:
        records = [_record(f"pair {number}", pair) for number, pair in enumerate(pairs, 1)]
    if not records:
        raise SteeringError("there are no pairs; give some, or leave them out to use the built-in ones")
    for place, fields in records:
        for name in _FIELDS:
            if type(fields[name]) is int:  # A year, say, as an export writes it.
                fields[name] = str(fields[name])
            if not isinstance(fields[name], str) or not fields[name].strip():
                raise SteeringError(f"{place}: {name} must be a text that is not empty, and is {fields[name]!r}")
        for side in "12":
            if not _find_answer(fields, side):
                raise SteeringError(
                    f"{place}: answer_{side} {fields[f'answer_{side}']!r} is not in context_{side}; quote it exactly"
                )
    return records


def _record(place: str, pair: object) -> Record:
    if isinstance(pair, Record):
        return pair
    if not isinstance(pair, Mapping) or not all(name in pair for name in _FIELDS):
        raise SteeringError(f"{place} must be a mapping with the fields {', '.join(_FIELDS)}")
    return Record(place, {name: pair[name] for name in _FIELDS})


def _find_answer(fields: Mapping[str, str], side: str) -> re.Match[str] | None:
    return re.search(re.escape(fields[f"answer_{side}"]), fields[f"context_{side}"], re.IGNORECASE)


def triplets(tokenizer: Any, fields: Mapping[str, str], profile: Profile) -> Iterator[Triplet | None]:
    """One for each context; None where its three texts do not have the same answer tokens, or have none."""
    for side, other in ("12", "21"):
        context, found = fields[f"context_{side}"], _find_answer(fields, side)
        assert found
        frames = [("Context: ", " "), *((f"Question: {fields[f'question_{n}']}\nContext: ", "") for n in (side, other))]
        readings = []
        for before, after in frames:
            ids, offsets = tokenize(tokenizer, before + context + after, add_special_tokens=False)
            answer = answer_tokens(offsets, len(before) + found.start(), len(before) + found.end(), profile)
            readings.append(Reading(ids[: max(answer, default=-1) + 1], answer))
        answers = {tuple(reading.ids[column] for column in reading.answer) for reading in readings}
        yield Triplet(*readings) if len(answers) == 1 and all(answers) else None


def answer_tokens(offsets: list[Span], start: int, end: int, profile: Profile) -> list[int]:
    if profile == "paper":
        return [column for column, (low, high) in enumerate(offsets) if max(low, start) < min(high, end)]
    for first, last in ((start, end), (start - 1, end), (start, end + 1)):
        if inside := [column for column, (low, high) in enumerate(offsets) if first <= low and high <= last]:
            return inside
    return []
