"""The comments of GoEmotions (Demszky et al. 2020), by Ekman's six emotions and neutral."""

import re
from pathlib import Path

from steering.errors import SteeringError
from steering.io.files import Record, read_text
from steering.io.tables import has_columns, read_table
from steering.methods.ccs.method import FEWEST_TEXTS, NEUTRAL

from . import fields
from .sources import SAMPLE, Source

# The grouping of the dataset's authors.
_GROUPS = {
    "anger": "anger annoyance disapproval",
    "joy": "joy amusement approval excitement gratitude love optimism relief pride admiration desire caring",
    "sadness": "sadness disappointment embarrassment grief remorse",
    "fear": "fear nervousness",
    "surprise": "surprise realization confusion curiosity",
    "disgust": "disgust",
    NEUTRAL: NEUTRAL,
}
_BY_NAME = {label: group for group, labels in _GROUPS.items() for label in labels.split()}
# Ids count the labels in alphabetical order, with neutral last.
_IDS = sorted(_BY_NAME, key=lambda label: (label == NEUTRAL, label))
_CLASSES = _BY_NAME | {str(number): _BY_NAME[label] for number, label in enumerate(_IDS)}


class EmotionSource(Source):
    """As released, a folder holds several splits, and its tables have no header."""

    def read(self, data: str | None) -> tuple[str, list[Record]]:
        if data is None or data == SAMPLE:
            return super().read(data)
        given = Path(data).expanduser()
        training = [*given.glob(f"{self.folder}/train*"), *given.glob("train*")]
        path = training[0] if len(training) == 1 else self._find(given)
        if path.name.lower().removesuffix(".gz").endswith((".csv", ".tsv")):
            return path.name, _read_comments(path)
        return super().read(str(path))


def _read_comments(path: Path) -> list[Record]:
    lines = read_text(path).split("\n")
    label = next((name for name in ("labels", "label") if has_columns(lines, "text", name)), None)
    rows = read_table(path, ("text", label) if label else ("1", "2"))
    return [Record(place, dict(zip(("text", "labels"), cells.values(), strict=True))) for place, cells in rows]


def by_class(records: list[Record], origin: str) -> dict[str, list[str]]:
    """The comments that have one label, in the file's order. A repeated one counts once, so none is in two sets."""
    found: dict[str, str] = {}
    for record in records:
        labels = _labels(record)
        if (text := fields.text(record, "text", may_be_empty=True)) and len(labels) == 1:
            found.setdefault(text, labels[0])
    classes = {name: [text for text, label in found.items() if label == name] for name in _GROUPS}
    for name, texts in classes.items():
        if len(texts) < FEWEST_TEXTS:
            raise SteeringError(
                f"{origin} has {len(texts)} comments of {name} with one label; give at least {FEWEST_TEXTS} of each of "
                + ", ".join(classes)
            )
    return classes


def _labels(record: Record) -> list[str]:
    """From ids or names: one, a list, or several in a text."""
    field = "label" if "label" in record.fields and "labels" not in record.fields else "labels"
    listed = re.findall(r"""[^\s,;\[\]'"]+""", str(fields.find(record, field)).lower())
    labels = [label.removesuffix(".0") for label in listed]
    if not labels or not all(label in _CLASSES for label in labels):
        raise fields.malformed(record, field, f"GoEmotions labels, by name or by id from 0 to {len(_IDS) - 1}")
    return [_CLASSES[label] for label in labels]
