"""Prediction tables in the formats and layouts that users save."""

import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cj_lightning.cli import main
from tests.review import samples

CLASS_NAMES = np.array(["café", "dog", "größe"])
DATA, BINARY = samples.make_predictions(), samples.make_predictions(class_count=2)
MISLABELED_IDS = list(range(0, 240, 8))
TABLE = pd.DataFrame(DATA.probs, columns=CLASS_NAMES).add_prefix("prob_").assign(label=CLASS_NAMES[DATA.given_labels])
LOGITS = np.log(DATA.probs) + np.linspace(0, 5, 240)[:, None]
PREDICTED = DATA.probs.argmax(1)


@pytest.fixture
def run_audit(tmp_path, monkeypatch, capsys):
    """A function that audits a path or a table, and returns the issues by id, or the error message."""
    monkeypatch.chdir(tmp_path)

    def run_audit(table, *options):
        if not isinstance(path := table, str):
            pd.DataFrame(table).to_csv(path := "p.csv", index=False)
        exit_code = main(["audit", path, *options, "--json"])
        result = json.loads(capsys.readouterr().out)
        assert exit_code in (0, 2)
        if exit_code:
            return result["error"]
        return pd.read_csv(result["files"]["issues"], dtype={"suggested_name": str}).sort_values(["id"])

    return run_audit


def assert_issues(issues, class_names, true_labels=DATA.true_labels, ids=MISLABELED_IDS):
    assert not isinstance(issues, str), issues
    assert issues["id"].tolist() == ids
    assert issues["suggested_name"].tolist() == [str(class_names[label]) for label in true_labels[ids]]


def name_columns(values, names):
    return dict(zip(names, values.T, strict=True))


def write_workbook(path):
    with pd.ExcelWriter(path) as writer:
        pd.DataFrame({"notes": ["model 3"]}).to_excel(writer, sheet_name="About")
        TABLE.to_excel(writer, sheet_name="Scores", startrow=2)


WRITERS = {
    "windows.csv": lambda path: TABLE.to_csv(path, encoding="cp1252", sep=";", decimal=","),
    "unicode.tsv": lambda path: TABLE.to_csv(path, encoding="utf-16", sep="\t"),
    "compressed.CSV.gz": lambda path: TABLE.to_csv(path, compression="gzip"),
    "resaved.csv": lambda path: TABLE[::-1].reset_index(names="Unnamed: 0").to_csv(path, index=False),
    "concatenated.csv": lambda path: Path(path).write_text(TABLE[:99].to_csv() + TABLE[99:].to_csv(), "utf-8"),
    "percent.csv": lambda path: TABLE.assign(prob_dog=TABLE["prob_dog"].map("{:.1%}".format)).to_csv(path),
    "sheets.xlsx": write_workbook,
    "records.jsonl": lambda path: TABLE.to_json(path, orient="records", lines=True),
    "mappings.jsonl": lambda path: (
        TABLE[["label"]]
        .assign(probs=pd.DataFrame(DATA.probs, columns=CLASS_NAMES).to_dict("records"))
        .to_json(path, orient="records", lines=True)
    ),
    "binary-column.parquet": lambda path: (
        TABLE.rename(columns=lambda name: name.removeprefix("prob_")).assign(raw=b"\xff").to_parquet(path)
    ),
    "row-groups.parquet": lambda path: TABLE[::-1].to_parquet(path, row_group_size=50),
    "shuffled.parquet": lambda path: TABLE.sample(frac=1, random_state=0).to_parquet(path),
}


@pytest.mark.parametrize("path", WRITERS)
def test_file_formats_audit_identically(run_audit, path):
    WRITERS[path](path)
    assert_issues(run_audit(path), CLASS_NAMES)


@pytest.mark.parametrize("name", ["p.csv.gz", "p.xlsx", "p.jsonl", "p.parquet"])
def test_truncated_file_is_refused(run_audit, name):
    {
        "p.csv.gz": lambda path: Path(path).write_bytes(gzip.compress(TABLE.to_csv().encode())),
        "p.xlsx": TABLE.to_excel,
        "p.jsonl": WRITERS["records.jsonl"],
        "p.parquet": TABLE.to_parquet,
    }[name](name)
    Path(name).write_bytes(Path(name).read_bytes()[:-50])
    assert f"{name}: the file is truncated" in run_audit(name)


def test_workbook_with_two_tables_is_refused(run_audit):
    with pd.ExcelWriter("p.xlsx") as writer:
        for name in ("train", "test"):
            TABLE.head().to_excel(writer, sheet_name=name)
    assert "['train', 'test'] each have a table" in run_audit("p.xlsx")


@pytest.mark.parametrize("format_list", [np.ndarray.tolist, str])
def test_scores_as_list_text(run_audit, format_list):
    table = {"logits": list(map(format_list, LOGITS)), "gold": DATA.given_labels}
    assert_issues(run_audit(table), range(3))


@pytest.mark.parametrize("names", [CLASS_NAMES, range(3)])
@pytest.mark.parametrize(("prefix", "scores"), [("pred_", DATA.probs), ("logit_", LOGITS), ("", DATA.probs)])
@pytest.mark.parametrize("has_named_labels", [False, True])
def test_predicted_class_and_summary_columns_are_not_classes(run_audit, names, prefix, scores, has_named_labels):
    summaries = {"label_id": PREDICTED, "max": scores.max(1), "winner": scores.max(1), "entropy": scores.std(1)}
    columns = {"winning_class": np.take(names, PREDICTED), **summaries, **name_columns(scores, names)}
    table = pd.DataFrame(columns).add_prefix(prefix)
    labels = np.take(names, DATA.given_labels) if has_named_labels else DATA.given_labels
    assert_issues(run_audit(table.assign(Actual=labels)), names)


@pytest.mark.parametrize("scores", [DATA.probs, LOGITS])
@pytest.mark.parametrize("has_named_labels", [False, True])
def test_classes_named_like_summaries_are_kept(run_audit, scores, has_named_labels):
    names = ["date", "name", "total"]
    labels = np.take(names, DATA.given_labels) if has_named_labels else DATA.given_labels
    assert_issues(run_audit({"label": labels, **name_columns(scores, [f"score_{name}" for name in names])}), names)


@pytest.mark.parametrize("template", ["{}_prob", ".pred_{}", "Class {}", "P({})"])
def test_other_affixes_of_score_columns(run_audit, template):
    columns = name_columns(DATA.probs, map(template.format, CLASS_NAMES))
    assert_issues(run_audit({"truth": TABLE["label"], **columns}), CLASS_NAMES)


def test_predicted_classes_are_not_scores_or_labels(run_audit):
    predicted, labels = BINARY.probs.argmax(1), BINARY.given_labels
    table = {"label": labels, "pred": predicted, "confidence": BINARY.probs.max(1)}
    assert "predicted classes are not scores" in run_audit(table)
    assert "these are predicted classes" in run_audit(table, "--scores", "pred")
    assert_issues(run_audit(table | {"prob_1": BINARY.probs[:, 1]}), range(2), BINARY.true_labels)
    assert "Pass --label actual" in run_audit({"label": predicted, "actual": labels, "prob": BINARY.probs[:, 1]})


def test_binary_columns_with_conventional_names(run_audit):
    labels, (negative, positive) = BINARY.given_labels, BINARY.probs.T
    table = {"Actual": np.take(["No", "Yes"], labels), "Predicted": "No", "Probability_Positive": positive}
    assert_issues(run_audit(table), ["No", "Yes"], BINARY.true_labels)
    table = {"Actual": labels == 1, "True": positive, "False": negative}
    assert_issues(run_audit(table), [False, True], BINARY.true_labels)


def test_unknown_summary_that_exceeds_every_score_is_not_a_class(run_audit):
    columns = {"logit_lse": np.log(np.exp(LOGITS).sum(1)), **name_columns(LOGITS, np.char.add("logit_", CLASS_NAMES))}
    assert_issues(run_audit({"label": TABLE["label"], **columns}), CLASS_NAMES)


def test_class_codes(run_audit):
    codes = np.array([2, 10, 30])
    table = {"label": codes[DATA.given_labels]}
    assert_issues(run_audit(table | name_columns(DATA.probs[:, [1, 0, 2]], ["p10", "p2", "p30"])), codes)
    assert_issues(run_audit("p.csv", "--ignore-index", "0"), codes)  # a code, not the index of class 2
    table |= name_columns(DATA.probs, ["p_a", "p_b", "p_c"])
    assert "list the class codes with --class-names" in run_audit(table)
    assert_issues(run_audit(table, "--class-names", "2,10,30"), codes)

    table = {"label": BINARY.given_labels + 1, "prob": BINARY.probs[:, 1]}
    assert "pass --class-names 1,2" in run_audit(table)
    assert_issues(run_audit(table, "--class-names", "1,2"), [1, 2], BINARY.true_labels)
    assert_issues(run_audit({"label": table["label"], "prob_2": table["prob"]}), [1, 2], BINARY.true_labels)


@pytest.mark.parametrize("missing_label", [None, "NA"])
def test_unlabeled_rows_keep_row_indices_as_ids(run_audit, missing_label):
    table = TABLE.assign(label=TABLE["label"].mask(TABLE.index % 16 == 0, missing_label))
    table.loc[0, "prob_dog"] = None
    assert_issues(run_audit(table), CLASS_NAMES, ids=MISLABELED_IDS[1::2])
    TABLE.drop(columns="label").to_csv("scores.csv")
    assert_issues(run_audit("scores.csv", "p.csv"), CLASS_NAMES, ids=MISLABELED_IDS[1::2])


@pytest.mark.parametrize("ids", [np.arange(240), np.char.add("a", np.arange(240).astype(str))])
def test_total_rows_are_not_samples(run_audit, ids):
    table = pd.DataFrame(LOGITS, ids).add_prefix("logit_").assign(label=DATA.given_labels)
    totals = table.agg(["sum", "mean"]).round(3).set_axis(["Total:", "Average"])
    issues = run_audit(pd.concat([table.astype(object), totals]).reset_index(names="id"))
    assert issues["id"].tolist() == sorted(ids[MISLABELED_IDS])


def test_sample_named_total_is_kept(run_audit):
    assert (
        "total" in run_audit(TABLE.assign(id=["total", *map("word {}".format, range(239))]).iloc[:, ::-1])["id"].values
    )


@pytest.mark.parametrize("format_classes", [str, ";".join, " ".join, ", ".join, "indices", "jsonl", "parquet"])
def test_multilabel_lists(run_audit, format_classes):
    data = samples.make_predictions(600, class_count=2, error_interval=13)
    targets, table = data.given_labels.reshape(200, 3), pd.DataFrame(data.probs[:, 1].reshape(200, 3))
    table = table.set_axis(CLASS_NAMES, axis=1).add_prefix("prob_")
    table["labels"] = [CLASS_NAMES[row == 1].tolist() for row in targets]
    if format_classes == "jsonl":
        table.to_json(table := "p.jsonl", orient="records", lines=True)
    elif format_classes == "parquet":
        table.to_parquet(table := "p.parquet")
    elif format_classes == "indices":
        table["labels"] = [np.flatnonzero(row).tolist() for row in targets]
    else:
        table["labels"] = table["labels"].map(format_classes)
    issues = run_audit(table)
    assert (3 * issues["id"] + issues["position"]).tolist() == list(range(0, 600, 13))


def test_one_cell_with_two_classes_is_not_multilabel(run_audit):
    table = TABLE.copy()
    table.loc[3, "label"] = "dog;café"
    assert "row 5: 'dog;café' is not a class" in run_audit(table)
