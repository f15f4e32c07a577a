"""The part of a confident joint that fits in a figure, selected from its nonzero cells."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cj_lightning.reporting.class_ranking import select_most_confused_classes
from cj_lightning.reporting.plots.fonts import format_class_name


@dataclass(frozen=True)
class JointSubmatrix:
    """`labels` are the classes of the rows; `is_diagonal` marks the cells where model and label agree."""

    values: NDArray[np.float64]
    is_diagonal: NDArray[np.bool_]
    labels: NDArray[np.int64]
    row_names: list[str]
    column_names: list[str]
    row_title: str
    column_title: str


def select_classes(cells: pd.DataFrame, class_names: Sequence[str], max_count: int, subset_size: int) -> JointSubmatrix:
    """Every class if there are at most `max_count`, else the `subset_size` most confused.

    `cells` has the columns given_label, true_label and calibrated, and position for one 2 x 2 joint per label.
    """
    row_count = len(class_names) if len(class_names) <= max_count else subset_size
    return (_select_from_binary_joints if "position" in cells else _select_from_joint)(cells, class_names, row_count)


def _select_from_joint(cells: pd.DataFrame, class_names: Sequence[str], row_count: int) -> JointSubmatrix:
    class_count = len(class_names)
    labels, other_columns, scope = select_most_confused_classes(cells, class_count, row_count), [], ""
    if row_count < class_count:
        other_columns, scope = ["others"], f" ({row_count} most confused of {class_count:,})"
    indices = np.full(class_count, row_count)
    indices[labels] = np.arange(row_count)
    values = np.zeros((row_count + 1, row_count + 1))
    np.add.at(values, (indices[cells["given_label"]], indices[cells["true_label"]]), cells["calibrated"].to_numpy())
    names = [format_class_name(class_names[label], label) for label in labels.tolist()]
    column_names = names + other_columns
    is_diagonal = np.eye(row_count, len(column_names), dtype=bool)
    values = values[:row_count, : len(column_names)]
    return JointSubmatrix(values, is_diagonal, labels, names, column_names, "Given label", f"Likely true label{scope}")


def _select_from_binary_joints(cells: pd.DataFrame, label_names: Sequence[str], row_count: int) -> JointSubmatrix:
    label_count = len(label_names)
    joints = np.zeros((label_count, 2, 2))
    joints[cells["position"], cells["given_label"], cells["true_label"]] = cells["calibrated"]
    values = joints[:, [1, 0, 0, 1], [1, 0, 1, 0]]
    column_names = ["present", "absent", "missing", "spurious"]
    labels = select_most_confused_classes(cells, label_count, row_count)
    scope = f" ({row_count} noisiest of {label_count:,})" if row_count < label_count else ""
    names = [format_class_name(label_names[label], label) for label in labels.tolist()]
    is_diagonal = np.tile([True, True, False, False], (row_count, 1))
    return JointSubmatrix(
        values[labels], is_diagonal, labels, names, column_names, "Label", f"The label is likely{scope}"
    )
