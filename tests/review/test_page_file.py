from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cj_lightning.reporting.review.page import read_queue
from cj_lightning.reporting.review.view_model import abbreviate_names
from cj_lightning.utilities.exceptions import InputError, InvalidArgumentError
from tests.review import samples


def test_invalid_limit_and_truncated_page_raise_input_error(tmp_path):
    report, path = samples.make_multiclass_case()[0], tmp_path / "review.html"
    with pytest.raises(InvalidArgumentError) as error:
        report.write_review(path, limit=0)
    assert (error.value.parameter, error.value.value) == ("limit", 0)
    report.write_review(path)
    path.write_bytes(path.read_bytes().partition(b'"suspects":')[0])
    with pytest.raises(InputError, match="not a complete review page"):
        read_queue(path)


@settings(derandomize=True, max_examples=50, database=None)
@given(st.lists(st.lists(st.sampled_from(["a", "b", " ", "long common part"]), min_size=1).map("".join), unique=True))
def test_abbreviated_names_are_short_and_distinct(names):
    short_names = abbreviate_names(names, 13)
    assert len(set(short_names)) == len(names) and all(len(name) <= 13 for name in short_names)


def test_page_format_2_is_read_with_its_images():
    suspects = read_queue(Path(__file__).parents[1] / "fixtures" / "review-2.html")["suspects"]
    assert len({each["image"] for each in suspects}) == 2
    assert all(each["image"].startswith("data:image/png;base64,") for each in suspects)
