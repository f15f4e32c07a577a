"""`audit_features` beside cleanlab's Datalab: wrong labels, planted near-duplicates and planted junk.

    python -m benchmarks.features DATA_DIRECTORY [--cache DIRECTORY] [--only labels|planted]

DATA_DIRECTORY holds cifar10_features.npz, cifar10_labels.npz, cifar10_images.jpg and agnews.csv.gz.
"""

import argparse
import contextlib
import io
import time
from copy import deepcopy
from pathlib import Path

import numpy as np
import pandas as pd
from cleanlab import Datalab
from sklearn.metrics import f1_score, roc_auc_score

from benchmarks.feature_data import load_cifar, load_news, make_cifar_plants, make_news_plants
from benchmarks.measuring import describe_hardware, print_row
from cj_lightning import audit_features

PLANTED_BASE_SIZE = 4000
# Only the three checks that `audit_features` makes, in one process.
ISSUE_TYPES = {
    "label": {"clean_learning_kwargs": {"find_label_issues_kwargs": {"n_jobs": 1}}},
    "outlier": {},
    "near_duplicate": {},
}


def run_datalab(features: np.ndarray, labels: np.ndarray, *issue_types: str) -> Datalab:
    lab = Datalab({"label": labels}, label_name="label", verbosity=0)
    with contextlib.redirect_stdout(io.StringIO()):
        lab.find_issues(features=features, issue_types={name: deepcopy(ISSUE_TYPES[name]) for name in issue_types})
    return lab


def compare_labels(cases: dict[str, tuple[np.ndarray, np.ndarray, np.ndarray]]) -> None:
    print_row(["Labels", "True rate", "Estimate", "F1", "Datalab F1", "CPU s", "Datalab CPU s"], header=True)
    rows = []
    for name, (features, given, true) in cases.items():
        start = time.process_time()
        report = audit_features(features, given)
        middle = time.process_time()
        flags = run_datalab(features, given, *ISSUE_TYPES).get_issues("label")["is_label_issue"]
        scores = [f1_score(given != true, each) for each in (report.samples["flagged"], flags)]
        rows.append([np.mean(given != true), report.noise_rate, *scores, middle - start, time.process_time() - middle])
        print_row([name, *(f"{value:.3f}" for value in rows[-1][:4]), *(f"{value:.1f}" for value in rows[-1][4:])])
    means = np.mean(rows, 0)
    print_row(["Mean", "", "", *(f"{value:.3f}" for value in means[2:4]), *(f"{value:.1f}" for value in means[4:])])


def find_distinct_rows(features: np.ndarray) -> np.ndarray:
    """The first rows that have no other row within a cosine similarity of 0.85, a test that neither tool uses."""
    unit = features[: 2 * PLANTED_BASE_SIZE] / np.linalg.norm(features[: 2 * PLANTED_BASE_SIZE], axis=1, keepdims=True)
    return np.flatnonzero(np.triu(unit @ unit.T, 1).max(0) < 0.85)[:PLANTED_BASE_SIZE]


def compare_duplicates(name: str, features: np.ndarray, labels: np.ndarray, copies: np.ndarray) -> None:
    """`copies` are edited copies of the first rows."""
    rows = find_distinct_rows(features)
    sources = rows[rows < len(copies)]
    expected = {(index, len(rows) + index) for index in range(len(sources))}
    features, labels = np.concatenate([features[rows], copies[sources]]), labels[np.concatenate([rows, sources])]
    pairs = audit_features(features, labels).duplicates
    sets = run_datalab(features, labels, "near_duplicate").get_issues("near_duplicate")["near_duplicate_sets"]
    peer_pairs = {(min(row, other), max(row, other)) for row, others in enumerate(sets) for other in others}
    cells = []
    for found in (set(zip(pairs["id"], pairs["duplicate_id"], strict=True)), peer_pairs):
        cells += [len(found & expected) / len(expected), len(found & expected) / max(len(found), 1)]
    print_row([name, *(f"{value:.2f}" for value in cells)])


def compare_outliers(name: str, features: np.ndarray, labels: np.ndarray, junk: np.ndarray) -> None:
    features = np.concatenate([features[:PLANTED_BASE_SIZE], junk])
    labels = np.concatenate([labels[:PLANTED_BASE_SIZE], np.random.default_rng(0).choice(labels, len(junk))])
    is_junk = pd.Series(np.arange(len(labels)) >= PLANTED_BASE_SIZE)
    samples = audit_features(features, labels).samples
    peer_scores = -run_datalab(features, labels, "outlier").get_issues("outlier")["outlier_score"]
    is_dropped = samples["suggested_action"] == "drop"
    areas = [f"{roc_auc_score(is_junk, scores):.3f}" for scores in (samples["outlier_score"], peer_scores)]
    print_row([name, *areas, f"{is_dropped[is_junk].mean():.0%}", is_dropped[~is_junk].sum()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--cache", type=Path, default=Path("runs/embeddings"), help="for the computed embeddings")
    parser.add_argument("--only", choices=("labels", "planted"))
    args = parser.parse_args()
    print(describe_hardware())
    cifar, crowd_labels, cifar_true = load_cifar(args.data_directory)
    news, news_given, news_true = load_news(args.data_directory, args.cache)
    if args.only != "planted":
        cases = {f"CIFAR-10, {name}": (cifar, labels, cifar_true) for name, labels in crowd_labels.items()}
        compare_labels(cases | {"AG News": (news, news_given, news_true)})
    if args.only == "labels":
        return
    datasets = {
        "CIFAR-10": (cifar, crowd_labels["random_label2"], make_cifar_plants(args.data_directory, args.cache, cifar)),
        "AG News": (news, news_given, make_news_plants(args.data_directory, args.cache, news)),
    }
    print_row(["Copies", "Recall", "Precision", "Datalab recall", "Datalab precision"], header=True)
    for dataset_name, (features, labels, plants) in datasets.items():
        for name, copies in plants.copies.items():
            compare_duplicates(f"{dataset_name}, {name}", features, labels, copies)
    print_row(["Junk", "AUROC", "Datalab AUROC", "Junk to drop", "Other rows to drop"], header=True)
    for dataset_name, (features, labels, plants) in datasets.items():
        for name, junk in plants.junk.items():
            compare_outliers(f"{dataset_name}, {name}", features, labels, junk)


if __name__ == "__main__":
    main()
