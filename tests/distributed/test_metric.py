"""The metric under torch.distributed equals the metric in one process."""

import pickle
from typing import get_args

import pytest
import torch
import torch.distributed as dist

from cj_lightning import ConfidentJoint, MultilabelConfidentJoint, audit
from cj_lightning.algorithms.confident_learning.pruning import RuleName
from cj_lightning.utilities.exceptions import InputError
from tests.distributed.ranks import run_on_ranks
from tests.reference import compute_reference_counts, make_noisy_probs
from tests.tasks import CASES, assert_report_matches_case

PROBS, GIVEN, _ = make_noisy_probs(501, 5)


def update_in_batches(rows, metric=None, probs=PROBS, given=GIVEN):
    metric = ConfidentJoint(probs.shape[1], calibrate=False) if metric is None else metric
    for batch in rows.split(64) if len(rows) else ():
        metric.update(probs[batch], given[batch], batch)
    return metric


@pytest.mark.filterwarnings("ignore:The ``compute`` method")
@pytest.mark.parametrize("shard_sizes", [[501], [251, 250], [400, 100, 1], [0, 501], [300, 0, 201]], ids=str)
def test_any_sharding_matches_reference_and_audit(shard_sizes):
    shards = torch.randperm(501).split(shard_sizes)

    def check_rank(rank):
        metric = update_in_batches(shards[rank])
        assert torch.equal(metric.compute(), compute_reference_counts(PROBS, GIVEN))
        for rule in (None, *get_args(RuleName)):
            assert metric.report(rule=rule).samples.equals(audit(PROBS, GIVEN, rule=rule).samples)

    run_on_ranks(len(shard_sizes), check_rank)


def test_duplicate_id_across_ranks_counts_once():
    def check_rank(rank):
        assert update_in_batches(torch.arange(rank, 502, 2) % 501).report().num_samples == 501

    run_on_ranks(2, check_rank)


def test_every_task_on_two_ranks():
    def check_rank(rank):
        for create_case in CASES.values():
            case = create_case()
            metric_type = MultilabelConfidentJoint if case.task == "multilabel" else ConfidentJoint
            metric = update_in_batches(
                torch.arange(rank, len(case.target), 2), metric_type(len(case.counts)), case.preds, case.target
            )
            assert_report_matches_case(metric.report(), case)

    run_on_ranks(2, check_rank)


def test_supplied_thresholds_and_forward_on_uneven_shards():
    thresholds = [0.5] * 5

    def check_rank(rank):
        metric = ConfidentJoint(5, calibrate=False, thresholds=thresholds)
        for rows in torch.arange(501).split([450, 51])[rank].split(64):
            assert torch.equal(
                metric(PROBS[rows], GIVEN[rows]), compute_reference_counts(PROBS[rows], GIVEN[rows], thresholds)
            )
        assert torch.equal(metric.compute(), compute_reference_counts(PROBS, GIVEN, thresholds))

    run_on_ranks(2, check_rank)


def test_ranks_infer_logits_together():
    logits = torch.cat([torch.rand(3, 1), 3 * torch.randn(300, 1)])
    given = (logits[:, 0] > 0.5).long()

    def check_rank(rank):
        metric = update_in_batches(
            torch.arange(303).split([3, 300])[rank], ConfidentJoint(2, calibrate=False), logits, given
        )
        assert torch.equal(metric.compute(), compute_reference_counts(torch.cat([-logits, logits], 1).sigmoid(), given))

    run_on_ranks(2, check_rank)


@pytest.mark.parametrize("column", ["probs", "given"])
def test_invalid_row_on_one_rank_raises_on_all(column):
    data = {"probs": PROBS.clone(), "given": GIVEN.clone()}
    data[column][499] = torch.nan if column == "probs" else 17

    def check_rank(rank):
        with pytest.raises(InputError, match=r"rank 1's row 249 \(id 499\)"):
            update_in_batches(torch.arange(rank, 501, 2), **data).compute()

    run_on_ranks(2, check_rank)


def test_process_subgroup_excludes_other_ranks():
    def check_rank(rank):
        group = dist.new_group([1, 2])
        if rank:
            metric = update_in_batches(
                torch.arange(rank - 1, 501, 2), ConfidentJoint(5, calibrate=False, process_group=group)
            )
            assert torch.equal(metric.compute(), compute_reference_counts(PROBS, GIVEN))
            assert metric.report().num_samples == 501

    run_on_ranks(3, check_rank)


def test_predictions_are_never_gathered():
    probs, given, _ = make_noisy_probs(4000, 500)

    def check_rank(rank):
        message_sizes, gather = [], dist.gather_object
        dist.gather_object = lambda value, *args, **kwargs: (
            message_sizes.append(len(pickle.dumps(value))),
            gather(value, *args, **kwargs),
        )
        update_in_batches(torch.arange(rank, 4000, 2), probs=probs, given=given).report()
        assert 0 < sum(message_sizes) < 2000 * 100  # a row of predictions is 2,000 bytes

    run_on_ranks(2, check_rank)
