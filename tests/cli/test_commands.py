"""The cj-lightning command."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from cj_lightning import Corrections
from cj_lightning.cli import main
from cj_lightning.reporting import export
from cj_lightning.reporting.review.page import read_queue
from tests.review import samples
from tests.review.samples import CLASS_NAMES

DATA = samples.make_predictions()
MISLABELED_IDS = list(range(0, 240, 8))
LABEL_NAMES = np.array(CLASS_NAMES)[DATA.given_labels]
TABLE = pd.DataFrame(
    {"id": range(240), "label": LABEL_NAMES, **{f"prob_{n}": DATA.probs[:, k] for k, n in enumerate(CLASS_NAMES)}}
)
CSV = TABLE.to_csv(index=False)


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_command(capsys):
    def run_command(*args, exit_code=0):
        assert main([*map(str, args), "--json"]) == exit_code
        return json.loads(capsys.readouterr().out)

    return run_command


def write_text(text, name="p.csv"):
    Path(name).write_bytes(text.encode())
    return name


def read_issues():
    return pd.read_csv("label_noise/issues.csv", keep_default_na=False).sort_values("id")


def assert_errors_are_flagged():
    assert read_issues()["id"].tolist() == MISLABELED_IDS
    assert read_issues()["suggested_name"].tolist() == [
        CLASS_NAMES[label] for label in DATA.true_labels[MISLABELED_IDS]
    ]


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace(",", "\t"),
        CSV.replace("\n1,", ",,,\n1,"),
        CSV.replace(",", ", "),
        CSV.replace("\n", ",\n"),
        TABLE.to_csv(index=False, sep=";", decimal=","),
        "Model 3, fold 1\n\n" + CSV.replace("\n8,", "\n\n,,,,\n8,"),
        TABLE.rename(columns=lambda name: f" {name.replace('_', ' ').title()} ").to_csv(index=False),
        TABLE.iloc[:, ::-1].assign(fold=1, remark="fine").to_csv(index=False),
        TABLE.rename(columns=lambda name: name.removeprefix("prob_")).assign(fold=1).to_csv(index=False),
        TABLE.assign(label=DATA.given_labels).to_csv(index=False),
        TABLE.drop(columns="id")[::-1].to_csv(),
    ],
    ids=range(13),
)
def test_csv_variants_audit_identically(run_command, text):
    assert run_command("audit", write_text(text))["num_flagged"] == 30
    assert_errors_are_flagged()


def test_arrays_archives_and_parquet(run_command):
    np.save("logits.npy", np.log(DATA.probs).astype(np.float16))
    np.save("labels.npy", DATA.given_labels.astype(np.uint8))
    np.savez("all.npz", probs=DATA.probs, given=LABEL_NAMES, class_names=CLASS_NAMES)
    TABLE.set_index("id")[::-1].to_parquet("wide.parquet")
    pd.DataFrame({"logits": list(np.log(DATA.probs)), "y": LABEL_NAMES}).to_parquet("lists.parquet")
    np.savetxt("savetxt.txt", DATA.given_labels)
    names = ("--class-names", write_text("\n".join(CLASS_NAMES), "names.txt"))
    for args in (
        ["logits.npy", "labels.npy", "--class-names", "cat,dog,bird"],
        ["logits.npy", write_text("\n".join(LABEL_NAMES), "labels.txt"), *names],
        ["logits.npy", write_text(TABLE[["id", "label"]].to_csv(index=False)), *names],
        [write_text(pd.DataFrame(DATA.probs).to_csv(index=False), "bare.csv"), "labels.npy", *names],
        ["logits.npy", "savetxt.txt", *names],
        ["all.npz"],
        ["wide.parquet"],
        ["lists.parquet", *names],
    ):
        run_command("audit", *args)
        assert_errors_are_flagged()


def test_binary_multilabel_and_numeral_classes(run_command):
    data = samples.make_predictions(class_count=2)
    spam = pd.DataFrame({"label": np.array(["ham", "spam"])[data.given_labels], "p_spam": data.probs[:, 1]})
    assert run_command("audit", write_text(spam.to_csv(index=False)))["task"] == "binary"
    assert read_issues()["suggested_name"].tolist() == [
        ["ham", "spam"][label] for label in data.true_labels[MISLABELED_IDS]
    ]

    tags = pd.DataFrame(data.probs[:, 1].reshape(120, 2), columns=["prob_a", "prob_b"])
    tags[["label_a", "label_b"]] = data.given_labels.reshape(120, 2)
    assert run_command("audit", write_text(tags.to_csv(index=False)))["task"] == "multilabel"
    assert set(read_issues()["attribute"]) == {"a"}

    stars = pd.DataFrame(DATA.probs, columns=["p1", "p2", "p3"]).assign(label=DATA.given_labels + 1)
    run_command("audit", write_text(stars.iloc[:, ::-1].to_csv(index=False)))
    assert read_issues()["suggested_name"].tolist() == (DATA.true_labels[MISLABELED_IDS] + 1).tolist()


def test_token_sequences_of_differing_lengths_in_parquet(run_command):
    boundaries = np.cumsum([3, 5] * 30)[:-1]
    columns = {"probs": DATA.probs, "labels": LABEL_NAMES, "tokens": np.arange(240).astype(str)}
    table = {name: [part.tolist() for part in np.split(values, boundaries)] for name, values in columns.items()}
    pd.DataFrame(table).to_parquet("tokens.parquet")
    assert run_command("audit", "tokens.parquet", "--class-names", "cat,dog,bird")["task"] == "token"
    suspects = read_queue("label_noise/review.html")["suspects"]
    assert sorted(int(suspect["text"][1]) for suspect in suspects) == MISLABELED_IDS


def test_repeated_row_counts_once_as_in_audit(run_command):
    table = TABLE.assign(text=TABLE["id"].map("sample {}".format))
    assert run_command("audit", write_text(pd.concat([table[:9], table]).to_csv(index=False)))["num_samples"] == 240
    assert_errors_are_flagged()
    assert all(each["text"][0] == f"sample {each['id']}" for each in read_queue("label_noise/review.html")["suspects"])


def test_ignored_labels_are_skipped(run_command):
    assert run_command("audit", write_text(replace_cell(3, "label", -1)), "--ignore-index", -1)["num_samples"] == 239


def test_internal_value_error_is_a_crash_and_not_bad_input(run_command, monkeypatch):
    monkeypatch.setattr(export, "save_report", lambda *args, **options: int("x"))
    assert "ValueError" in run_command("audit", write_text(CSV), "--fail-above", 0, exit_code=4)["error"]


def replace_cell(row, column, value):
    table = TABLE.astype(object)
    table.loc[row, column] = value
    return table.to_csv(index=False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (replace_cell(3, "label", "dgo"), "row 5: 'dgo' is not a class"),
        (TABLE.assign(label=None).to_csv(), "no row has a label"),
        (replace_cell(3, "prob_dog", "n/a"), "row 5: prob_dog is 'n/a', not a number"),
        (replace_cell(3, "id", 1), "when it recurred in row 5"),
        (CSV[: CSV.rindex(",")], "row 241: prob_bird is empty"),
        (CSV.replace("\n3,", "\n3,x,"), "row 5: 6 cells under 5 columns"),
        (CSV.replace("\n1,", ",,7\n1,"), "row 2: 7 cells under 5 columns"),
        (CSV.replace("\n3,", '\n"3,'), "row 5: unexpected end of data"),
        (CSV.replace("label", "animal"), "no header row with a column label"),
        (CSV.replace("prob_", "out"), "is not a class"),
        (CSV.splitlines()[0], "no rows below its header"),
        (TABLE[["label"]].assign(score=DATA.probs.max(1)).to_csv(), "never below 0.5"),
        (TABLE.assign(y_true=LABEL_NAMES).to_csv(), "any of 'label', 'y_true' could be the given labels"),
        (replace_cell(3, "prob_dog", 7), "row 5 (id 3): its prediction sums to"),
        (TABLE.assign(**TABLE.filter(like="prob") * 100).to_csv(), "pass --from-logits if"),
        (replace_cell(3, "label", -1), "row 5: the label -1 has no scores. Add its column, or pass --ignore-index"),
    ],
    ids=range(16),
)
def test_invalid_table_reports_cause_and_writes_nothing(run_command, text, message):
    assert message in run_command("audit", write_text(text), exit_code=2)["error"]
    assert not Path("label_noise").exists()


def test_invalid_arrays_report_cause_and_write_nothing(run_command):
    np.save("p.npy", DATA.probs)
    np.save("short.npy", DATA.given_labels[:-1])
    np.save("objects.npy", LABEL_NAMES.astype(object))
    np.savez("all.npz", probs=DATA.probs, labels=DATA.given_labels)
    for name in ("p.npy", "all.npz"):
        Path(f"cut-{name}").write_bytes(Path(name).read_bytes()[:-100])
    shuffled = write_text(TABLE[["id", "label"]][::-1].to_csv(index=False), "labels.csv")
    for args, message in {
        ("p.npy", "short.npy"): "p.npy has 240 rows, but short.npy has 239",
        ("p.npy", "objects.npy"): "never unpickled",
        ("p.npy",): "p.npy: found no labels",
        ("cut-p.npy", "short.npy"): "cut-p.npy: the file is truncated",
        ("cut-all.npz",): "cut-all.npz: the file is truncated",
        ("all.npz", "--scores", "x"): "there is no 'x' among 'probs', 'labels'",
        ("all.npz", "--budget", -1): "--budget must be",
        ("all.npz", "--class-names", "a,b"): "--class-names has 2 names",
        ("all.npz", "-o", "unknown://report"): "Protocol not known",
        ("p.npy", write_text("", "empty.txt")): "empty.txt: the file is empty",
        ("model.pt",): "never opened",
        ("absent.npy",): "No such file: absent.npy",
        (write_text(CSV), shuffled): "row 2: the id is '239', but p.csv has '0'",
    }.items():
        assert message in run_command("audit", *args, exit_code=2)["error"]
    assert not Path("label_noise").exists()


def test_fail_above_sets_exit_code(run_command):
    assert run_command("audit", write_text(CSV), "--fail-above", "20%")["passed"]
    assert run_command("audit", "p.csv", "--fail-above", "0.05", exit_code=1)["noise_rate"] == pytest.approx(
        0.125, abs=0.02
    )
    shuffled = TABLE.assign(label=np.random.default_rng(1).permutation(LABEL_NAMES))
    assert not run_command("audit", write_text(shuffled.to_csv(index=False)), "--fail-above", "0.9", exit_code=3)[
        "passed"
    ]


def test_previews_export_import_and_second_round(run_command):
    Image.new("RGB", (9, 9), "red").save("pet.png")
    run_command("audit", write_text(TABLE.assign(image="pet.png").to_csv(index=False)), "--budget", 10)
    suspects = read_queue("label_noise/review.html")["suspects"]
    tasks = json.loads(Path(run_command("export", "label_noise")["files"]["tasks"]).read_text())
    assert [task["data"]["image"] for task in tasks] == [suspect["image"] for suspect in suspects]

    answered = [{"data": task["data"], "annotations": task["predictions"]} for task in tasks]
    assert (
        run_command("import", write_text(json.dumps(answered), "export.json"), "--report", "label_noise")["change"]
        == 10
    )
    decided = set(Corrections.load("corrections.csv").table["id"].astype(int))
    run_command("audit", "p.csv", "--corrections", "corrections.csv", "--budget", 20)
    assert set(read_issues()["id"]) == set(MISLABELED_IDS) - decided


def test_text_output_contains_summary_and_selected_fields(capsys):
    main(["audit", write_text(CSV)])
    printed = capsys.readouterr()
    assert "30 flagged" in printed.out and "label_noise/review.html" in printed.out
    assert "labels from p.csv['label']" in printed.err


def test_help_does_not_import_torch_numpy_or_pandas():
    script = "from cj_lightning.cli import main; main(['audit', '--help'])"
    result = subprocess.run([sys.executable, "-X", "importtime", "-c", script], capture_output=True, text=True)
    assert "--fail-above" in result.stdout
    assert not {"torch", "numpy", "pandas"} & set(result.stderr.split())
