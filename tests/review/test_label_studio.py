"""The Label Studio task export, and the import of files that Label Studio 1.23 exported."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from cj_lightning import Corrections
from cj_lightning.utilities.exceptions import InputError
from tests.review import samples
from tests.review.samples import SPECIAL_CLASS_NAMES

EXPORT_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "label_studio"


@pytest.mark.parametrize("name", ["export.json", "export-min.json", "export.csv"])
def test_each_export_format_loads_expected_decisions(name):
    table = Corrections.load(EXPORT_DIRECTORY / name, SPECIAL_CLASS_NAMES).table
    assert dict(zip(table["id"].astype(str), table["label"], strict=True)) == json.loads(
        (EXPORT_DIRECTORY / "expected.json").read_text()
    )
    assert set(table["source"]) == {"label-studio"}


def test_predictions_reference_choices_in_config(tmp_path):
    report, _, _ = samples.make_special_text_case()
    paths = report.to_label_studio(tmp_path, preview=lambda id: id, image_url="/images/{id}.jpg")
    tasks = json.loads(Path(paths["tasks"]).read_text())
    config = ElementTree.parse(paths["config"])
    choices = [choice.get("alias", choice.get("value")) for choice in config.find("Choices[@name='label']")]
    assert choices == [*SPECIAL_CLASS_NAMES[:6], "#6", "drop"]
    for task, issue in zip(tasks, report.issues.itertuples(), strict=True):
        assert task["data"]["sample_id"] == task["data"]["text"] == issue.id
        assert re.fullmatch(r"/images/[\w%/]+\.jpg", task["data"]["image"])
        assert task["predictions"][0]["result"][0]["value"]["choices"] == [choices[issue.suggested_label]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"data": {"sample', "line 1: Unterminated string"),
        ('[{"data": {}}]', "task 1 is not from a Label Studio export"),
    ],
)
def test_invalid_json_raises_input_error(write_file, text, message):
    with pytest.raises(InputError, match=message):
        Corrections.load(write_file(text, "export.json"))
