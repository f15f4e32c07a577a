import copy
import io
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchmetrics import Accuracy, MetricCollection
from torchmetrics.wrappers import MetricTracker, MultitaskWrapper, Running

from cj_lightning import ConfidentJoint, audit
from cj_lightning import functional as F
from tests.reference import compute_reference_counts, make_noisy_logits, make_noisy_probs

PROBS, LABELS, _ = make_noisy_probs(1000, 5)
COUNTS = compute_reference_counts(PROBS, LABELS)


def update_in_batches(metric=None, rows=slice(None), size=64, preds=PROBS, ids=None):
    metric = ConfidentJoint(5, calibrate=False) if metric is None else metric
    for batch in torch.arange(1000)[rows].split(size):
        metric.update(preds[batch], LABELS[batch], None if ids is None else [ids[i] for i in batch])
    return metric


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(1, 1000))
def test_counts_match_reference_for_any_batch_size(size):
    assert torch.equal(update_in_batches(size=size).compute(), COUNTS)


def test_rows_on_disk_give_identical_report(small_memory):
    metric = update_in_batches()
    assert torch.equal(metric.compute(), COUNTS)
    assert metric._accumulator.sink.store.byte_count > 5 * 4000
    assert torch.equal(metric.clone().compute(), COUNTS)
    assert metric.report().samples.equals(audit(PROBS, LABELS).samples)
    for rule in ("prune_by_noise_rate", "both", "confident_learning"):
        assert (
            metric.report(rule=rule).samples["flagged"].tolist()
            == F.find_label_issues(PROBS, LABELS, rule=rule).tolist()
        )


@pytest.mark.parametrize("size", [1, 16, 1000])
def test_logits_in_the_unit_range_in_one_batch(size):
    logits = make_noisy_logits(1000, 5)[0]
    logits[:16] = torch.rand(16, 5)
    metric = ConfidentJoint(5, calibrate=False)
    metric(logits[:16], LABELS[:16])
    assert torch.equal(
        update_in_batches(metric, slice(16, None), size, logits).compute(),
        compute_reference_counts(logits.softmax(1), LABELS),
    )


def test_forward_returns_the_batch_and_accumulates():
    metric = ConfidentJoint(5)
    for batch in torch.arange(1000).split(300):
        assert torch.equal(metric(PROBS[batch], LABELS[batch]), F.confident_joint(PROBS[batch], LABELS[batch]))
    with pytest.raises(ValueError, match="row 0"):
        metric(torch.full((1, 5), torch.nan), LABELS[:1])
    assert torch.equal(metric.compute(), F.confident_joint(PROBS, LABELS))


def test_compute_between_updates_and_reset():
    metric = update_in_batches(rows=slice(400))
    assert torch.equal(metric.compute(), compute_reference_counts(PROBS[:400], LABELS[:400]))
    assert torch.equal(update_in_batches(metric, slice(400, None)).compute(), COUNTS)
    metric.reset()
    with pytest.warns(UserWarning, match="before the ``update``"):
        assert metric.compute().tolist() == [[0] * 5] * 5


def test_nan_row_raises_with_index_in_any_batch():
    preds = PROBS.clone()
    preds[777] = torch.nan
    with pytest.raises(ValueError, match="row 777"):
        update_in_batches(preds=preds, size=1000)
    with pytest.raises(ValueError, match=r"row 777 \(id 'img777'\)"):
        update_in_batches(preds=preds, ids=[f"img{i}" for i in range(1000)]).compute()


def test_fixed_thresholds_store_no_rows(small_memory):
    metric = update_in_batches(ConfidentJoint(5, calibrate=False, thresholds=F.class_thresholds(PROBS, LABELS)))
    assert torch.equal(metric.compute(), COUNTS)
    assert metric.metric_state["rows"] == []
    with pytest.raises(ValueError, match="keeps no rows"):
        metric.report()


def test_state_contains_class_sums_and_counts():
    state = update_in_batches().metric_state
    assert torch.equal(state["label_counts"], torch.bincount(LABELS))
    assert torch.allclose(state["probability_sums"] / state["label_counts"], F.class_thresholds(PROBS, LABELS))


@pytest.mark.parametrize("duplicate", [ConfidentJoint.clone, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copy_is_independent(duplicate):
    metric = update_in_batches(rows=slice(500))
    assert torch.equal(update_in_batches(duplicate(metric), slice(500, None)).compute(), COUNTS)
    assert torch.equal(metric.compute(), compute_reference_counts(PROBS[:500], LABELS[:500]))
    assert len(pickle.dumps(metric)) < 50_000


def test_dtype_cast_preserves_state():
    metric = update_in_batches(rows=slice(500)).to(torch.bfloat16).to("cpu").half()
    assert torch.equal(update_in_batches(metric, slice(500, None)).compute(), COUNTS)


def test_inputs_are_copied_across_inference_mode():
    metric, preds = ConfidentJoint(5, calibrate=False), PROBS.clone().requires_grad_()
    with torch.inference_mode():
        update_in_batches(metric, slice(500), preds=preds).compute()
    update_in_batches(metric, slice(500, None), preds=preds)
    preds.data.zero_()
    assert torch.equal(metric.compute(), COUNTS)


@pytest.mark.parametrize("thresholds", [None, F.class_thresholds(PROBS, LABELS)])
@pytest.mark.parametrize("as_state", [False, True])
def test_merge_state(thresholds, as_state):
    merged = ConfidentJoint(5, calibrate=False, thresholds=thresholds)
    for rows in (slice(300), slice(0), slice(300, None)):
        part = (
            update_in_batches(ConfidentJoint(5, thresholds=thresholds), rows)
            if rows.stop != 0
            else ConfidentJoint(5, thresholds=thresholds)
        )
        merged.merge_state(part.metric_state if as_state else part)
    assert torch.equal(merged.compute(), COUNTS)
    with pytest.raises(ValueError, match="same classes"):
        merged.merge_state(ConfidentJoint(4))


def test_collection_does_not_share_state():
    collection = MetricCollection(
        {
            "raw": ConfidentJoint(5, False),
            "some": ConfidentJoint(5, False, 0),
            "accuracy": Accuracy("multiclass", num_classes=5),
        }
    )
    for batch in torch.arange(1000).split(100):
        collection.update(PROBS[batch], LABELS[batch])
    result = collection.compute()
    assert torch.equal(result["raw"], COUNTS)
    assert torch.equal(result["some"], compute_reference_counts(PROBS[LABELS > 0], LABELS[LABELS > 0]))


def test_persistent_state_survives_a_weights_only_load():
    metric = update_in_batches(rows=slice(500), ids=[f"s{i}" for i in range(1000)])
    assert metric.state_dict() == {}
    metric.persistent(True)
    torch.save(metric.state_dict(), file := io.BytesIO())
    restored = ConfidentJoint(5, calibrate=False)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(
        update_in_batches(restored, slice(500, None), ids=[f"s{i}" for i in range(1000)]).compute(), COUNTS
    )


def test_format_1_state_loads():
    metric = ConfidentJoint(2, calibrate=False)
    metric.load_state_dict(torch.load(Path(__file__).parent / "fixtures/metric-state-1.pt", weights_only=True))
    assert metric.compute().tolist() == [[1, 1], [0, 1]]
    assert metric.report().samples["id"].tolist() == ["a", "b", "c"]


def test_duplicate_id_counts_once_unless_label_differs():
    metric = update_in_batches(update_in_batches(ids=range(1000)), slice(30), ids=range(1000))
    assert torch.equal(metric.compute(), COUNTS)
    assert metric.report().samples["id"].tolist() == list(range(1000))
    metric.update(PROBS[:1], (LABELS[:1] + 1) % 5, [0])
    with pytest.raises(ValueError, match="id 0 came with different labels"):
        metric.compute()


def test_rejected_batch_leaves_state_unchanged():
    metric = ConfidentJoint(5, calibrate=False)
    with pytest.raises(ValueError, match="Expected 5 classes"):
        metric.update(PROBS[:, :4], LABELS)
    update_in_batches(metric, slice(500))
    with pytest.raises(ValueError, match="like the first batch"):
        metric.update(PROBS[:, :4], LABELS)
    with pytest.raises(ValueError, match="every batch, or with none"):
        metric.update(PROBS[:2], LABELS[:2], [1, 2])
    assert torch.equal(update_in_batches(metric, slice(500, None)).compute(), COUNTS)


def test_plot():
    figure, axes = update_in_batches().plot()
    assert axes in figure.axes
    assert {str(count) for count in COUNTS.flatten().tolist() if count} <= {text.get_text() for text in axes.texts}


def test_ids_are_copied_and_promoted_to_strings():
    metric, ids = ConfidentJoint(5), torch.arange(2)
    for rows, batch_ids in ((slice(2), ids), (slice(2, 4), ["a", "b"]), (slice(4, 6), [7, 8])):
        metric.update(PROBS[rows], LABELS[rows], batch_ids)
        ids.zero_()
    assert metric.report().samples["id"].tolist() == ["0", "1", "7", "8", "a", "b"]


def test_reading_the_state_does_not_fix_the_input_format():
    """The first batch alone looks like probabilities."""
    logits = torch.cat([PROBS[:4], PROBS[4:].log()])
    metric = update_in_batches(rows=slice(4), preds=logits)
    assert not metric.metric_state["layout"]["from_logits"]
    for each in (copy.deepcopy(metric), metric):
        counts = update_in_batches(each, slice(4, None), preds=logits).compute()
        assert torch.equal(counts, compute_reference_counts(logits.softmax(1), LABELS))


def test_pickles_name_only_public_classes():
    metric = update_in_batches(ids=range(1000))
    for value in (metric, metric.report()):
        strings = {argument for _, argument, _ in pickletools.genops(pickle.dumps(value)) if isinstance(argument, str)}
        assert {string for string in strings if string.startswith("cj_lightning")} == {type(value).__module__}
    assert pickle.loads(pickle.dumps(metric.report())).samples.equals(metric.report().samples)


def test_wrappers_that_share_tensor_state_raise():
    grouped = MetricCollection({"a": ConfidentJoint(5), "b": ConfidentJoint(5)}, compute_groups=[["a", "b"]])
    for wrapper in (Running(ConfidentJoint(5), window=2), grouped):
        wrapper.update(PROBS, LABELS)
        with pytest.raises(ValueError, match="Running window or a named compute group"):
            wrapper.compute()


def test_wrappers_that_update_copies_work():
    tracker, tasks = (
        MetricTracker(ConfidentJoint(5, False), maximize=True),
        MultitaskWrapper({"a": ConfidentJoint(5, False)}),
    )
    tracker.increment()
    tracker.update(PROBS, LABELS)
    tasks.update({"a": PROBS}, {"a": LABELS})
    assert torch.equal(tracker.compute(), COUNTS) and torch.equal(tasks.compute()["a"], COUNTS)


def test_synchronization_outside_torch_distributed_raises():
    with pytest.raises(ValueError, match="dist_sync_fn"):
        ConfidentJoint(5, dist_sync_fn=lambda tensor, group: [tensor, tensor])
    metric = update_in_batches(ConfidentJoint(5, distributed_available_fn=lambda: True))
    for _ in range(2):
        with pytest.raises(ValueError, match=r"only through torch\.distributed"):
            metric.compute()


def test_compute_is_cached_until_the_state_changes():
    metric, other = update_in_batches(rows=slice(500)), update_in_batches(rows=slice(500, None))
    assert metric.compute() is metric.compute()
    metric.merge_state(other)
    assert torch.equal(metric.compute(), COUNTS)
    other.persistent(True)
    metric.load_state_dict(other.state_dict())
    assert torch.equal(metric.compute(), other.compute())


def test_merge_state_refuses_another_ignore_index():
    receiver, source = update_in_batches(ConfidentJoint(5, ignore_index=0)), update_in_batches()
    with pytest.raises(ValueError, match="ignore_index"):
        receiver.merge_state(source)
    assert torch.equal(source.compute(), COUNTS)


def test_duplicate_id_with_thresholds_raises():
    metric = update_in_batches(ConfidentJoint(5, False, thresholds=F.class_thresholds(PROBS, LABELS)), ids=range(1000))
    assert torch.equal(metric.compute(), COUNTS)
    with pytest.raises(ValueError, match="id 3 recurs"):
        update_in_batches(metric, slice(3, 5), ids=range(1000)).compute()


def test_last_prediction_of_an_id_counts():
    metric = update_in_batches(preds=PROBS.roll(1, 1), ids=range(1000))
    assert torch.equal(update_in_batches(metric, ids=range(1000)).compute(), COUNTS)
