import gzip

import pytest

from steering import SteeringError, SteeringWarning
from steering.io.tables import read_labelled

CLASSES = {"joy": ['Yes, "really"; wow', "fine"], "3": ["so so"]}
JSON = [
    '{"Text": "Yes, \\"really\\"; wow", "label": "joy"}',
    '{"text": "so so", "label": 3}',
    '{"text": "fine", "label": ["joy"]}',
]
CSV = 'text,label\n"Yes, ""really""; wow",joy\nso so,3\nfine,joy\n'
TSV = 'Yes, "really"; wow\tjoy\nso so\t3\nfine\tjoy\n'
FILES = {
    "clean.csv": CSV,
    "windows.csv": "\ufeff" + CSV.replace("text,label", " Text , LABEL ").replace("\n", "\r\n\r\n"),
    "titled.csv": "Feelings\n,\n" + CSV,
    "joined.csv": CSV.replace("fine", "text,label\nfine"),
    "excel.csv": 'sep=;\nid;label;text\n1;joy;"Yes, ""really""; wow"\n2;3;so so\n3;joy;fine\n',
    "packed.csv.gz": CSV,
    "plain.tsv": "text\tlabel\n" + TSV,
    "quoted.txt": 'text\tlabel\n"Yes, ""really""; wow"\tjoy\nso so\t3\nfine\tjoy',
    "lines.jsonl": "\n".join(JSON),
    "array.txt": f"[{','.join(JSON)}]",
}


def write(path, text):
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


@pytest.mark.parametrize("name", FILES)
def test_a_file_reads_alike_however_it_was_saved(name, tmp_path):
    assert read_labelled(write(tmp_path / name, FILES[name]), "text", "label") == CLASSES


def test_numbered_columns_with_and_without_a_header(tmp_path):
    assert read_labelled(write(tmp_path / "a.tsv", TSV), "1", "2") == CLASSES
    assert read_labelled(write(tmp_path / "a.csv", CSV), "1", "2", header=True) == CLASSES


@pytest.mark.parametrize("texts", [['"Oh" he said', "fine"], ['"open', "fine", 'closed"'], ['"never closed', "fine"]])
def test_stray_quotes_in_a_plain_tsv_are_text(texts, tmp_path):
    path = write(tmp_path / "a.tsv", "".join(f"{text}\t1\tid\n" for text in texts))
    assert read_labelled(path, "1", "2") == {"1": texts}


def test_rows_with_several_labels_are_left_out_and_counted(tmp_path):
    path = write(tmp_path / "a.tsv", TSV + "both\t3,joy\nplace\tOslo, Norway\n")
    with pytest.warns(SteeringWarning, match="1 of 5 rows"):
        assert read_labelled(path, "1", "2") == CLASSES | {"Oslo, Norway": ["place"]}


def test_a_quoted_tsv_may_hold_line_breaks(tmp_path):
    assert read_labelled(write(tmp_path / "a.tsv", 'text\tlabel\n"a\nb"\tx\n'), "text", "label") == {"x": ["a\nb"]}


@pytest.mark.parametrize(
    ("name", "text", "columns", "message"),
    [
        ("a.csv", " \n", ("text", "label"), "no records"),
        ("a.csv", "text,label\n", ("text", "label"), "no records"),
        ("a.csv", CSV, ("body", "label"), "no column 'body'"),
        ("a.csv", CSV, ("1", "2"), "looks like a header"),
        ("a.csv", CSV, ("1", "3"), "line 1: no column 3"),
        ("a.csv", CSV, ("0", "1"), "numbered from 1"),
        ("a.csv", CSV, ("text", "Text"), "two columns"),
        ("a.csv", "text,label,Label\na,b,c", ("text", "label"), "two columns are named"),
        ("a.csv", CSV + "well, then,joy\n", ("text", "label"), "line 5: 3 columns, not 2"),
        ("a.csv", CSV + '"open,joy\n', ("text", "label"), "line 5: .* close each quote"),
        ("a.csv", CSV + "unlabelled,\n", ("text", "label"), "line 5: the label is ''"),
        ("a.csv", CSV + "again,Joy\n", ("text", "label"), "line 5: the label 'Joy' is nearly 'joy'"),
        ("a.jsonl", '{"text": "a", "label": []}', ("text", "label"), "give each text a label"),
        ("a.jsonl", '{"text": null, "label": 1}', ("text", "label"), "the text is None"),
        ("a.jsonl", '{"text": "a"}', ("text", "label"), "line 1: no fields are named 'label'"),
        ("a.jsonl", JSON[0], ("1", "2"), "no order"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(name, text, columns, message, tmp_path):
    with pytest.raises(SteeringError, match=message):
        read_labelled(write(tmp_path / name, text), *columns)


def test_composed_and_decomposed_accents_are_one_label(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\none,col\u00e8re\ntwo,cole\u0300re\n", "utf-8")
    assert read_labelled(tmp_path / "a.csv", "text", "label") == {"col\u00e8re": ["one", "two"]}
