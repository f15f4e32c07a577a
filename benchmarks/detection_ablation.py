"""The effect of each constant of `NoiseModelConfig`, and a leave-one-file-out check of the ambiguity constants.

python -m benchmarks.detection_ablation DATA_DIRECTORY
"""

import argparse
import math
from dataclasses import fields, replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks import detection_data as data
from benchmarks.detection_cases import KINDS, SHAPES, make_case
from benchmarks.detection_data import Predictions, load_predictions
from benchmarks.detection_scores import Row, compute_f1, print_table
from cj_lightning.algorithms.evidence.top_k import compute_evidence
from cj_lightning.algorithms.noise_model.config import DEFAULT_CONFIG, NoiseModelConfig
from cj_lightning.algorithms.noise_model.model import NoiseModel, select_default_flags

# For each constant, a value that disables its effect, or else a much smaller one.
ABLATIONS = {
    "sample_size": 256,
    "round_count": 1,
    "anchor_exponent": 1,
    "sharpening": 1,
    "pair_discount": 0,
    "prior_row_count": 1e-3,
    "confusion_share": 0,
    "slope_weight": 0,
    "look_alike_weight": 0,
    "strength_offset": 0,
    "odds_multiplier": 1,
    "min_error_share": 0,
    "disagreement_log_odds": 0,
    "margin_weight": 0,
    "clean_slope": math.inf,
    "min_flag_probability": 0,
    "short_list_share": 0,
    "short_list_limit": 10**9,
}
GRID = {
    "slope_weight": (1.5, 2.5, 3.5),
    "look_alike_weight": (30, 55, 80),
    "strength_offset": (0.4, 0.7, 1.0),
    "odds_multiplier": (1.7, 2.15, 2.7),
}


class Case:
    def __init__(self, group: str, predictions: Predictions) -> None:
        self.group, self.name, self.is_wrong = group, predictions.name, predictions.is_wrong
        probs = torch.from_numpy(predictions.probs).float()
        self.class_count = probs.shape[1]
        self.evidence = compute_evidence(probs / probs.sum(1, keepdim=True), torch.from_numpy(predictions.given))

    def score(self, config: NoiseModelConfig) -> Row:
        model = NoiseModel.fit(self.evidence, self.class_count, config=config)
        error_probability, _ = model.compute_posterior(self.evidence)
        threshold = model.compute_short_list_threshold(error_probability, int(self.evidence.is_ranked_below().sum()))
        flagged = select_default_flags(error_probability, threshold, config).numpy()
        (rate, low, high), true_rate = model.estimate_noise_rate(error_probability), self.is_wrong.mean()
        scores = {
            "F1": compute_f1(flagged, self.is_wrong),
            "recall": (flagged & self.is_wrong).sum() / max(self.is_wrong.sum(), 1),
        }
        estimates = {"error": abs(rate - true_rate), "missed": not low <= true_rate <= high}
        return {"group": self.group, "name": self.name, "flags": flagged.sum()} | scores | estimates


def load_cases(directory: Path) -> list[Case]:
    files = {
        "human": data.HUMAN_FILES,
        "injected": [*data.INJECTED_FILES, data.HEAVY_FILE],
        "test sets": data.TEST_SET_FILES,
        "clean": [data.CLEAN_FILE],
    }
    cases = [Case(group, load_predictions(directory, name)) for group, names in files.items() for name in names]
    crowd = load_predictions(directory, data.CLEAN_MODEL_FILE)
    cases += [Case("thinned", data.thin_errors(crowd, rate, seed=0)) for rate in (0.01, 0.03)]
    for name in data.HUMAN_FILES[1:4]:
        cases += [Case("reshaped", each) for each in data.reshape_predictions(load_predictions(directory, name))]
    for shape, kind in product(SHAPES, KINDS):
        cases.append(
            Case("shapes", Predictions(shape.name, *(each.numpy() for each in make_case(shape, kind, 0.2, 0))))
        )
    return cases


def summarize_config(cases: list[Case], config: NoiseModelConfig) -> Row:
    table = pd.DataFrame([case.score(config) for case in cases])
    means = table.groupby("group").mean(numeric_only=True)
    return {
        **{f"{group} F1": means["F1"][group] for group in ("human", "reshaped", "thinned", "injected", "shapes")},
        "test recall": means["recall"]["test sets"],
        "rate error": table["error"].mean(),
        "intervals missed": table["missed"].sum(),
        "clean flags": int(means["flags"]["clean"]),
    }


def leave_one_file_out(cases: list[Case]) -> pd.DataFrame:
    """Score each file with the grid point that has the best mean of F1 minus rate error on the other files."""
    configs = [replace(DEFAULT_CONFIG, **dict(zip(GRID, values, strict=True))) for values in product(*GRID.values())]
    scores = [pd.DataFrame([case.score(config) for config in configs]) for case in cases]
    objectives = np.array([table["F1"] - table["error"] for table in scores])
    best_indices = (objectives.sum(0) - objectives).argmax(1)
    return pd.DataFrame(
        dict(table.loc[index, ["name", "F1", "error"]]) | {name: getattr(configs[index], name) for name in GRID}
        for table, index in zip(scores, best_indices, strict=True)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path, help="with the files that docs/detection.md lists")
    cases = load_cases(parser.parse_args().directory)
    configs = {"default": DEFAULT_CONFIG}
    for name in (each.name for each in fields(NoiseModelConfig)):
        configs[f"{name}={ABLATIONS[name]:g}"] = replace(DEFAULT_CONFIG, **{name: ABLATIONS[name]})
    print_table("Ablation", ({"config": name} | summarize_config(cases, config) for name, config in configs.items()))
    print_table(
        "Leave one file out",
        leave_one_file_out([each for each in cases if each.group in ("human", "injected", "thinned")]),
    )


if __name__ == "__main__":
    main()
