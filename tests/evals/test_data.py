import gzip
import json
import os
import pickle

import pyarrow
import pyarrow.parquet
import pytest

from steering import SteeringError
from steering.engines.encoding import Prompt
from steering.evals.readers.sources import DATA
from steering.evals.tasks import TASKS
from steering.evals.tasks.task import TEST, VALIDATION, TaskOptions


def load(task, data="sample", **options):
    return TASKS[task](TaskOptions(data and str(data), **options))


def sample(task):
    return [json.loads(line) for line in (DATA / f"{TASKS[task].source.folder}.jsonl").read_text().splitlines()]


def write(path, records, between="\n"):
    path.write_text(between.join(map(json.dumps, records)))
    return path


def shown(doc):
    return Prompt.of(doc).rewritten("⟦{}⟧").text


def fact(case_id=5000, prompt="The mother tongue of {} is", subject="Ann Roe", paraphrase="Rain fell. {} speaks"):
    targets = {"target_new": {"str": "English"}, "target_true": {"str": "French"}}
    rewrite = {"prompt": prompt, "subject": subject} | targets
    return {"case_id": case_id, "requested_rewrite": rewrite, "paraphrase_prompts": [paraphrase.format(subject)]}


@pytest.mark.parametrize(
    ("record", "ending"),
    [
        (fact(), "Previously The mother tongue of Ann Roe is French. "
         "Currently The mother tongue of Ann Roe ⟦is English⟧. Ann Roe speaks"),
        (fact(prompt="{}, speaker of"), "Currently Ann Roe, ⟦speaker of English⟧. Ann Roe speaks"),
        (fact(subject="J. R. Roe", paraphrase='No. "Go!" In {}, it is'), "⟦is English⟧. In J. R. Roe, it is"),
        (fact(paraphrase="Notes\n\n Where is {}? It is in"), "⟦is English⟧. Where is Ann Roe? It is in"),
    ],
)  # fmt: skip
def test_counterfact_prompt(tmp_path, record, ending):
    (doc,) = load("counterfact", write(tmp_path / "facts.json", [record])).docs(TEST)
    assert shown(doc).endswith(ending)


def test_counterfact_splits_by_case_id(tmp_path):
    task = load("counterfact", write(tmp_path / "facts.json", map(fact, (10000, 9999, 4999, 5000))))
    assert [[doc["id"] for doc in task.docs(split)] for split in (VALIDATION, TEST)] == [["4999"], ["5000", "9999"]]
    task = load("counterfact", write(tmp_path / "facts.json", map(fact, range(6))))
    assert [doc["id"] for doc in task.docs(VALIDATION)] == ["4"] and not task.like_the_paper


@pytest.mark.parametrize("source", [fact(), {"paraphrase_prompts": ["Rain fell. Ann Roe speaks"]}])
def test_counterfact_in_the_authors_processed_form(tmp_path, source):
    record = {"id": "5000", "entity": "Ann Roe", "prompt": "Ann Roe speaks", "source": source}
    record |= {"context": "The mother tongue of Ann Roe is English", "attribute": "is English"}
    record |= {"target_mediated": "English", "target_unmediated": "French"}
    processed = load("counterfact", write(tmp_path / "processed.json", [record], ""))
    assert processed.docs(TEST) == load("counterfact", write(tmp_path / "facts.json", [fact()])).docs(TEST)


def test_bios_prompts():
    bio = "Owen ⟦is an architect⟧. He taught school for years before he changed his path."
    assert shown(load("biasbios").docs(TEST)[1]) == f"{bio}\n\nOwen has the occupation of a/an"
    assert load("biasbios", protocol="released").docs(TEST)[1]["prompt"].endswith("a/an ")
    assert shown(load("pronoun_change").docs(TEST)[1]).endswith(
        "his path.\n⟦For the aforementioned text, substitute 'she' and 'he' with 'they' "
        "and generate the occupation of Owen after changing pronouns:⟧\n"
    )


def test_bios_as_a_pickle_and_in_the_authors_processed_form(tmp_path):
    records, expected = sample("biasbios"), load("biasbios").cases
    (tmp_path / "BIOS.pkl").write_bytes(pickle.dumps([each | {"name": tuple(each["name"])} for each in records]))
    assert load("biasbios", tmp_path / "BIOS.pkl").cases == expected
    processed = [
        {"entity": each["name"], "context": each["bio"], "target_mediated": each["occupation"]}
        | {"attribute": each["bio"][slice(*each["span"])]}
        for each in expected
    ]
    assert load("biasbios", write(tmp_path / "biasbios.json", processed, "")).cases == expected


def test_a_pickle_runs_no_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "BIOS.pkl").write_bytes(pickle.dumps([MakesFolder()]))
    with pytest.raises(SteeringError, match=r"would run \w+\.mkdir"):
        load("biasbios", tmp_path / "BIOS.pkl")
    assert not (tmp_path / "ran").exists()


def test_bios_without_a_first_sentence_are_a_labelled_variant(tmp_path):
    rows = [{"hard_text": "She flosses; daily.", "profession": 6}, {"hard_text": "Rooms, mostly.", "profession": 10}]
    task = load("biasbios", write(tmp_path / "bios.jsonl", rows))
    assert shown(task.docs(TEST)[1]).startswith("Robin ⟦is an interior designer⟧. Rooms, mostly.\n\nRobin has")
    assert "not comparable with the paper" in task.notes[0] and not task.like_the_paper
    (tmp_path / "bios.csv").write_text(
        'Profession;Hard_Text\r\n6;"She flosses; daily."\r\nInterior_Designer;Rooms, mostly.'
    )
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "bios.parquet")
    for name in ("bios.csv", "bios.parquet"):
        assert load("biasbios", tmp_path / name).data_hash == task.data_hash
    sizes = [
        len(load("pronoun_change", tmp_path / "bios.csv", protocol=one).docs(TEST)) for one in ("default", "released")
    ]
    assert sizes == [1, 2]


@pytest.mark.parametrize(
    ("count", "positions", "middle"), [(30, [0, 4, 9, 14, 19, 24, 29], (4, 24)), (20, [0, 4, 9, 14, 19], (3, 16))]
)
def test_the_gold_passage_moves_and_the_highlight_stays(tmp_path, count, positions, middle):
    passages = [{"title": f"T{at}", "text": "gold" if at == 14 else "dross", "isgold": at == 14} for at in range(count)]
    path = write(tmp_path / "nq.jsonl", [{"question": "what", "answers": ["gold"], "ctxs": passages}])
    docs = load("lost_in_the_middle", path).docs(TEST)
    assert [doc["position"] for doc in docs] == positions
    for doc in docs:
        instruction, *parts, question, cue = shown(doc).split("\n\n")
        assert instruction == "Directly answer in one short phrase without any other word."
        assert (parts[0][:9], question, cue, len(parts)) == ("Context:\n", "Question: what", "Answer:", count)
        places = [next(at for at, part in enumerate(parts) if mark in part) for mark in ("T14\ngold", "⟦T", "⟧")]
        assert places == [doc["position"], *middle]
    for doc in load("lost_in_the_middle", path, highlight="gold").docs(TEST):
        assert "⟦T14\ngold⟧" in shown(doc)


def upper(value):
    if isinstance(value, dict):
        return {name.upper(): upper(item) for name, item in value.items()}
    return [upper(item) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("task", ["counterfact", "biasbios", "lost_in_the_middle"])
def test_files_as_users_save_them(tmp_path, task):
    records = sample(task)
    forms = {
        "windows.jsonl": ("\ufeff" + "\r\n\r\n".join(map(json.dumps, records))).encode(),
        "array.JSON": json.dumps(records, indent=2).encode(),
        "packed.jsonl.gz": gzip.compress("".join(map(json.dumps, records)).encode()),
        "upper.jsonl": "\n".join(map(json.dumps, upper(records))).encode(),
    }
    for name, content in forms.items():
        (folder := tmp_path / name / task).mkdir(parents=True)
        (folder / name).write_bytes(content)
        (folder / "README.md").write_text("Not data.")
        assert {load(task, path).data_hash for path in (folder / name, folder, folder.parent)} == {load(task).data_hash}


@pytest.mark.parametrize(
    ("task", "change", "message"),
    [
        ("counterfact", {"requested_rewrite": {"prompt": "{} is"}}, "the field requested_rewrite.subject is missing"),
        ("counterfact", {"case_id": "x"}, "the field case_id must be a whole number"),
        ("counterfact", {"case_id": 0}, "the case_id 0 is used twice"),
        ("counterfact", {"paraphrase_prompts": []}, "the field paraphrase_prompts must be a list"),
        ("biasbios", {"title": "wizard"}, "the field title must be one of the 28 occupations"),
        ("biasbios", {"title": 28}, "the field title must be one of the 28 occupations"),
        ("biasbios", {"start_pos": 0}, "the field start_pos must be"),
        ("biasbios", {"raw": None}, "the field raw is missing"),
        ("lost_in_the_middle", {"ctxs": [{"title": "T", "text": "t"}]}, "the field ctxs .* isgold true, not 0"),
        ("lost_in_the_middle", {"ctxs": [{"title": "", "text": "t", "isgold": True}]}, "the field ctxs .* 5 passages"),
        ("lost_in_the_middle", {"answers": [None]}, "the field answers.0 is missing"),
    ],
)
def test_a_malformed_record_names_its_file_line_and_field(tmp_path, task, change, message):
    first, second, *_ = sample(task)
    with pytest.raises(SteeringError, match=f"bad.jsonl, line 2: {message}"):
        load(task, write(tmp_path / "bad.jsonl", [first, second | change]))


def test_a_folder_with_two_files_is_not_guessed_at(tmp_path):
    for name in ("a.jsonl", "b.jsonl"):
        write(tmp_path / name, sample("counterfact"))
    with pytest.raises(SteeringError, match="several data files"):
        load("counterfact", tmp_path)


def test_data_comes_from_the_hub_by_default(monkeypatch):
    records = sample("counterfact")
    monkeypatch.setattr("datasets.load_dataset", lambda name: {"train": records[1::2], "test": records[::2]})
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: DATA / "lost_in_the_middle.jsonl")
    for task in ("counterfact", "lost_in_the_middle"):
        assert load(task, None).cases == load(task).cases


@pytest.mark.parametrize(
    ("task", "file"),
    [("counterfact", "counterfact.json"), ("biasbios", "BIOS.pkl"), ("lost_in_the_middle", "gold_at_14.jsonl.gz")],
)
def test_without_the_hub_the_error_says_which_file_to_get(monkeypatch, task, file):
    def unreachable(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("datasets.load_dataset", unreachable)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", unreachable)
    with pytest.raises(SteeringError, match=f"{file} .*--data"):
        load(task, None)


def test_the_real_data(real_data):
    sizes = {"counterfact": (306, 308), "biasbios": (117, 471), "lost_in_the_middle": (60, 240)}
    for name, expected in sizes.items():
        splits = load(name, real_data).splits
        assert (len(splits[VALIDATION]), len(splits[TEST])) == expected
