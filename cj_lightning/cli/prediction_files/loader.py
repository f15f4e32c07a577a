"""One or two prediction files to the arguments of `audit`."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from cj_lightning.cli.prediction_files import features, labels
from cj_lightning.cli.prediction_files.fields import FileField
from cj_lightning.cli.prediction_files.ids import check_same_ids, parse_ids
from cj_lightning.cli.prediction_files.previews import create_preview_loader
from cj_lightning.cli.prediction_files.readers import LoadOptions, PredictionFile, open_prediction_file
from cj_lightning.cli.prediction_files.sample_columns import select_sample_columns
from cj_lightning.cli.prediction_files.scores import read_table_scores
from cj_lightning.data.class_names import format_names
from cj_lightning.data.field_names import EXPLICIT_ID_NAMES, FILE_SCORE_NAMES, ID_NAMES, PREVIEW_NAMES, SPLIT_NAMES
from cj_lightning.utilities.csv_format import normalize_name
from cj_lightning.utilities.exceptions import InputError, InvalidFileError


@dataclass(frozen=True)
class LoadedPredictions:
    preds: np.ndarray | list[np.ndarray]
    target: np.ndarray | list[np.ndarray]
    ids: np.ndarray | None
    class_names: list[str] | None
    ignore_index: int | None  # None if `target` already has `IGNORE_INDEX` in its place
    preview: Callable[[object], object] | None  # called with an id
    samples: pd.DataFrame | None  # the columns that identify the samples, if the labels are in a table
    splits: np.ndarray | None  # only with features
    has_probability_names: bool
    row_numbers: Sequence[int]  # of each sample, as a spreadsheet shows them; an array's indices
    description: str  # the field selected for each role


def load_predictions(score_path: Path, label_path: Path | None, options: LoadOptions) -> LoadedPredictions:
    """Read the scores from `score_path`, and the labels, ids and previews from `label_path` if given."""
    label_schema = options.create_label_schema()
    score_file = open_prediction_file(score_path, options.create_score_schema() if label_path else label_schema)
    label_file = open_prediction_file(label_path, label_schema) if label_path else score_file
    id_field, preview_field = (
        open_prediction_file(Path(name), label_schema).unnamed_field
        if name is not None and Path(name).suffix in (".npy", ".txt")
        else label_file.find_field(default_names, name)
        for default_names, name in ((ID_NAMES, options.ids), (PREVIEW_NAMES, options.previews))
    )
    label_field = (label_path and label_file.unnamed_field) or labels.find_label_field(label_file, options.label)
    split_field = label_file.find_field(SPLIT_NAMES) if options.has_features else None
    default_ids, note = None, ""
    if label_field:
        label_field, unlabeled_rows = labels.prepare_labels(label_field, score_file, options)
        if len(unlabeled_rows):
            note = f". Rows skipped for having no label: {len(unlabeled_rows):,}, from row {unlabeled_rows[0]}"
        fields = (label_field, id_field, preview_field, split_field)
        if note and isinstance(table := score_file.fields, pd.DataFrame) and _are_from(fields, score_path):
            # The other cells of such a row may be empty too, or a note below the table.
            default_ids = np.flatnonzero(~table.index.isin(unlabeled_rows))
            score_file = replace(score_file, fields=table.iloc[default_ids])
            label_field, id_field, preview_field, split_field = (
                field and field.select(default_ids) for field in fields
            )
    label_texts = labels.list_label_texts(label_file, label_field)
    other_fields = [label_field, id_field, preview_field, split_field]
    score_field, class_names = _read_scores(score_file, options, other_fields, label_texts)
    if options.has_features and label_field:
        class_names = class_names or features.list_class_names(label_field)
    label_field = label_field or labels.read_multilabel_columns(label_file, class_names)
    _check_lengths(score_field, (label_field, id_field, preview_field, split_field))
    if label_path and (score_id_field := score_file.find_field(EXPLICIT_ID_NAMES)):
        if id_field:
            check_same_ids(id_field, score_id_field)
        id_field = id_field or score_id_field
    if class_names and options.class_names is None:
        class_names = labels.match_label_spelling(class_names, label_texts)
    ids, preds = parse_ids(id_field) if id_field else default_ids, score_field.to_array(sequence_ndim=2)
    target, ignore_index = labels.parse_labels(label_field, class_names, options.ignore_index)
    if options.label is None and not options.has_features:
        labels.check_not_predicted(label_file, label_field, target, preds)
    preview = create_preview_loader(preview_field, ids, is_requested=bool(options.previews)) if preview_field else None
    roles: dict[str, FileField | None] = {
        "features" if options.has_features else "scores": score_field,
        "labels": label_field,
    }
    roles |= {"ids": id_field, "previews": preview_field, "splits": split_field}
    return LoadedPredictions(
        preds=preds,
        target=target,
        ids=ids,
        class_names=class_names,
        ignore_index=ignore_index,
        preview=preview,
        samples=select_sample_columns(label_file, label_field.name, id_field),
        splits=split_field.to_texts(allow_empty=True).to_numpy() if split_field else None,
        has_probability_names=bool(re.match(r"(y_)?(pred_|predicted_)?prob", normalize_name(score_field.name or ""))),
        row_numbers=score_file.fields.index if isinstance(score_file.fields, pd.DataFrame) else range(len(preds)),
        description=", ".join(f"{role} from {field}" for role, field in roles.items() if field) + note,
    )


def _are_from(fields: Iterable[FileField | None], path: Path) -> bool:
    return all(field.path == path for field in fields if field)


def _check_lengths(score_field: FileField, fields: Iterable[FileField | None]) -> None:
    for field in filter(None, fields):
        if len(field.values) != len(score_field.values):
            problem = f"{score_field} has {len(score_field.values):,} rows, but {field} has {len(field.values):,}."
            raise InputError(f"{problem} They must list the same samples in the same order.")


def _read_scores(
    file: PredictionFile, options: LoadOptions, other_fields: list[FileField | None], label_texts: list[str]
) -> tuple[FileField, list[str] | None]:
    """Return the scores and the class names."""
    class_names = options.class_names or None
    used_names = {field.name for field in other_fields if field and field.path == file.path}
    if isinstance(file.fields, pd.DataFrame) and not options.has_features:
        used_names |= {name for name in file.fields if normalize_name(name) in ID_NAMES}
        table = file.fields.drop(columns=used_names.difference(label_texts), errors="ignore")
        return read_table_scores(table, file.path, options.scores, class_names, label_texts)
    if options.has_features:
        scores = features.read_features(file, options.scores, used_names)
    elif field := file.unnamed_field or file.find_field(FILE_SCORE_NAMES, options.scores):
        scores = field
    else:
        fix = "Pass --scores, or --features to audit embeddings."
        raise InvalidFileError(file.path, f"found no scores among {format_names(list(file.fields))}. {fix}")
    if class_names is None and (name_field := file.find_field(("class_names", "classes"))):
        class_names = name_field.values.astype(str).tolist()
    return scores, class_names
