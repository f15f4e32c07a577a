"""A bounded, weighted sample of rows that depends on their contents and not on their order."""

import torch
from torch import Tensor

from cj_lightning.algorithms.evidence.top_k import TopKEvidence
from cj_lightning.algorithms.noise_model.class_index import ClassIndex
from cj_lightning.utilities.kernels.optimized import take

_MIN_ROWS_PER_LABEL = (16, 128)  # that the model agrees with, and disagrees with
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D
_CHUNK_ROWS = 1 << 15


def draw_fitting_sample(evidence: TopKEvidence, index: ClassIndex, sample_size: int) -> tuple[TopKEvidence, Tensor]:
    """Rows in a canonical order, and their inverse sampling rates, relative to that of a typical disagreement.

    Each label has two strata, the rows that the model agrees with and the others. A large stratum is sampled
    systematically, so rare classes and rare errors are included completely.
    """
    stratum_count = 2 * index.class_count
    chunks = (evidence.select(slice(i, i + _CHUNK_ROWS)) for i in range(0, len(evidence.given_class), _CHUNK_ROWS))
    stratum_shift = 63 - stratum_count.bit_length()
    keys = torch.cat([_compute_sort_keys(chunk, stratum_shift) for chunk in chunks])
    sizes = torch.bincount(keys >> stratum_shift, minlength=stratum_count)
    budget = min(max(len(keys) // 4, sample_size), 8 * sample_size)
    limits = sizes.new_tensor(_MIN_ROWS_PER_LABEL).clamp_(min=budget // stratum_count)
    kept = sizes.view(-1, 2).minimum(limits).flatten()
    stratum = torch.repeat_interleave(kept)
    stride = take(sizes.double() / kept, stratum)
    rank = torch.arange(len(stratum), device="cpu") - take(kept.cumsum(0) - kept, stratum)
    positions = take(sizes.cumsum(0) - sizes, stratum) + (stride * (rank + 0.5)).long()
    disagreement_stride = (sizes[1::2].sum() + 1) / (kept[1::2].sum() + 1)
    order = torch.from_numpy(keys.numpy().argsort())  # faster than torch's
    return evidence.select(take(order, positions)), (stride / disagreement_stride).float()


def _compute_sort_keys(evidence: TopKEvidence, stratum_shift: int) -> Tensor:
    """From the highest bits down: stratum, first alternative, coarse label probability, and a hash of the whole row."""
    confidence = evidence.label_probability.abs().view(torch.int32)
    digest = confidence.long()
    alternatives = (evidence.alternative_classes << 31).add_(evidence.alternative_probabilities.view(torch.int32))
    for column in alternatives.unbind(1):
        digest.mul_(_HASH_MULTIPLIER).add_(column)
    hash_bits = stratum_shift - 16
    prefix = (evidence.given_class * 2 + evidence.is_ranked_below()) << 7 | evidence.alternative_classes[:, 0] & 127
    prefix = prefix << 9 | confidence >> 21
    return prefix << hash_bits | (digest.mul_(_HASH_MULTIPLIER) >> (64 - hash_bits)) & ((1 << hash_bits) - 1)
