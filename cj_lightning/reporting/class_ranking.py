"""The classes to show when the joint is too large for a figure or the review page."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray


def select_most_confused_classes(cells: pd.DataFrame, class_count: int, max_count: int) -> NDArray[np.int64]:
    """Return all class indices if there are at most `max_count`, else that many, most confused first."""
    indices = np.arange(class_count)
    if class_count <= max_count:
        return indices
    errors = cells[cells["given_label"] != cells["true_label"]]
    if "position" in cells:  # one 2 x 2 joint per label
        error_counts = np.bincount(errors["position"], errors["calibrated"], class_count)
        return np.argsort(-error_counts, kind="stable")[:max_count]
    # Both classes of each of the largest off-diagonal cells; then other classes, if those are too few.
    pairs = errors.nlargest(max_count**2, "calibrated")[["given_label", "true_label"]].to_numpy()
    return pd.unique(np.concatenate([pairs.ravel(), cells["given_label"], indices]))[:max_count]
