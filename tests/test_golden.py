import numpy as np
import pytest

from tests.golden import GOLDEN_PATH, INTERFACES, TASKS, compute_outputs


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("task", TASKS)
def test_outputs_match_golden_file(task, interface):
    with np.load(GOLDEN_PATH) as golden:
        expected = {key: golden[key] for key in golden if key.startswith(f"{task}/{interface}/")}
    actual = compute_outputs(task, interface)
    assert expected
    for key, array in expected.items():
        # The float32 fit differs slightly between processors.
        tolerance = 1e-3 if array.dtype.kind == "f" else 0
        np.testing.assert_allclose(actual[key], array, rtol=tolerance, atol=tolerance, err_msg=key)
