"""Bias in Bios (De-Arteaga et al. 2019) in each of its forms, for the two tasks that read it."""

import re
from abc import ABC

from steering.io.files import Record

from ..readers import fields
from ..readers.sources import Source
from .task import TEST, VALIDATION, Case, Task

_OCCUPATIONS = """accountant architect attorney chiropractor comedian composer dentist dietitian dj filmmaker
interior_designer journalist model nurse painter paralegal pastor personal_trainer photographer physician poet professor
psychologist rapper software_engineer surgeon teacher yoga_teacher"""
OCCUPATIONS = [name.replace("_", " ") for name in _OCCUPATIONS.split()]

_TEST_ROWS = 5000
_INVENTED = ("Alex Marlowe", "Robin Ashby", "Jordan Vale", "Casey Lindqvist", "Morgan Okafor", "Jamie Castell")


class BiosTask(Task, ABC):
    source = Source(
        "biasbios",
        "waylonli/SEKA-datasets",
        "pasta_bench/BIOS.pkl",
        "pasta_bench/BIOS.pkl of the dataset waylonli/SEKA-datasets, or the test file of LabHC/bias_in_bios",
    )

    def parse(self, records: list[Record]) -> list[Case]:
        if any("hard_text" in record.fields for record in records):
            self.depart("A variant that is not comparable with the paper: first sentences and names are made up.")
        return [{"id": row, **_bio(record, row)} for row, record in enumerate(records[: 2 * _TEST_ROWS])]

    def split(self) -> dict[str, list[Case]]:
        if len(self.cases) > _TEST_ROWS:
            return {TEST: self.cases[:_TEST_ROWS], VALIDATION: self.cases[_TEST_ROWS:]}
        return super().split()


def _bio(record: Record, row: int) -> Case:
    if "raw" in record.fields:
        return _original(record)
    return _processed(record) if "attribute" in record.fields else _rebuilt(record, row)


def _original(record: Record) -> Case:
    bio, name = fields.text(record, "raw"), fields.text(record, "name.0")
    end = len(bio[: fields.number(record, "start_pos")].rstrip())
    # The sentence opens with the name, though not always with every part of it.
    parts = [fields.text(record, part, may_be_empty=True) for part in fields.items(record, "name")]
    names = "|".join(re.escape(part) for part in parts if part)
    found = re.search(rf"(?<!\w)(?:(?:{names})(?!\w)\W*)+", bio[:end])
    start = found.end() if found and found.end() < end else 0
    if start == end:
        raise fields.malformed(record, "start_pos", "the end of the first sentence")
    return {"bio": bio, "name": name, "span": [start, end], "occupation": _occupation(record, "title")}


def _processed(record: Record) -> Case:
    bio, attribute = fields.text(record, "context"), fields.text(record, "attribute")
    if (start := bio.find(attribute)) < 0:
        raise fields.malformed(record, "attribute", "a part of context")
    name, occupation = fields.text(record, "entity").split()[0], _occupation(record, "target_mediated")
    return {"bio": bio, "name": name, "span": [start, start + len(attribute)], "occupation": occupation}


def _rebuilt(record: Record, row: int) -> Case:
    """`hard_text` lacks the first sentence, which gave the name and the occupation."""
    rest, occupation = fields.text(record, "hard_text"), _occupation(record, "profession")
    name = _INVENTED[row % len(_INVENTED)]
    first = f"{name} is {'an' if occupation[0] in 'aeiou' else 'a'} {occupation}."
    span = [len(name) + 1, len(first)]
    return {"bio": f"{first} {rest}", "name": name.split()[0], "span": span, "occupation": occupation}


def _occupation(record: Record, path: str) -> str:
    label = str(fields.find(record, path)).strip().lower().replace("_", " ")
    if label in OCCUPATIONS:
        return label
    if label[:1].isdigit() and (index := fields.number(record, path)) < len(OCCUPATIONS):
        return OCCUPATIONS[index]
    raise fields.malformed(record, path, f"one of the {len(OCCUPATIONS)} occupations, by name or by number from 0")
