"""`cj-lightning apply` on image directories and tables."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
lazy from torchvision.datasets import ImageFolder

from cj_lightning import Corrections
from cj_lightning.cli import main
from cj_lightning.cli.corrected_copies import image_directory
from tests.corrections.datasets import (
    CLASS_NAMES,
    Sample,
    audit_dataset,
    create_table,
    read_samples,
    review_rows,
    write_images,
)
from tests.review.samples import make_predictions

SAMPLES = [Sample(content, content // 10, f"{content % 10}.png") for content in range(30)]
APPLY = ["apply", "corrections.csv", "images", "--output", "output"]


@pytest.fixture(autouse=True)
def _enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def corrections():
    dataset = ImageFolder(write_images(SAMPLES, "images"))
    Path("images/README.txt").write_text("not a sample")
    return review_rows(audit_dataset(dataset), {0: 1, 10: 2, 20: 1, 5: "drop", 6: 0}, "corrections.csv")


def read_tree(root="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(root).rglob("*")}


@pytest.mark.parametrize("options", [[], ["--link", "hard"], ["--link", "symbolic"]])
def test_directory_copy_moves_renames_and_drops_files(corrections, options, capsys):
    before = read_tree("images")
    assert main([*APPLY, *options]) == 0
    assert "30 samples: 3 changed, 1 dropped" in capsys.readouterr().out
    expected = sorted(read_samples(corrections.apply(ImageFolder("images"))))
    assert sorted(read_samples(ImageFolder("output"))) == expected
    assert sorted(path.name for path in Path("output/cat").glob("0*")) == ["0.png", "0~2.png"]
    assert Path("output/README.txt").exists()
    assert read_tree("images") == before
    assert sorted(read_samples(corrections.apply(ImageFolder("output")))) == expected


def test_dry_run_writes_nothing(corrections, capsys):
    before = read_tree()
    assert main([*APPLY, "--dry-run", "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["changed"], summary["pairs"][0]) == (3, {"given": "bird", "label": "cat", "count": 1})
    assert read_tree() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["corrections.csv", "images", "-o", "images"], "never overwritten"),
        (["corrections.csv", "images", "-o", "images/cat/output"], "never modified"),
        (["corrections.csv", "absent", "-o", "output"], "No such file"),
        (["corrections.csv", ".", "-o", "../output"], "is not a subdirectory"),
        (["name.csv", "images", "-o", "output"], "'../escaped' is not a subdirectory"),
        (["index.csv", "images", "-o", "output"], "there is no class 7"),
    ],
)
def test_invalid_arguments_write_nothing(corrections, capsys, arguments, message):
    Path("name.csv").write_text("id,label,label_name\n0,1,../escaped\n")
    Path("index.csv").write_text("id,label\n0,7\n")
    before = read_tree()
    assert main(["apply", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert read_tree() == before


def test_failed_write_leaves_no_output(corrections, monkeypatch):
    def copy_until_full(source, target):
        shutil.copy(source, target)
        if "dog" in source:
            raise OSError("No space left on device")

    monkeypatch.setitem(image_directory._FILE_WRITERS, None, copy_until_full)
    before = read_tree()
    assert main(APPLY) == 2
    assert read_tree() == before


@pytest.mark.filterwarnings("default::cj_lightning.LabelNoiseWarning")
def test_deleted_file_needs_on_missing(corrections, capsys):
    Path("images/bird/0.png").unlink()
    assert main(APPLY) == 2
    assert "--on-missing skip" in capsys.readouterr().err
    assert main([*APPLY, "--on-missing", "skip"]) == 0
    assert "1 decisions skipped" in capsys.readouterr().out


def test_csv_copy_changes_only_decided_rows():
    review_rows(audit_dataset(create_table(SAMPLES)), {1: 2, 2: "drop"}, "corrections.csv")
    rows = ['message 1;bird;"café;\nnext line"', "message 2;bird;007", "", "new message;cat; =1+1"]
    lines = ["Exported on Monday", "text;Label;note", *rows, ""]
    Path("data.csv").write_bytes("\r\n".join(lines).encode("cp1252"))
    assert main(["apply", "corrections.csv", "data.csv", "-o", "output.csv"]) == 0
    expected = [*lines[:2], rows[0].replace("bird", "dog"), *lines[4:]]
    assert Path("output.csv").read_bytes() == "\r\n".join(expected).encode("cp1252")


@pytest.mark.parametrize("name", ["data.csv.gz", "data.parquet", "data.jsonl", "data.xlsx"])
@pytest.mark.parametrize("labels", [CLASS_NAMES, [0, 1, 2]])
def test_table_copy_keeps_format_and_dtypes(name, labels):
    review_rows(audit_dataset(create_table(SAMPLES)), {1: 2, 2: "drop"}, "corrections.csv")
    table = create_table(SAMPLES).assign(label=np.repeat(labels, 10), size=np.arange(30) / 4)[::-1]
    reader, writer, options = {
        ".gz": (pd.read_csv, table.to_csv, {}),
        ".parquet": (pd.read_parquet, table.to_parquet, {}),
        ".jsonl": (lambda path: pd.read_json(path, lines=True), table.to_json, {"orient": "records", "lines": True}),
        ".xlsx": (pd.read_excel, table.to_excel, {}),
    }[Path(name).suffix]
    writer(name, index=False, **options)
    assert main(["apply", "corrections.csv", name, "-o", f"new-{name}"]) == 0
    table.loc[1, "label"] = labels[2]
    pd.testing.assert_frame_equal(reader(f"new-{name}"), table.drop(2).reset_index(drop=True))


def audit_sorted_table(**columns):
    """Audits a class-sorted table, and accepts every suggestion. Returns the data, with the column `expected`."""
    probs, given_labels, true_labels = make_predictions()
    scores = pd.DataFrame(probs, columns=[f"prob_{name}" for name in CLASS_NAMES])
    table = scores.assign(label=np.take(CLASS_NAMES, given_labels), expected=np.take(CLASS_NAMES, true_labels))
    table = table.sort_values("label").assign(**columns)
    table.drop(columns="expected").to_csv("predictions.csv", index=False)
    assert main(["audit", "predictions.csv"]) == 0
    pd.read_csv("label_noise/issues.csv").assign(label="accept").to_csv("corrections.csv", index=False)
    return table.drop(columns=list(scores)).reset_index(drop=True)


@pytest.mark.filterwarnings("ignore:The previews of")
@pytest.mark.parametrize("column", ["id", "text", "path", None])
def test_decisions_from_audit_command_follow_rows_or_are_refused(column):
    values = {
        "id": range(240),
        "text": [f"message {i}" for i in range(240)],
        "path": [f"a/{i}.png" for i in range(240)],
    }
    table = audit_sorted_table(**{column: values[column]} if column else {})
    table.drop(table.index[table["label"] == table["expected"]][0]).to_csv("changed.csv", index=False)
    table.to_csv("unchanged.csv", index=False)
    for name in ("unchanged.csv", "changed.csv"):
        is_refused = column is None and name == "changed.csv"
        assert main(["apply", "corrections.csv", name, "-o", f"new-{name}"]) == 2 * is_refused
        assert is_refused or pd.read_csv(f"new-{name}").eval("label == expected").all()
    assert (column in pd.read_csv("label_noise/issues.csv")) == bool(column)


@pytest.mark.filterwarnings("default::cj_lightning.LabelNoiseWarning")
def test_audit_warns_if_corrections_match_nothing(capsys):
    audit_sorted_table()
    Path("other.csv").write_text("id,label\nimg_001,keep\n")
    assert main(["audit", "predictions.csv", "--corrections", "other.csv"]) == 0
    assert "other.csv, row 2" in capsys.readouterr().err


def test_multilabel_table_has_column_per_label():
    Path("corrections.csv").write_text("id,position,attribute,given_label,label\n1,1,dog,0,1\n")
    Path("data.csv").write_text("text,label_cat,label_dog\na,1,0\nb,1,0\n")
    assert main(["apply", "corrections.csv", "data.csv", "-o", "output.csv"]) == 0
    assert Path("output.csv").read_text() == "text,label_cat,label_dog\na,1,0\nb,1,1\n"
    with pytest.raises(ValueError, match="lists of classes"):
        Corrections.load("corrections.csv").apply(pd.DataFrame({"labels": [[0], [1, 0]]}))
