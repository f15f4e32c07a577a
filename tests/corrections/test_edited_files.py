"""Corrections and issues.csv after a reviewer has edited and saved them."""

import json
import re

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cj_lightning import Corrections, LabelNoiseWarning, audit
from cj_lightning.utilities.exceptions import InputError
from cj_lightning.utilities.filesystem import open_text
from tests.review import samples

TABLE = pd.DataFrame({"id": ["naïve", "007", "NA"], "label": ["crème", "drop", "1"]})
HEADER = "id,split,given_label,given_name,label,label_name,source\n"
ROWS = "0,val,0,cat,1,dog,auto\n1,val,1,dog,2,bird,auto\n2,val,2,bird,0,cat,auto\n"
WRITERS = {
    "windows.csv": lambda path: TABLE.to_csv(path, encoding="cp1252"),
    "unicode.txt": lambda path: TABLE.to_csv(path, encoding="utf-16", sep="\t"),
    "compressed.csv.gz": TABLE.to_csv,
    "sheet.xlsx": TABLE.to_excel,
    "records.jsonl": lambda path: TABLE.to_json(path, orient="records", lines=True),
}


@pytest.fixture
def issues_path(tmp_path):
    return samples.make_multiclass_case()[0].save(tmp_path)["issues"]


def edit_first_row(path, **cells):
    table = pd.read_csv(path, dtype=str)
    table.loc[0, list(cells)] = list(cells.values())
    table.to_csv(path, index=False)


@pytest.mark.parametrize("name", WRITERS)
def test_file_formats_load_identically(tmp_path, name):
    WRITERS[name](tmp_path / name)
    table = Corrections.load(tmp_path / name, ["crème", "pâté"]).table
    assert dict(zip(table["id"], table["label"], strict=True)) == {"naïve": 0, "007": "drop", "NA": 1}


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(data=st.data(), encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
def test_text_is_decoded_as_written(data, encoding, tmp_path_factory):
    text = "id,label\n1,é " + data.draw(st.text(st.characters(codec=encoding), max_size=20))
    (path := tmp_path_factory.mktemp("text") / "a.csv").write_bytes(text.encode(encoding))
    with open_text(path) as file:
        assert file.read() == text


@pytest.mark.parametrize(
    "text",
    [
        ROWS + "Total,,3,,3,,\n",
        ROWS + HEADER + ROWS,
        ROWS.replace("auto", "Auto.", 1).replace("val", "Val.", 1),
        ROWS.replace("0,val", "0.0,val"),
        ROWS.replace("0,cat,1,dog", "0,cat,Dog.,"),
    ],
)
def test_totals_repeated_headers_and_punctuation_change_nothing(write_file, text):
    assert Corrections.load(write_file(HEADER + text)) == Corrections.load(write_file(HEADER + ROWS, "clean.csv"))


@pytest.mark.parametrize("class_names", [None, samples.CLASS_NAMES])
@pytest.mark.parametrize("edited", ["1,bird", "2,dog", "1,fox", "7,dog"])
def test_edit_to_only_index_or_name_is_refused(write_file, edited, class_names):
    with pytest.raises(InputError, match="row 2"):
        Corrections.load(write_file(HEADER + ROWS.replace("1,dog,auto", f"{edited},auto")), class_names)


def test_edited_name_is_checked_against_dataset_classes(write_file):
    class Pets(list):
        classes = samples.CLASS_NAMES

    dataset = Pets([("x", 0), ("y", 1), ("z", 2)])
    with pytest.raises(InputError, match="row 2: class 2 is 'bird', but the row names it 'fox'"):
        Corrections.load(write_file(HEADER + "0,,0,cat,2,fox,\n")).apply(dataset)
    assert Corrections.load(write_file(HEADER + "0,,0,feline,2,avian,\n")).apply(dataset)[0] == ("x", 2)


def test_renamed_classes_load_with_class_names(write_file):
    path = write_file(HEADER + ROWS + "3,val,0,feline,1,canine,review\n")
    assert Corrections.load(path, samples.CLASS_NAMES).table["label"].tolist() == [1, 2, 0, 1]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"label": "dgo"}, "'dgo' is not a class"),
        ({"label": "3"}, "there is no class 3"),
        ({"label": "accept", "suggested_name": "fox"}, "the row names it 'fox'"),
        ({"given_label": "0", "given_name": "dog"}, "'dog' is class 1, but the row has index 0"),
    ],
)
def test_report_directory_defines_the_classes(issues_path, cells, message):
    edit_first_row(issues_path, **cells)
    with pytest.raises(InputError, match=f"row 2: .*{re.escape(message)}"):
        Corrections.load(issues_path)


def test_report_of_other_classes_is_not_used(issues_path, write_file):
    assert Corrections.load(write_file(HEADER + "0,,0,ant,4,eel,\n")).table["label"].tolist() == [4]


def test_file_without_decisions_warns(issues_path):
    with pytest.warns(LabelNoiseWarning, match="issues.csv has no decisions"):
        assert not len(Corrections.load(issues_path))


def test_label_studio_export_with_hash_names_and_empty_annotations(tmp_path, write_file):
    data, names = samples.make_predictions(), ["#1", "#2", "#3"]
    report = audit(data.probs, data.given_labels, class_names=names)
    with open(report.to_label_studio(tmp_path)["tasks"]) as file:
        tasks = json.load(file)
    others = [{"result": None}, {"result": []}, {"result": [{"type": "relation"}]}]
    export = [task | {"annotations": [*task["predictions"], *others]} for task in tasks]
    corrections = Corrections.load(write_file(json.dumps([*export, tasks[0] | {"annotations": None}]), "a.json"), names)
    assert corrections.table["label"].tolist() == data.true_labels[::8].tolist()
