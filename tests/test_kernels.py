"""Each optimized kernel against its plain reference version."""

import inspect

import numpy as np
import pytest
import torch

from cj_lightning.utilities.kernels import optimized, reference


def get_function_names(module):
    return {name for name, _ in inspect.getmembers(module, inspect.isfunction) if not name.startswith("_")}


def test_every_kernel_has_a_reference():
    assert get_function_names(optimized) == get_function_names(reference)


@pytest.mark.parametrize("width", [2, 7, 8, 31, 32, 256, 257, 1000])
def test_kernels_match_reference(width):
    logits = 3 * torch.randn(50, width)
    probs, tied_probs, labels = logits.softmax(1), logits.round().softmax(1), torch.randint(width, (50, 1))
    count = min(width - 1, 4)
    arguments = {
        "compute_softmax": (logits,),
        "compute_row_max": (probs,),
        "find_first_max_column": (tied_probs, tied_probs.amax(1)),
        "find_top_columns": (probs, count),
        "split_top_columns": (probs, labels, count),
        "take": (probs, labels),
    }
    for name, values in arguments.items():
        expected = getattr(reference, name)(*values)
        torch.testing.assert_close(getattr(optimized, name)(*values), expected, msg=name)
    scores = tied_probs.flatten().numpy()
    assert np.array_equal(optimized.argsort_descending(scores), reference.argsort_descending(scores))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_allocate_matches_reference(dtype):
    tensors = [module.allocate((3, 5), dtype, torch.device("cpu")).zero_() for module in (optimized, reference)]
    torch.testing.assert_close(*tensors, check_stride=True)
