"""Small inputs for each task, with injected errors, and their flattened rows for the reference."""

from typing import NamedTuple

import torch
from torch.nn.functional import one_hot

from tests.reference import compute_reference_counts, make_noisy_logits


class Case(NamedTuple):
    task: str
    preds: torch.Tensor
    target: torch.Tensor
    counts: torch.Tensor
    wrong: set  # ids, or (id, position)


def _find_row_keys(mask):
    return {tuple(row) if len(row) > 1 else row[0] for row in mask.nonzero().tolist()}


def _compute_sigmoid_counts(logit, labels):
    return compute_reference_counts(torch.stack([-logit, logit], 1).sigmoid(), labels)


def make_binary_case(shape=(-1,), dtype=torch.long):
    logits, given, true = make_noisy_logits(601, 2, noise=0.1)
    logit = logits[:, 1] - logits[:, 0]
    return Case(
        "binary",
        logit.view(shape),
        given.to(dtype),
        _compute_sigmoid_counts(logit, given),
        _find_row_keys(given != true),
    )


def make_multiclass_case(smoothing=0.1):
    logits, given, true = make_noisy_logits(601, 4)
    target = one_hot(given, 4) * (1 - smoothing) + smoothing / 4
    return Case(
        "multiclass", logits, target, compute_reference_counts(logits.softmax(1), given), _find_row_keys(given != true)
    )


def make_multilabel_case():
    generator = torch.Generator().manual_seed(0)
    true = torch.rand(601, 4, generator=generator) < 0.3
    given = true ^ (torch.rand(601, 4, generator=generator) < 0.05)
    true[:, 3] = given[:, 3] = False  # a label with no positives
    logits = torch.randn(601, 4, generator=generator) + 8 * true - 4
    counts = torch.stack([_compute_sigmoid_counts(logits[:, i], given[:, i].long()) for i in range(4)])
    return Case("multilabel", logits, given.float(), counts, _find_row_keys(given != true))


def make_token_case(class_dim=-1):
    logits, given, true = make_noisy_logits(101 * 9, 4, noise=0.1)
    padding = (torch.arange(9) >= 3 + torch.arange(101)[:, None] % 7).flatten()
    counts = compute_reference_counts(logits[~padding].softmax(1), given[~padding])
    target, wrong = given.masked_fill(padding, -100).view(101, 9), ((given != true) & ~padding).view(101, 9)
    return Case("token", logits.view(101, 9, 4).movedim(-1, class_dim), target, counts, _find_row_keys(wrong))


def make_segmentation_case(shape=(24, 32)):
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(3, (41, 1, *(side // 8 for side in shape)), generator=generator)
    true = torch.nn.functional.interpolate(blocks.float(), shape)[:, 0].long()
    logits = (torch.randn(*true.shape, 3, generator=generator) + 5 * one_hot(true, 3)).movedim(-1, 1).contiguous()
    given = true.clone()
    given[::4, ..., :8, 8:16] = (given[::4, ..., :8, 8:16] + 1) % 3
    given[..., -1] = 255
    counts = compute_reference_counts(logits.softmax(1).movedim(1, -1)[given != 255], given[given != 255])
    return Case("segmentation", logits, given.to(torch.uint8), counts, set(range(0, 41, 4)))


CASES = {
    "binary": make_binary_case,
    "binary column, bool": lambda: make_binary_case((-1, 1), torch.bool),
    "binary, float": lambda: make_binary_case(dtype=torch.float32),
    "one-hot": lambda: make_multiclass_case(0),
    "smoothed": make_multiclass_case,
    "multilabel": make_multilabel_case,
    "tokens": make_token_case,
    "tokens, classes first": lambda: make_token_case(1),
    "segmentation": make_segmentation_case,
    "volumes": lambda: make_segmentation_case((8, 16, 16)),
}


def assert_report_matches_case(report, case):
    assert report.task == case.task and report.exact
    assert torch.equal(report.counts, case.counts)
    issues = report.issues
    flagged = set(zip(issues["id"], issues["position"], strict=True) if "position" in issues else issues["id"])
    assert 2 * len(flagged & case.wrong) / (len(flagged) + len(case.wrong)) > 0.9
