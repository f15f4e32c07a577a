"""`audit` with its defaults, beside cleanlab and plain disagreement with the model.

    python -m benchmarks.detection DATA_DIRECTORY [--parts human review] [--seed 0]

F1 scores the default flags. AP, the average precision, scores the ranking; for cleanlab, by the better of
self-confidence and normalized margin.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks import detection_data as data
from benchmarks.detection_cases import KINDS, SHAPES, make_case
from benchmarks.detection_data import Predictions, load_predictions
from benchmarks.detection_scores import (
    Row,
    check_target,
    compute_cleanlab_precision,
    compute_f1,
    find_cleanlab_flags,
    print_table,
    score_report,
)
from cj_lightning import NoiseReport, audit
from tests.reference import compute_reference_counts

DECISION_COUNT, REVIEW_SEED_COUNT = 200, 20


def describe_interval(report: NoiseReport, true_rate: float) -> Row:
    low, high = report.noise_rate_interval
    return {"low": low, "high": high, "covered": low <= true_rate <= high}


def compare_tools(cases: Iterable[Predictions]) -> pd.DataFrame:
    rows = []
    for case in cases:
        name, probs, given, true = case
        report, predicted = audit(probs, given), probs.argmax(1)
        assert torch.equal(report.counts, compute_reference_counts(probs, given)), f"wrong counts for {name}"
        others = {
            "cleanlab F1": compute_f1(find_cleanlab_flags(probs, given), case.is_wrong),
            "disagreement F1": compute_f1(predicted != given, case.is_wrong),
            "cleanlab AP": compute_cleanlab_precision(probs, given, case.is_wrong),
            "true accuracy": np.mean(predicted == true),
            "estimated": report.estimated_true_accuracy,
        }
        scores = score_report(report, case.is_wrong) | describe_interval(report, case.is_wrong.mean())
        rows.append({"name": name} | scores | others)
    table = pd.DataFrame(rows)
    return table.assign(lead=table["F1"] - table["cleanlab F1"], error=(table["noise_rate"] - table["true rate"]).abs())


def measure_human_errors(directory: Path, seed: int) -> Iterator[Row]:
    table = print_table(
        "Errors of people", compare_tools(load_predictions(directory, name) for name in data.HUMAN_FILES)
    )
    cifar = table[table["name"].str.startswith("cifar")]
    yield check_target("human errors: mean F1", table["F1"].mean(), at_least=0.77)
    yield check_target("human errors: smallest lead", table["lead"].min(), at_least=-0.01)
    yield check_target("human errors on CIFAR: mean error of the rate", cifar["error"].mean(), at_most=0.025)
    yield check_target("human errors on CIFAR: intervals that cover", cifar["covered"].mean(), at_least=1)


def measure_other_models(directory: Path, seed: int) -> Iterator[Row]:
    table = print_table("Errors of people, other models", compare_tools(data.fit_other_models(directory)))
    yield check_target("other models: smallest lead", table["lead"].min(), at_least=-0.01)


def measure_review(directory: Path, seed: int) -> Iterator[Row]:
    rows = []
    with tempfile.TemporaryDirectory() as output_directory:
        for name in data.HUMAN_FILES:
            case, path = load_predictions(directory, name), Path(output_directory) / "decisions.csv"
            report, true_rate = audit(case.probs, case.given), case.is_wrong.mean()
            for sample_seed in range(seed * REVIEW_SEED_COUNT, (seed + 1) * REVIEW_SEED_COUNT):
                ids = report.sample_for_review(DECISION_COUNT, sample_seed)["id"]
                pd.DataFrame({"id": ids, "label": case.true[ids]}).to_csv(path, index=False)
                updated = report.with_corrections(path)
                scores = updated.row_scores
                row = {"name": name, "F1": compute_f1(scores.flagged, case.is_wrong & ~scores.reviewed)}
                rows.append(
                    row | {"error": abs(updated.noise_rate - true_rate)} | describe_interval(updated, true_rate)
                )
    table = print_table(
        f"After {DECISION_COUNT} decisions", pd.DataFrame(rows).groupby("name", sort=False).mean().reset_index()
    )
    yield check_target("after review: mean F1 of the unreviewed rows", table["F1"].mean(), at_least=0.78)
    yield check_target("after review: mean error of the rate", table["error"].mean(), at_most=0.015)
    yield check_target("after review: intervals that cover", table["covered"].mean(), at_least=0.9)


def measure_injected_errors(directory: Path, seed: int) -> Iterator[Row]:
    names = [*data.INJECTED_FILES, data.HEAVY_FILE, data.CLEAN_MODEL_FILE]
    table = print_table("Injected errors", compare_tools(load_predictions(directory, name) for name in names))
    table = table[table["name"].isin(data.INJECTED_FILES)]
    yield check_target("20 and 40% injected: mean lead", table["lead"].mean(), at_least=0.06)
    yield check_target("20 and 40% injected: intervals that cover", table["covered"].mean(), at_least=1)


def measure_rare_errors(directory: Path, seed: int) -> Iterator[Row]:
    crowd = load_predictions(directory, data.CLEAN_MODEL_FILE)
    table = print_table("Thinned errors", compare_tools(data.thin_errors(crowd, rate, seed) for rate in (0.01, 0.03)))
    yield check_target("thinned errors: smallest lead", table["lead"].min(), at_least=0.1)
    clean = load_predictions(directory, data.CLEAN_FILE)
    report = audit(clean.probs, clean.given)
    print(f"\nClean labels: {report.headline()}")
    yield check_target("clean labels: noise rate", report.noise_rate, at_most=0.05)
    yield check_target("clean labels: low end of the interval", report.noise_rate_interval[0], at_most=0.005)


def measure_test_sets(directory: Path, seed: int) -> Iterator[Row]:
    rows = []
    for name in data.TEST_SET_FILES:
        case = load_predictions(directory, name)
        report, theirs = audit(case.probs, case.given), find_cleanlab_flags(case.probs, case.given)
        confirmed_count, their_count = case.is_wrong[report.issues["id"]].sum(), case.is_wrong[theirs].sum()
        ours = {
            "name": name,
            "noise_rate": report.noise_rate,
            "flags": report.num_flagged,
            "confirmed": confirmed_count,
        }
        rows.append(ours | {"cleanlab flags": theirs.sum(), "cleanlab confirmed": their_count})
        yield check_target(f"{name}: confirmed errors, over cleanlab's", confirmed_count / their_count, at_least=0.85)
        yield check_target(f"{name}: flags, over cleanlab's", report.num_flagged / theirs.sum(), at_most=1)
    print_table("Errors confirmed by reviewers", rows)


def measure_shapes(directory: Path, seed: int) -> Iterator[Row]:
    cases = (
        Predictions(
            f"{shape.name}, {kind}", *(each.numpy() for each in make_case(shape, kind, 0.2, 100 * seed + repeat))
        )
        for shape, kind in product(SHAPES, KINDS)
        if shape.num_classes > 2 or kind == "uniform"
        for repeat in range(shape.repeats)
    )
    table = print_table(
        "Other shapes, 20% injected", compare_tools(cases).groupby("name", sort=False).mean().reset_index()
    )
    yield check_target("other shapes: smallest lead", table["lead"].min(), at_least=-0.01)


PARTS: dict[str, Callable[[Path, int], Iterator[Row]]] = {
    "human": measure_human_errors,
    "models": measure_other_models,
    "review": measure_review,
    "injected": measure_injected_errors,
    "rare": measure_rare_errors,
    "test-sets": measure_test_sets,
    "shapes": measure_shapes,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path, help="with the files that docs/detection.md lists")
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--seed", type=int, default=0, help="of the review samples, the thinning and the networks")
    args = parser.parse_args()
    print_table("Targets", [row for part in args.parts for row in PARTS[part](args.directory, args.seed)])


if __name__ == "__main__":
    main()
