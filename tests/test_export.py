"""Report directories, atomic writes and the CSV writer."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cj_lightning import Corrections, audit
from cj_lightning.reporting import export
from cj_lightning.reporting.review import page
from cj_lightning.utilities import filesystem
from cj_lightning.utilities.csv_format import encode_csv, escape_cell, unescape_cell
from tests.review import samples

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"


def test_edited_file_is_not_overwritten(tmp_path):
    data = samples.make_predictions()
    reports = [audit(data.probs, data.given_labels, budget=budget) for budget in (3, 4, 5, 6)]
    export.write_issues(reports[0], tmp_path)
    path = Path(export.write_issues(reports[1], tmp_path))
    assert (path.name, len(pd.read_csv(path))) == ("issues.csv", 4)
    edited = path.read_text().replace(",,", ",drop,", 1)
    path.write_text(edited)
    assert {Path(export.write_issues(report, tmp_path)).name for report in reports[2:]} == {"issues-2.csv"}
    assert path.read_text() == edited
    assert len(pd.read_csv(tmp_path / "issues-2.csv")) == 6


def test_killed_write_keeps_old_content_and_next_write_removes_temporary_file(tmp_path):
    path = tmp_path / "issues [1].csv"
    filesystem.write_atomic(path, b"old")
    script = (
        "import os, sys; from cj_lightning.utilities.filesystem import write_atomic;"
        "os.fsync = lambda _: os.kill(os.getpid(), 9); write_atomic(sys.argv[1], b'new')"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -9
    assert path.read_bytes() == b"old" and len(list(tmp_path.iterdir())) == 2
    filesystem.write_atomic(path, b"newer")
    assert list(tmp_path.iterdir()) == [path]


def test_report_saves_to_url_with_exact_matrix(tmp_path):
    report, dataset, _ = samples.make_multiclass_case()
    paths = export.save_report(report, f"memory://{tmp_path.name}/val", dataset)
    cells = pd.read_csv(paths["matrix"])
    matrix = np.zeros((3, 3))
    matrix[cells["given_label"], cells["true_label"]] = cells["calibrated"]
    np.testing.assert_allclose(matrix, report.calibrated, rtol=1e-10)
    assert json.loads(filesystem.read_bytes(paths["summary"]))["num_flagged"] == 30
    assert pd.read_csv(paths["issues"])["id"].tolist() == report.issues["id"].tolist()


@pytest.mark.parametrize("text", ["=1+1", "+a", "-a", "@a", "\ta", "007", "1e5", "1-2", "1" * 16, "'=a", "a "])
def test_text_that_spreadsheets_convert_is_escaped(text):
    assert escape_cell(text) == f"'{text}" and unescape_cell(escape_cell(text)) == text


@pytest.mark.parametrize("text", ["0", "-5", "12", "NA", "a=b", "'tis", "7.jpg"])
def test_plain_text_is_not_escaped(text):
    assert escape_cell(text) == unescape_cell(text) == text


def test_csv_quotes_every_separator_and_escapes_long_integers():
    table = pd.DataFrame({"id": [1, 10**15, -3], "=name": ["a;b", "c\td", None], "score": [1 / 3, np.nan, 1e-9]})
    assert encode_csv(table) == b"""id,'=name,score\n1,"a;b",0.333333\n'1000000000000000,"c\td",\n-3,,1e-09\n"""


def test_format_1_files_load_and_columns_are_unchanged(tmp_path):
    stored = FIXTURE_DIRECTORY / "report"
    paths = export.save_report(samples.make_multiclass_case()[0], tmp_path)
    for kind in ("issues", "classes", "pairs", "matrix"):
        stored_columns = list(pd.read_csv(stored / f"{kind}.csv"))
        assert list(pd.read_csv(paths[kind]))[: len(stored_columns)] == stored_columns
    summary = json.loads((stored / "summary.json").read_text())
    assert summary.keys() <= json.loads(Path(paths["summary"]).read_text()).keys()
    assert summary["format"] == export.FORMAT_VERSION
    assert len(page.read_queue(stored / "review.html")["suspects"]) == 3

    corrections = Corrections.load(FIXTURE_DIRECTORY / "corrections.csv")
    assert corrections.summary() == {"change": 3, "keep": 1, "drop": 1, "relabel": 0, "auto": 1}
    corrections.save(tmp_path / "corrections.csv")
    assert (tmp_path / "corrections.csv").read_text() == (FIXTURE_DIRECTORY / "corrections.csv").read_text()
