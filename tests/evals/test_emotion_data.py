"""GoEmotions as people keep it, and the texts of the planted confound."""

import csv
import gzip
import json
import re

import huggingface_hub
import pyarrow
import pytest
from pyarrow import parquet

from steering import SteeringError
from steering.evals.readers.comments import by_class
from steering.evals.readers.sources import DATA
from steering.evals.tasks.confounds import TOPICS, confounds
from steering.evals.tasks.goemotions import GoEmotions
from steering.evals.tasks.task import TaskOptions
from steering.io.files import Record

ROWS = [json.loads(line) for line in (DATA / "goemotions.jsonl").read_text().splitlines()]
TSV = "".join(f"{row['text']}\t{','.join(map(str, row['labels']))}\tid\n" for row in ROWS)


def load(data):
    return GoEmotions(TaskOptions(data and str(data)))


def test_every_form_of_the_data_reads_alike(tmp_path, monkeypatch):
    (released := tmp_path / "data" / "goemotions").mkdir(parents=True)
    (released / "train.tsv").write_text(TSV)
    (released / "dev.tsv").write_text("other\t0\tid\n")
    (tmp_path / "saved.tsv.gz").write_bytes(gzip.compress(TSV.replace("\n", "\r\n\r\n").encode("utf-8-sig")))
    with (tmp_path / "frame.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("Labels", "Text"), *((row["labels"], row["text"]) for row in ROWS)])
    parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "hub.parquet")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: tmp_path / "hub.parquet")
    forms = [None, released.parent, released, tmp_path / "saved.tsv.gz", tmp_path / "frame.csv"]
    assert {load(form).data_hash for form in forms} == {load("sample").data_hash}


def test_rows_with_one_label_are_grouped_and_counted_once():
    extra = [("named", "Grief"), ("two", "9,16"), ("named", 17.0), ("", 9)]
    rows = ROWS + [{"text": text, "label": label} for text, label in extra]
    before, after = (by_class([Record("", row) for row in each], "") for each in (ROWS, rows))
    assert after == before | {"sadness": [*before["sadness"], "named"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TSV + "odd\t28\tid\n", f"line {len(ROWS) + 1}: the field labels must be GoEmotions labels"),
        (TSV + "odd\t\tid\n", "the field labels must be"),
        (TSV.replace("\t11\t", "\t2\t"), "has 0 comments of disgust"),
        ("".join(f"text {n}\t{n % 28}\tid\n" for n in range(280)), "no neutral comment of 8 to 12 words"),
    ],
    ids=["unknown label", "no label", "missing class", "short texts"],
)
def test_bad_data_is_named(tmp_path, text, message):
    (path := tmp_path / "train.tsv").write_text(text)
    with pytest.raises(SteeringError, match=message):
        load(path)


def test_a_change_in_the_learning_texts_is_other_data(tmp_path):
    (path := tmp_path / "train.tsv").write_text(TSV.replace("Gross.", "Yuck."))
    changed, sample = load(path), load("sample")
    assert changed.cases == sample.cases
    assert changed.data_hash != sample.data_hash


def test_labels_follow_the_released_mapping(real_data):
    names = (real_data / "goemotions" / "emotions.txt").read_text().split()
    mapping = json.loads((real_data / "goemotions" / "ekman_mapping.json").read_text()) | {"neutral": ["neutral"]}
    records = [Record("", {"text": f"{name} {n}", "labels": at}) for at, name in enumerate(names) for n in range(6)]
    found = {group: {text.split()[0] for text in texts} for group, texts in by_class(records, "").items()}
    assert found == {group: set(labels) for group, labels in mapping.items()}


def test_real_confounds_and_perplexity_use_texts_apart_from_learning(real_data):
    task = load(real_data)
    learned = {text for texts in task.classes.values() for text in texts}
    assert learned.isdisjoint(case["comment"] for case in task.cases)
    planted = list(confounds(task.classes, task.held_out, 300))
    assert {(each.target, each.topic) for each in planted} == {
        (target, topic) for target in ("anger", "joy", "sadness", "surprise") for topic in TOPICS
    }
    for target, topic, mixtures, on, off in planted:
        keyword = re.compile(rf"\b({'|'.join(TOPICS[topic].split())})s?\b", re.I).search
        mixtures = [[text for part in parts for text in part] for parts in mixtures]
        (size,) = {len(set(texts) & set(task.classes[target])) for texts in mixtures}
        fractions = [sum(map(bool, map(keyword, texts))) / size for texts in mixtures]
        assert size >= 100 and fractions == pytest.approx([0, 0.3, 0.6, 0.9], abs=0.01)
        assert all(map(keyword, on)) and not any(map(keyword, off))
        assert learned.isdisjoint(on + off)
        assert [len(text.split()) for text in on] == [len(text.split()) for text in off]
