"""`audit_features`: wrong labels, near-duplicates and outliers."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import make_moons
from sklearn.metrics import f1_score, roc_auc_score

from cj_lightning import Corrections, NoiseReport, audit, audit_features
from cj_lightning.algorithms.features import neighbors
from cj_lightning.algorithms.features.vectors import UnitVectors
from cj_lightning.cli import main


def make_features(row_count=400, width=24, class_count=4, noise_rate=0.1, separation=1.0):
    """Gaussian classes, their given labels and their true labels."""
    generator = np.random.default_rng(0)
    true = np.arange(row_count) % class_count
    centers = separation * generator.standard_normal((class_count, width))
    features = (centers[true] + generator.standard_normal((row_count, width))).astype(np.float32)
    shifts = generator.integers(1, class_count, row_count) * (generator.random(row_count) < noise_rate)
    return features, (true + shifts) % class_count, true


def compute_f1(report, given, true):
    return f1_score(given != true, report.samples["flagged"])


def list_pairs(report):
    return sorted(zip(report.duplicates["id"], report.duplicates["duplicate_id"], strict=True))


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype(np.float16),
        lambda x: torch.tensor(x).bfloat16().requires_grad_(),
        lambda x: (20 * x).astype(np.int8),
        lambda x: pd.DataFrame(x * np.logspace(-6, 6, 24) + 1e3).assign(constant=1, flag=True),
        lambda x: pd.Series(list(x)),
        lambda x: np.tile(x, 22).reshape(len(x), 22, -1),
    ],
    ids=["float16", "bfloat16", "int8", "mixed scales", "vector cells", "wide"],
)
def test_wrong_labels_are_found_in_any_container(convert):
    features, given, true = make_features()
    report = audit_features(convert(features), given)
    assert compute_f1(report, given, true) > 0.93
    assert report.noise_rate == pytest.approx(np.mean(given != true), abs=0.02)
    assert report.duplicates.empty


def test_memory_map_gives_the_same_report_in_any_grad_mode(tmp_path):
    features, given, _ = make_features()
    np.save(tmp_path / "features.npy", features)
    rng_state, expected = torch.get_rng_state(), audit_features(features, given).samples
    target = torch.tensor(given)
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        report = audit_features(np.load(tmp_path / "features.npy", mmap_mode="r"), target)
    pd.testing.assert_frame_equal(report.samples, expected)
    assert torch.equal(rng_state, torch.get_rng_state())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_agrees_with_cpu():
    features, given, _ = make_features()
    features[399] = features[0]
    report, expected = (audit_features(torch.tensor(features, device=device), given) for device in ("cuda", "cpu"))
    pd.testing.assert_frame_equal(report.samples, expected.samples, atol=0.01)
    assert list_pairs(report) == [(0, 399)]


def test_nonlinear_classes_in_two_dimensions():
    features, true = make_moons(600, noise=0.1, random_state=0)
    given = true ^ (np.arange(600) % 10 == 0)
    report = audit_features(features, given)
    assert compute_f1(report, given, true) > 0.93
    assert report.duplicates.empty


def test_predictions_are_out_of_sample():
    features, given, _ = make_features(row_count=100, width=400, separation=0)
    assert not audit_features(features, given).informative


@pytest.mark.parametrize("separation", [1, 10])
def test_rare_classes_are_not_flagged(separation):
    features, _, true = make_features(row_count=700, width=48, class_count=7, separation=separation)
    is_kept = np.arange(700) // 7 < np.array([100, 100, 100, 8, 3, 2, 1])[true]
    report = audit_features(features[is_kept], true[is_kept])
    assert report.classes["flagged"][3:].sum() == 0
    assert report.duplicates.empty and (report.outliers["given_label"] < 3).all()


@pytest.mark.parametrize("copy_count", [3, 25])
def test_copies_do_not_confirm_their_own_label(copy_count):
    features, given, true = make_features(row_count=120, width=64)
    copies = np.tile(features, (copy_count, 1)) + np.random.default_rng(1).normal(0, 0.01, (120 * copy_count, 64))
    given, true = np.tile(given, copy_count), np.tile(true, copy_count)
    assert compute_f1(audit_features(copies, given), given, true) > 0.93


def test_identical_rows_of_discrete_features_outvote_a_wrong_label():
    _, given, true = make_features()
    assert compute_f1(audit_features(np.eye(4)[true], given), given, true) == 1


def test_duplicates_report_conflicts_and_splits():
    features, _, labels = make_features()
    features[[396, 397, 398]] = features[[0, 1, 3]] + np.float32([[0], [0.05], [0.1]])
    ids, splits = [f"s{index:03}" for index in range(400)], ["train"] * 397 + ["test"] * 3
    table = audit_features(features, labels, ids, splits=splits).duplicates
    assert table.drop(columns="similarity").to_numpy().tolist() == [
        ["s000", "s396", False, False],
        ["s001", "s397", False, True],
        ["s003", "s398", True, True],
    ]
    assert 1 == table["similarity"][0] > table["similarity"][1] > table["similarity"][2] > 0.99


@pytest.mark.parametrize("spread", [0.5, 2], ids=["cluster", "scattered"])
def test_junk_is_suggested_for_dropping(spread):
    features, given, _ = make_features(row_count=800, width=64)
    generator = np.random.default_rng(1)
    features[:24] = generator.normal(0, 1.5, 64) + generator.normal(0, spread, (24, 64))
    report = audit_features(features, given)
    assert roc_auc_score(np.arange(800) < 24, report.samples["outlier_score"]) > 0.999
    assert len(report.outliers) >= 18 and report.outliers["id"].max() < 24
    assert report.outliers["outlier_score"].is_monotonic_decreasing
    assert set(report.outliers["suggested_action"]) == {"drop"}


def test_approximate_search_agrees_with_exact_search(monkeypatch):
    features, given, _ = make_features(row_count=1500, width=16)
    features[-50:] = features[:50] + 0.02
    vectors = UnitVectors(torch.tensor(features), torch.arange(1500))
    exact = neighbors.find_neighbors(vectors)
    assert torch.allclose(exact.distances, torch.cdist(vectors[:], vectors[:]).sort().values[:, 1:21], atol=1e-3)
    monkeypatch.setattr(neighbors, "MAX_EXACT_ROW_COUNT", 1000)
    assert (neighbors.find_neighbors(vectors).indices == exact.indices).float().mean() > 0.9
    assert list_pairs(audit_features(features, given)) == [(index, 1450 + index) for index in range(50)]


def test_unlabeled_and_repeated_rows_are_skipped():
    features, given, _ = make_features(row_count=100)
    names = np.array(["d", "c", "b", "a"], object)[given]
    names[1], features[1] = None, np.nan
    rows = [*range(100), 5]
    report = audit_features(features[rows], names[rows], ids=np.array(rows) + 1000)
    assert report.samples["id"].tolist() == [1000, *range(1002, 1100)]
    assert report.class_names == ["a", "b", "c", "d"] and report.duplicates.empty
    assert report.samples["given_name"].tolist() == [names[0], *names[2:]]


def test_class_codes_are_decoded():
    features, given, _ = make_features(row_count=100)
    report = audit_features(features, 10 * given + 10, class_names=[10, 20, 30, 40])
    assert report.samples["given_label"].tolist() == given.tolist()


def test_saved_report_has_the_findings(tmp_path):
    features, given, true = make_features(width=64)
    features[399], features[7] = features[0], np.random.default_rng(1).normal(0, 3, 64)
    report = pickle.loads(pickle.dumps(audit_features(features, given)))
    assert report.get_neighbors(0)["id"].iloc[0] == 399
    assert (true[report.get_neighbors(1)["id"]] == 1).all()
    assert "near-duplicate pairs: 1 (1 with conflicting labels, 0 across splits); outliers to drop: 1" in repr(report)
    paths = report.save(tmp_path)
    loaded = NoiseReport.load(tmp_path)
    for read_table in (lambda each: each.duplicates, lambda each: each.outliers, lambda each: each.get_neighbors(0)):
        pd.testing.assert_frame_equal(read_table(loaded), read_table(report))
    assert pd.read_csv(paths["duplicates"])["duplicate_id"].tolist() == [399]
    assert json.loads((tmp_path / "summary.json").read_text())["num_outliers"] == 1
    pd.read_csv(paths["outliers"]).assign(label="drop").to_csv(paths["outliers"], index=False)
    corrections = Corrections.load(paths["outliers"])
    assert corrections.table["id"].tolist() == [7]
    assert audit_features(features, given, reviewed=corrections).outliers.empty


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (x[:-1], y), "features has 99 rows, but target has 100"),
        (lambda x, y: (np.where(np.arange(100)[:, None] == 7, np.nan, x), y), "row 7: its feature 0 is nan"),
        (lambda x, y: (pd.DataFrame(x).assign(city="Oslo"), y), "'city' of features is not numeric"),
        (lambda x, y: (pd.DataFrame(x).assign(label=y), y), "'label' of features is the label itself"),
        (lambda x, y: (x, y - 1), "its label is -1.*ignore_index"),
        (lambda x, y: (x, np.ones((100, 3))), "not one class"),
        (lambda x, y: (x, 0 * y), "100 labeled samples in 1 classes"),
        (lambda x, y: (x, np.arange(100)), "100 labeled samples in 100 classes"),
        (lambda x, y: ([[1.0], [1.0, 2.0]], [0, 1]), "differ in length"),
        (lambda x, y: (x, 0 * y + np.arange(100) % 2, np.arange(100) % 50), "id 0 came with different features"),
    ],
)
def test_invalid_input_raises_value_error(change, message):
    with pytest.raises(ValueError, match=message):
        audit_features(*change(*make_features(row_count=100)[:2]))


@pytest.mark.parametrize("class_names", [None, list("abcd")])
@pytest.mark.parametrize("convert", [lambda x: x, lambda x: 1 / (1 + np.exp(-x))], ids=["unbounded", "unit range"])
def test_audit_refuses_features(convert, class_names):
    features, given, _ = make_features()
    with pytest.raises(ValueError, match="audit_features"):
        audit(convert(features), given, class_names=class_names)


def test_audit_accepts_logits_with_unused_classes():
    features, given, true = make_features(separation=0)
    assert audit(features + 4 * np.eye(24)[true], given).informative


@pytest.mark.parametrize("file_kind", ["npz", "columns", "lists"])
def test_command_audits_features(file_kind, tmp_path, capsys):
    features, given, _ = make_features(row_count=100)
    features[99] = features[0]
    names, splits = np.array(list("abcd"))[given], np.repeat(["train", "test"], 50)
    path = tmp_path / f"data.{'npz' if file_kind == 'npz' else 'csv'}"
    if file_kind == "npz":
        np.savez(path, embeddings=features, labels=names, split=splits)
    else:
        table = pd.DataFrame(features).add_prefix("f") if file_kind == "columns" else {"embedding": features.tolist()}
        pd.DataFrame(table).assign(label=names, split=splits, text="sample").to_csv(path)
    assert main(["audit", "--features", str(path), "-o", str(tmp_path / "report"), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["noise_rate"] == pytest.approx(audit_features(features, given).noise_rate, abs=1e-4)
    assert summary["num_cross_split_duplicate_pairs"] == 1
    assert main(["audit", str(path), "-o", str(tmp_path / "report")]) == 2
    assert "--features" in capsys.readouterr().err
