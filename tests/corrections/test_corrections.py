"""Reading, merging and saving decisions."""

import re

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cj_lightning import Corrections, LabelNoiseWarning, audit
from cj_lightning.corrections.merging import DecisionConflictError
from cj_lightning.reporting import export
from cj_lightning.utilities.exceptions import InputError
from tests.review import samples
from tests.review.samples import CLASS_NAMES, SPECIAL_CLASS_NAMES, get_labels

CANONICAL_CSV = "id,label\n1,dog\n2,drop\n10,0\n"
HEADER = "id,given_label,label\n"


def get_labels_by_id(corrections):
    return dict(zip(corrections.table["id"].astype(str), corrections.table["label"], strict=True))


@pytest.mark.parametrize(
    "text",
    [
        CANONICAL_CSV,
        CANONICAL_CSV.replace(",", ";"),
        CANONICAL_CSV.replace(",", "\t"),
        CANONICAL_CSV.replace(",", ", "),
        CANONICAL_CSV.replace("\n", "\r\n"),
        CANONICAL_CSV.replace("\n", "\r"),
        CANONICAL_CSV.replace("\n", ",\n"),
        "id,label\n1,dog,,,\n2,drop,,,\n10,0,,,\n",
        CANONICAL_CSV.upper(),
        CANONICAL_CSV.strip(),
        "\ufeff" + CANONICAL_CSV,
        "sep=;\n" + CANONICAL_CSV.replace(",", ";"),
        "Round 2, checked\n\n" + CANONICAL_CSV,
        " Label , ID ,Remark\n dog ,1,\n,,\n\ndrop,2,\n0.0,10,\n,11,undecided\n",
    ],
)
def test_csv_variants_load_identically(write_file, text):
    assert get_labels_by_id(Corrections.load(write_file(text), CLASS_NAMES)) == {"1": 1, "2": "drop", "10": 0}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,label\n1,dog\n2,dgo\n", "row 3: 'dgo' is not a class. The nearest is 'dog'"),
        ("id,label\n1,3\n", "row 2: there is no class 3"),
        ("id,label\n1,-1\n", "row 2: there is no class -1"),
        ("id,label\n,dog\n", "row 2: the id is empty"),
        ("id,class\n1,dog\n", "no header row with the columns id and label. It begins with 'id,class'"),
        ("", "It is empty"),
        ("id,label,Label\n1,dog,cat\n", "two columns are named 'label'"),
        (HEADER + "1,0,1\n2,0", "row 3: 2 cells under 3 columns"),
        ("id,label\n1,dog,cat\n", "row 2: 3 cells under 2 columns"),
        ('id,label\n1,dog\n2,"do', "row 3: unexpected end of data"),
        ('id,label,note\n1,dog,"a\n2,cat,"b"\n', "row 2: ',' expected after"),
        ("id,label,label_name\n1,2,dog\n", "row 2: 'dog' is class 1, but the row has index 2"),
        ("id,position,label\n1,first,dog\n", "row 2: the position is 'first'"),
        ("id,label\n1,accept\n", "row 2: accept requires a suggested_label"),
        (b"id,label\n1,\x81\n", "CSV UTF-8"),
        ("id,label,label_name\n1,2,fox\n", "row 2: class 2 is 'bird', but the row names it 'fox'"),
        ("id,label,decision\n1,dog,\n2,,Drop\n", "row 3: decision is 'Drop', but label is empty"),
        ("id,label,label_name,source\n1,2,bird,atuo\n", "row 2: the source is 'atuo'"),
    ],
)
def test_invalid_file_raises_with_cause(write_file, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Corrections.load(write_file(content), CLASS_NAMES)


def test_class_names_resembling_numbers_formulas_or_keywords(write_file):
    text = "id,label\n0,NA\n1,None\n2,007\n3,'=SUM(A1)\n4,=SUM(A1)\n5,drop\n6,1\n"
    assert list(get_labels_by_id(Corrections.load(write_file(text), SPECIAL_CLASS_NAMES)).values()) == [
        0,
        1,
        2,
        3,
        3,
        7,
        1,
    ]


def test_ambiguous_numeral_raises(write_file):
    stars = ["1", "2", "3", "4", "5"]
    assert get_labels_by_id(Corrections.load(write_file("id,label\n0,3\n1,#3\n"), stars)) == {"0": 2, "1": 3}
    with pytest.raises(InputError, match="row 2: '3' could be a class name or a class index"):
        Corrections.load(write_file("id,label,given_label,given_name\n0,3,0,1\n"))
    assert get_labels_by_id(Corrections.load(write_file("id,label_name,given_label\n0,3,1\n"), stars)) == {"0": 2}


def test_edited_issues_file_loads_without_class_names(tmp_path):
    report, dataset, true = samples.make_multiclass_case()
    path = export.write_issues(report, tmp_path)
    table = pd.read_csv(path, dtype=str, keep_default_na=False)
    table["label"] = ["Accept", table["suggested_name"][1].upper(), table["suggested_label"][2], "keep"] + [""] * 26
    table.to_csv(path, sep=";", index=False)
    corrections = Corrections.load(path)
    expected = get_labels(dataset)
    for row in report.issues["id"][:3]:
        expected[row] = true[row]
    assert get_labels(corrections.apply(dataset)) == expected
    assert corrections.summary() == {"change": 3, "keep": 1, "drop": 0, "relabel": 0, "auto": 0}
    with pytest.raises(InputError, match="list of suspects"):
        corrections.save(path)


def test_rounds_merge_in_any_order(write_file, tmp_path):
    first = write_file(HEADER + "0,0,1\n1,0,1\n2,0,0\n", "first.csv")
    second = write_file(HEADER + "0,1,2\n1,1,drop\n3,0,2\n", "second.csv")
    merged = Corrections.load([first, second])
    assert get_labels_by_id(merged) == {"0": 2, "1": "drop", "2": 0, "3": 2}
    assert merged == Corrections.load([second, first, second])
    assert get_labels(merged.apply([("x", 0)] * 5)) == [2, 0, 2, 0]
    Corrections.load(second).save(first)
    assert Corrections.load(first) == merged


def test_conflict_reports_both_rows_and_writes_nothing(write_file):
    first, second = write_file(HEADER + "0,0,1\n1,0,1\n", "first.csv"), write_file(HEADER + "1,0,2\n", "second.csv")
    before = first.read_bytes()
    with pytest.raises(InputError, match=r"id '1' is '1' in \S+first.csv, row 3 but '2' in \S+second.csv, row 2"):
        Corrections.load(second).save(first)
    assert first.read_bytes() == before
    with pytest.raises(DecisionConflictError, match=r"row 2 but drop in \S+, row 3"):
        Corrections.load(write_file("id,label\n5,1\n5,drop\n"))
    for policy, expected in {"later": {"0": 1, "1": 2}, "skip": {"0": 1}}.items():
        with pytest.warns(LabelNoiseWarning, match="Decisions conflict"):
            assert get_labels_by_id(Corrections.load([first, second], on_conflict=policy)) == expected


def test_save_preserves_extra_columns(write_file):
    path = write_file("id,label,Reviewer Note\n2,1,=blurry\n")
    Corrections.load(write_file("id,label\n1,0\n", "new.csv")).save(path)
    assert pd.read_csv(path, keep_default_na=False)["reviewer_note"].tolist() == ["", "'=blurry"]


def test_save_preserves_undecided_rows_and_custom_source_column(write_file):
    new = Corrections.load(write_file("id,label,source\n1,0,web\n", "new.csv"))
    assert new.table[["source", "own_source"]].to_numpy().tolist() == [["review", "web"]]
    with pytest.raises(InputError, match="undecided rows"):
        new.save(write_file("id,label,note\n2,,ask again\n"))


def test_parquet_loads_but_is_never_overwritten(tmp_path):
    path = tmp_path / "corrections.parquet"
    pd.DataFrame({"ID": [1, 2, 3], "Label": [1, 0, None]}).to_parquet(path)
    corrections = Corrections.load(path)
    assert get_labels_by_id(corrections) == {"1": 1, "2": 0}
    with pytest.raises(InputError, match="saved as uncompressed CSV"):
        corrections.save(path)


@pytest.mark.parametrize("sample_id", ["1.000", '"1,000"', "1.2E+03"])
def test_ambiguous_numeric_id_raises(write_file, sample_id):
    with pytest.raises(InputError, match=r"row 2: id .* is not in the dataset"):
        Corrections.load(write_file(f"id,label\n{sample_id},1\n")).apply([("x", 0)] * 2000)


def test_reviewer_decision_overrides_accepted_suggestion(write_file, tmp_path):
    report, dataset, true = samples.make_multiclass_case()
    auto = Corrections.accept_suggestions(report, min_probability=0.5)
    assert get_labels(auto.apply(dataset)) == true.tolist()
    auto.save(tmp_path / "auto.csv")
    assert Corrections.load(tmp_path / "auto.csv").summary()["auto"] == 30
    assert auto.reviewed(report).empty
    manual = Corrections.load(write_file("id,label\n8,keep\n"))
    for merged in (auto.merge(manual), manual.merge(auto)):
        assert merged.summary() == {"change": 29, "keep": 1, "drop": 0, "relabel": 0, "auto": 29}


def test_reviewed_skips_mismatched_decisions(write_file):
    data = samples.make_predictions()
    report = audit(data.probs, data.given_labels)
    label, other = data.given_labels, (data.given_labels + 1) % 3
    rows = f"0,{label[0]},keep\n8,{other[8]},{label[8]}\n16,{other[16]},drop\n999,0,1\nx,0,1\n"
    reviewed = Corrections.load(write_file(HEADER + rows)).reviewed(report)
    assert reviewed["id"].tolist() == [0, 8]
    assert not {0, 8} & set(audit(data.probs, data.given_labels, reviewed=reviewed).issues["id"])
    assert Corrections().reviewed(report).empty


SHORT_TEXTS = st.text(
    st.characters(exclude_categories=["Cs"], exclude_characters="\0") | st.sampled_from("='\";, 07\n"),
    min_size=1,
    max_size=6,
)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    ids=st.lists(SHORT_TEXTS, min_size=48, max_size=48, unique=True),
    names=st.lists(SHORT_TEXTS, min_size=2, max_size=2, unique=True),
)
def test_ids_and_class_names_round_trip(ids, names, tmp_path_factory):
    data = samples.make_predictions(48, 2)
    report = audit(data.probs, data.given_labels, ids, names, budget=6)
    path = tmp_path_factory.mktemp("round") / "corrections.csv"
    Corrections.accept_suggestions(report, min_probability=0).save(path)
    dataset = [("x", int(label)) for label in data.given_labels]
    assert get_labels(Corrections.load(path, names).apply(dataset, ids=ids)) == data.true_labels.tolist()


def test_load_directory_reads_only_decision_files(tmp_path):
    with pytest.raises(InputError, match="no corrections"):
        Corrections.load(tmp_path)
    names = ["corrections-train (1).csv", "val/1/issues-2.csv", "predictions.csv", "val/earlier-1/issues.csv"]
    for index, name in enumerate(names):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"id,label\n{index},drop\n")
    (tmp_path / "val/issues.csv").write_text("id,label\n9,\n")  # unedited
    assert Corrections.load(tmp_path).table["id"].astype(int).tolist() == [0, 1]
