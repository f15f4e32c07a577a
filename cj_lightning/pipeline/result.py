"""The pipeline's output: the joint, the estimate and the score of each row."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, override

import numpy as np
import pandas as pd
from torch import Tensor

from cj_lightning.algorithms.confident_learning.joint import SparseJoint, normalize_joint, normalize_rows
from cj_lightning.data.conversion import convert_class_names
from cj_lightning.data.dataset_views import is_map_style, unwrap_dataset
from cj_lightning.data.fingerprints import DatasetFingerprint
from cj_lightning.data.sample_catalog import DatasetCatalog, IdSource, SampleCatalog, link_ids
from cj_lightning.data.sample_ids import find_rows
from cj_lightning.data.stored_samples import read_stored_samples
from cj_lightning.data.tasks import IGNORE_INDEX, TaskAdapter, TaskName
from cj_lightning.pipeline.row_scores import RowScores
from cj_lightning.pipeline.serialization import deserialize_adapter, serialize_adapter
from cj_lightning.pipeline.tables import TableBuilder
from cj_lightning.utilities.exceptions import InputError
from cj_lightning.utilities.validation import check_state_format

NEAR_CHANCE_REASON = "not informative yet: the model is too close to chance to judge labels"
INPUT_LAYER, OUTPUT_LAYER = "input", "output"
_STATE_FORMAT = 1
_PASS_COLUMNS = ["number", "epoch", "step", "off_diagonal_share", "noise_rate", "counted", "memorising"]


class PassJoint(NamedTuple):
    """The fields of an `AuditResult` that describe a single pass."""

    sparse_joint: SparseJoint
    thresholds: Tensor
    exact: bool


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class AuditResult:
    """The data of a `NoiseReport`. Tables and dense matrices are built on first access."""

    adapter: TaskAdapter
    class_names: list[str]
    thresholds: Tensor
    sparse_joint: SparseJoint
    row_scores: RowScores
    withheld_reason: str | None
    noise_rate: float
    noise_rate_interval: tuple[float, float]
    synonyms: list[tuple[int, int]] = field(default_factory=list)
    accuracy: float
    estimated_true_accuracy: float
    max_flag_threshold: float = 1.0  # rows with a higher error probability are always among the default flags
    correction_share: float = 1.0  # of the wrong labels that the model disagrees with, those that it corrects
    prior_interval: tuple[float, float] | None = None  # `noise_rate_interval` before any decision
    review_sample_size: int = 0
    flag_options: dict[str, Any] = field(default_factory=dict)  # of `FlagPolicy.from_options`
    exact: bool = True
    left_out: int = 0
    split: str | None = None
    pass_records: list[dict[str, Any]] = field(default_factory=list)
    uncounted_joint: PassJoint | None = None  # of the latest pass, if `sparse_joint` is that of an earlier one
    input_ids: np.ndarray | None = None  # the id of each sample that `audit` received, in order
    catalog: SampleCatalog | None = None
    duplicates: pd.DataFrame | None = None
    stored_class_rates: np.ndarray | None = None  # set if only the flagged rows were stored
    layer: str | None = None  # from which `audit_model` judged the labels

    @property
    def task(self) -> TaskName:
        """The task's name, such as "multiclass"."""
        return self.adapter.name

    @property
    def informative(self) -> bool:
        """Whether there is an estimate. If not, `withheld_reason` gives the cause."""
        return self.withheld_reason is None

    @property
    def num_samples(self) -> int:
        """The number of samples, tokens or pixels in the joint."""
        return self.adapter.count_samples(self.sparse_joint.label_counts)

    @property
    def num_flagged(self) -> int:
        """The number of rows in `issues`."""
        return int(np.count_nonzero(self.row_scores.flagged))

    @property
    def remaining_error_count(self) -> float:
        """The expected number of wrong labels among the rows of `samples` that are not reviewed; NaN if withheld."""
        scores, is_known = self.row_scores, self.informative and self.stored_class_rates is None
        return float(scores.error_probability.sum(dtype=float, where=~scores.reviewed)) if is_known else np.nan

    @property
    def off_diagonal_share(self) -> float:
        """The off-diagonal fraction of the calibrated joint, which counts the model's mistakes as label errors."""
        return self.sparse_joint.off_diagonal_share

    @cached_property
    def counts(self) -> Tensor:
        """The (K, K) int64 confident joint, with given labels in rows; (L, 2, 2) for multilabel."""
        return self.adapter.split_groups(self.sparse_joint.to_dense(calibrate=False))

    @cached_property
    def calibrated(self) -> Tensor:
        """`counts` as float64, with each row scaled to the number of samples that have its label."""
        return self.adapter.split_groups(self.sparse_joint.to_dense(calibrate=True))

    @property
    def joint(self) -> Tensor:
        """P(given, true), given labels in rows."""
        return normalize_joint(self.calibrated)

    @property
    def noise_matrix(self) -> Tensor:
        """P(given | true), given labels in rows."""
        return normalize_rows(self.calibrated.mT).mT

    @property
    def inverse_noise_matrix(self) -> Tensor:
        """P(true | given), given labels in rows."""
        return normalize_rows(self.calibrated)

    @property
    def given_prior(self) -> Tensor:
        """(K,): P(given)."""
        return self.joint.sum(-1)

    @property
    def true_prior(self) -> Tensor:
        """(K,): P(true)."""
        return self.joint.sum(-2)

    @cached_property
    def cells(self) -> pd.DataFrame:
        """The non-zero cells of `counts` and `calibrated`, for any number of classes."""
        return self._tables.build_cells()

    @cached_property
    def samples(self) -> pd.DataFrame:
        """A row per sample; per token, per image, or per sample and label in those tasks."""
        return self.build_row_table(slice(None))

    @cached_property
    def issues(self) -> pd.DataFrame:
        """The flagged rows of `samples`, by descending error probability."""
        return self.top(None)

    def top(self, limit: int | None) -> pd.DataFrame:
        """The first `limit` rows of `issues`, without building the rest."""
        return self.build_row_table(self.row_scores.rank_rows(np.flatnonzero(self.row_scores.flagged), limit))

    @cached_property
    def outliers(self) -> pd.DataFrame:
        """The rows of `samples` that belong to no class, by descending `outlier_score`. Empty without features."""
        table = self.build_row_table(np.flatnonzero(self.row_scores.find_outliers()))
        return table.sort_values("outlier_score", ascending=False, kind="stable") if len(table) else table

    def get_neighbors(self, id: int | str) -> pd.DataFrame:
        """The rows of `samples` whose features are nearest to those of the sample `id`, nearest first.

        Raises:
            ValueError: the report was not made from features, or no sample has this id.
        """
        scores = self.row_scores
        rows = np.flatnonzero(scores.ids == id)
        if scores.neighbor_ids is None or not len(rows):
            raise InputError(f"This report has no neighbors for the id {id!r}. They come from audit_features.")
        return self.build_row_table(find_rows(scores.ids, None, scores.neighbor_ids[rows[0]], None))

    @cached_property
    def ranking(self) -> pd.DataFrame:
        """Whole samples, sequences or images, ranked by their highest error probability."""
        return self._tables.build_ranking()

    @cached_property
    def classes(self) -> pd.DataFrame:
        """A row per class (per label for multilabel). `noise_rate` is the fraction of its labels that are wrong."""
        return self._tables.build_classes(self.noise_rate, self.stored_class_rates)

    @cached_property
    def pairs(self) -> pd.DataFrame:
        """The (given, suggested) pairs of the flagged rows, by descending expected number of errors.

        `same_class` marks two classes that the model does not separate; those are listed even without flags.
        """
        return self._tables.build_pairs(self.synonyms)

    @cached_property
    def passes(self) -> pd.DataFrame:
        """The monitor's passes so far. The scores are based on the `counted` ones."""
        return pd.DataFrame(self.pass_records, columns=_PASS_COLUMNS)

    def with_latest_joint(self) -> Self:
        """A copy whose `counts`, `calibrated` and noise matrices are those of the latest pass, even if memorized."""
        if self.uncounted_joint is None:
            return self
        return replace(self, uncounted_joint=None, **self.uncounted_joint._asdict())

    def suspect_mask(self, id: int | str) -> np.ndarray:
        """A coarse boolean grid over the segmented image `id`, True where the model contradicts the labels.

        Raises:
            ValueError: the task is not segmentation, or no image has this id.
        """
        rows = np.flatnonzero(self.row_scores.ids == id)
        if self.row_scores.suspect_bits is None or not len(rows):
            raise InputError(f"This {self.task} report has no suspect pixels for the id {id!r}.")
        return np.unpackbits(self.row_scores.suspect_bits[rows[0]], axis=-1).astype(bool)

    def summary(self) -> dict[str, Any]:
        """The headline figures, as values that JSON can hold."""
        figures = {
            "task": self.task,
            "split": self.split,
            "num_samples": self.num_samples,
            "num_classes": len(self.class_names),
            "informative": self.informative,
            "withheld_reason": self.withheld_reason,
            "noise_rate": self.noise_rate,
            "noise_rate_interval": list(self.noise_rate_interval) if self.informative else None,
            "review_sample_size": self.review_sample_size,
            "remaining_error_count": self.remaining_error_count,
            "accuracy": self.accuracy,
            "estimated_true_accuracy": self.estimated_true_accuracy if self.informative else None,
            "off_diagonal_share": self.off_diagonal_share,
            "num_flagged": self.num_flagged,
            "exact": self.exact,
            "left_out": self.left_out,
            "counted_passes": [record["number"] for record in self.pass_records if record["counted"]],
        } | self._summarize_features()
        return {name: None if pd.isna(value) is True else value for name, value in figures.items()}

    def _summarize_features(self) -> dict[str, Any]:
        summary = {} if self.layer is None else {"layer": self.layer}
        if self.duplicates is None:
            return summary
        return summary | {
            "num_outliers": int(self.row_scores.find_outliers().sum()),
            "num_duplicate_pairs": len(self.duplicates),
            "num_conflicting_duplicate_pairs": int(self.duplicates["labels_conflict"].sum()),
            "num_cross_split_duplicate_pairs": int(self.duplicates["crosses_splits"].sum()),
        }

    def check_has_all_rows(self) -> None:
        if self.stored_class_rates is not None:
            raise InputError("This report was saved by release 0.1.0, with only its flagged rows. Run the audit again.")

    def withhold_estimate(self, reason: str) -> Self:
        """A copy without estimate or flags. `reason` reads "short title: cause and fix", without a final period."""
        row_scores = replace(self.row_scores, flagged=np.zeros_like(self.row_scores.flagged))
        withheld = replace(self, withheld_reason=reason, row_scores=row_scores, estimated_true_accuracy=np.nan)
        return replace(withheld, noise_rate=np.nan, noise_rate_interval=(np.nan, np.nan))

    def build_row_table(self, rows: np.ndarray | slice) -> pd.DataFrame:
        """These rows of `samples`, without building the rest."""
        identity_columns = self._build_identity_columns(self.row_scores.ids[rows], not isinstance(rows, slice))
        return self._tables.build_rows(rows, identity_columns)

    def with_dataset(self, dataset: object, ids: IdSource | None = None) -> Self:
        """A copy whose rows have the `path`, `text` and `fingerprint` of their samples in `dataset`.

        Args:
            dataset: the audited data: a map-style dataset, a DataFrame or a list.
            ids: a key, a function of an item, or a sequence. By default the report's ids are looked up among the
                dataset's indices and columns; the copy has no new column if they are not found.

        Raises:
            ValueError: `ids` does not name each of the report's samples exactly once.
        """
        if not is_map_style(dataset):
            return self
        catalog = DatasetCatalog(read_stored_samples(unwrap_dataset(dataset).base))
        return self.with_catalog(link_ids(catalog, dataset, *self.get_sample_labels(), ids, self.input_ids))

    def with_catalog(self, catalog: SampleCatalog | None) -> Self:
        """A copy with this catalog. Unnamed classes take the names that the dataset stores as labels."""
        (ids, labels), names = self.get_sample_labels(), self.class_names
        if catalog is not None and labels is not None and names == list(map(str, range(len(names)))):
            stored_names = catalog.infer_class_names(ids, labels)
            names = convert_class_names(stored_names.get(index, name) for index, name in enumerate(names)) or names
        return replace(self, catalog=catalog, class_names=names)

    def get_sample_labels(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The distinct ids and, if a sample has a single label, their given labels."""
        scores = self.row_scores
        if self._has_single_labels:
            return scores.ids, scores.given.astype(np.int64)
        return pd.unique(scores.ids), None

    @cached_property
    def dataset_fingerprint(self) -> str | None:
        """The length and label sequence of the dataset that the ids index. None if they are not its indices."""
        if self.catalog is not None and self.catalog.dataset_fingerprint is not None:
            return self.catalog.dataset_fingerprint
        if (sequence := self.get_label_sequence()) is None:
            return None
        return DatasetFingerprint.compute(len(sequence), sequence if self._has_single_labels else None).format()

    def get_label_sequence(self) -> np.ndarray | None:
        """The given labels by id, or zeros if a sample has several. None unless the ids are 0 to N - 1."""
        ids, labels = self.get_sample_labels()
        all_ids = ids if self.input_ids is None else self.input_ids
        if self.stored_class_rates is not None:
            return None
        is_in_range = all_ids.dtype.kind == "i" and all_ids.min() == 0 and all_ids.max() < len(all_ids)
        if not is_in_range or not np.bincount(all_ids).all():
            return None
        sequence = np.full(all_ids.max() + 1, IGNORE_INDEX)
        sequence[ids] = 0 if labels is None else labels
        return sequence

    @property
    def _has_single_labels(self) -> bool:
        return self.row_scores.position is None and not self.adapter.aggregates_rows

    def _build_identity_columns(self, ids: np.ndarray, with_fingerprints: bool) -> dict[str, object]:
        columns: dict[str, object] = {}
        if (catalog := self.catalog) is not None:
            columns |= catalog.dataset.describe_samples(catalog.find_indices(ids), with_fingerprints=with_fingerprints)
        if self.dataset_fingerprint is not None:
            columns["dataset_fingerprint"] = pd.Categorical.from_codes(
                np.zeros(len(ids), np.int8), [self.dataset_fingerprint]
            )
        return columns

    @cached_property
    def _tables(self) -> TableBuilder:
        return TableBuilder(self.adapter, self.class_names, self.sparse_joint, self.row_scores)

    @override
    def __getstate__(self) -> dict[str, Any]:
        """A versioned state that names no internal class, and holds no cached table.

        report.npz stores it, so the field names are stored keys: a renamed field needs a mapping in `from_state`.
        """
        parts: dict[str, object] = {
            "sparse_joint": get_fields(self.sparse_joint),
            "row_scores": get_fields(self.row_scores),
        }
        if (joint := self.uncounted_joint) is not None:
            parts["uncounted_joint"] = (get_fields(joint.sparse_joint), *joint[1:])
        parts["catalog"] = self.catalog and self.catalog.get_state()
        return get_fields(self) | parts | {"format": _STATE_FORMAT, "adapter": serialize_adapter(self.adapter)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(AuditResult.from_state(state)))

    @staticmethod
    def from_state(state: dict[str, Any]) -> AuditResult:
        """The inverse of `__getstate__`, also after JSON has turned its tuples into lists."""
        check_state_format("report state", state, _STATE_FORMAT)
        joint, prior_interval = state["uncounted_joint"], state["prior_interval"]
        parts: dict[str, Any] = {
            "adapter": deserialize_adapter(state["adapter"]),
            "sparse_joint": SparseJoint(**state["sparse_joint"]),
            "row_scores": RowScores(**state["row_scores"]),
            "uncounted_joint": joint and PassJoint(SparseJoint(**joint[0]), *joint[1:]),
            "catalog": state["catalog"] and SampleCatalog.from_state(state["catalog"]),
            "noise_rate_interval": tuple(state["noise_rate_interval"]),
            "prior_interval": prior_interval and tuple(prior_interval),
            "synonyms": list(map(tuple, state["synonyms"])),
        }
        return AuditResult(**{name: value for name, value in (state | parts).items() if name != "format"})


def get_fields(instance: AuditResult | SparseJoint | RowScores) -> dict[str, Any]:
    """Like `dataclasses.asdict`, without copies or recursion."""
    return {each.name: getattr(instance, each.name) for each in fields(instance)}
