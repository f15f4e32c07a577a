"""How the detection benchmarks score a report, and cleanlab on the same predictions."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores
from sklearn.metrics import average_precision_score

from cj_lightning import NoiseReport

Row = dict[str, object]


def compute_f1(flagged: np.ndarray, is_wrong: np.ndarray) -> float:
    return float(2 * (flagged & is_wrong).sum() / max(flagged.sum() + is_wrong.sum(), 1))


def find_cleanlab_flags(probs: np.ndarray, given: np.ndarray) -> np.ndarray:
    """cleanlab's default flags, after the smallest conversion that makes the input acceptable to it."""
    return find_label_issues(given.astype(np.int64), probs.astype(np.float64).clip(0, 1), n_jobs=1)


def compute_cleanlab_precision(probs: np.ndarray, given: np.ndarray, is_wrong: np.ndarray) -> float:
    """The average precision of whichever of cleanlab's two ranking scores does better here."""
    labels, values = given.astype(np.int64), probs.astype(np.float64).clip(0, 1)
    return max(
        float(average_precision_score(is_wrong, -get_label_quality_scores(labels, values, method=method)))
        for method in ("self_confidence", "normalized_margin")
    )


def score_report(report: NoiseReport, is_wrong: np.ndarray) -> Row:
    samples = report.samples
    return {
        "true rate": is_wrong.mean(),
        "noise_rate": report.noise_rate,
        "off-diagonal": report.off_diagonal_share,
        "F1": compute_f1(samples["flagged"].to_numpy(), is_wrong),
        "AP": average_precision_score(is_wrong, samples["error_probability"]),
    }


def print_table(title: str, rows: Iterable[Row] | pd.DataFrame) -> pd.DataFrame:
    table = pd.DataFrame(rows)
    print(f"\n{title}\n{table.to_string(index=False, float_format='{:.3f}'.format)}", flush=True)
    return table


def check_target(name: str, measured: float, *, at_least: float = -np.inf, at_most: float = np.inf) -> Row:
    """A row of the final table."""
    bound = f">= {at_least:.3g}" if np.isfinite(at_least) else f"<= {at_most:.3g}"
    verdict = "met" if at_least <= measured <= at_most else "MISSED"
    return {"target": name, "measured": float(measured), "bound": bound, "result": verdict}
