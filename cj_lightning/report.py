"""The report that users hold: an `AuditResult` that can also plot, save and export itself."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Self, override

import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from cj_lightning.corrections.corrections import Corrections
from cj_lightning.data.sample_catalog import IdSource
from cj_lightning.pipeline.combination import combine_results
from cj_lightning.pipeline.flagging import FlagPolicy
from cj_lightning.pipeline.result import AuditResult, get_fields
from cj_lightning.pipeline.review import select_review_sample
from cj_lightning.reporting import export, text
from cj_lightning.reporting.loading import load_result
from cj_lightning.reporting.review import label_studio, page
from cj_lightning.reporting.review.previews import PreviewFunction, Tokenizer
from cj_lightning.reporting.review.queue import DEFAULT_QUEUE_LIMIT, build_queue
from cj_lightning.utilities.exceptions import InvalidArgumentError
from cj_lightning.utilities.filesystem import PathLike, write_atomic
lazy from cj_lightning.reporting.plots.joint import plot_joint


class NoiseReport(AuditResult):
    """What `audit`, `ConfidentJoint.report` and `LabelNoiseMonitor.reports` return. It is immutable.

    Attributes:
        noise_rate, noise_rate_interval: the estimated fraction of wrong labels, and the range that the data allow.
        review_sample_size: decided rows of `sample_for_review`. If any, the range is a confidence interval.
        accuracy, estimated_true_accuracy: of the predictions, against the given and against the true labels.
        informative, withheld_reason: False and the cause, such as a model near chance, if the estimate is NaN.
        thresholds: (K,) of the confident joint; (L, 2) for multilabel.
        exact: whether `counts` is the exact two-pass joint.
        left_out: the number of invalid rows that the monitor skipped.
        duplicates: a DataFrame of near-duplicate pairs if features were audited, else None.
        layer: "input", "output" or the submodule from which `audit_model` judged the labels.
        class_names, split: what was audited.

    >>> from cj_lightning import audit
    >>> report = audit([[0.9, 0.1], [0.1, 0.9]] * 50, [1, 1] + [0, 1] * 49)
    >>> report.counts.tolist(), report.reflag(budget=1).issues["id"].tolist()
    ([[49, 0], [1, 50]], [0])
    """

    @classmethod
    def from_result(cls, result: AuditResult) -> Self:
        return cls(**get_fields(result))

    @classmethod
    def load(cls, directory: PathLike) -> Self:
        """Read the report that `save`, the monitor or the command wrote to a directory or fsspec URL.

        A directory of release 0.1.0 has only the flagged rows, so its report cannot be reflagged or combined.

        Raises:
            ValueError: there is no report in `directory`, or it is damaged.

        >>> from cj_lightning import audit
        >>> _ = audit([[0.9, 0.1], [0.1, 0.9]] * 50, [1, 1] + [0, 1] * 49).save("memory://report")
        >>> len(NoiseReport.load("memory://report").samples)
        100
        """
        return cls.from_result(load_result(directory))

    @classmethod
    def combine(cls, reports: Iterable[NoiseReport]) -> Self:
        """Join folds (disjoint ids) and average seeds (shared ids), by sample.

        Returns:
            A report with the default flags, sorted by id. Its joint is a weighted sum, so `exact` is False.

        Raises:
            ValueError: the reports are of different data, or one has no estimate or includes decisions.

        >>> from cj_lightning import audit
        >>> preds, target = [[0.9, 0.1], [0.1, 0.9]] * 50, [1, 1] + [0, 1] * 49
        >>> folds = [audit(preds, target, ids=range(start, start + 100)) for start in (0, 100)]
        >>> NoiseReport.combine(folds).issues["id"].tolist()
        [0, 100]
        """
        return cls.from_result(combine_results(list(reports)))

    def reflag(self, *, budget: int | None = None, min_probability: float | None = None) -> Self:
        """A copy that flags the `budget` most suspect rows, or those with at least `min_probability`.

        Raises:
            ValueError: an argument is out of range.
        """
        return FlagPolicy.from_options(None, budget, min_probability).apply(self)

    def sample_for_review(self, count: int, seed: int = 0) -> pd.DataFrame:
        """Draw the unreviewed rows whose review best calibrates the estimate.

        Decide them in order, and record kept labels too. `with_corrections` recognizes the sample from the decisions
        alone, from about 30 rows on, and then gives a 95% confidence interval.

        Args:
            count: the number of rows; 200 is usually enough.
            seed: selects one of 1,024 samples. With the same seed, a smaller sample is the start of a larger one.

        Returns:
            Rows of `samples`, in the order of review.

        Raises:
            ValueError: `count` or `seed` is not a non-negative integer.
        """
        for parameter, value in {"count": count, "seed": seed}.items():
            if not isinstance(value, Integral) or value < 0:
                raise InvalidArgumentError(parameter, "a non-negative integer", value)
        self.check_has_all_rows()
        return self.build_row_table(select_review_sample(self, count, seed))

    def with_corrections(self, corrections: Corrections | PathLike | Sequence[PathLike]) -> Self:
        """A copy whose probabilities, flags and noise rate are recalibrated by review decisions.

        A decided row has the `error_probability` 0 if kept, else 1, and is not flagged. The noise rate still
        describes the audited labels, decided ones included. Automatic decisions are no evidence.

        Args:
            corrections: decisions, or their files. They add to those that this report already has.

        Raises:
            ValueError: a file is invalid.

        >>> from cj_lightning import audit
        >>> report = audit([[0.9, 0.1], [0.1, 0.9]] * 50, [1, 0] * 5 + [0, 1] * 45)
        >>> report.top(8)[["id"]].assign(label="keep").to_csv("memory://decisions.csv")
        >>> reviewed = report.with_corrections("memory://decisions.csv")
        >>> round(report.remaining_error_count), round(reviewed.remaining_error_count)
        (10, 0)
        """
        if not isinstance(corrections, Corrections):
            corrections = Corrections.load(corrections, self.class_names)
        policy = FlagPolicy.from_options(**self.flag_options)
        return policy.apply(self, self.row_scores.flagged if policy.rule else None, corrections.reviewed(self))

    def headline(self) -> str:
        """The estimate and the number of flags, in one line."""
        return text.format_headline(self)

    @override
    def __repr__(self) -> str:
        return text.format_summary(self)

    def plot(self, ax: Axes | None = None) -> Figure:
        """Draw the calibrated joint as a heatmap, on `ax` or on a new figure, and return the figure."""
        return plot_joint(self, ax)

    def save(
        self,
        folder: PathLike,
        dataset: object = None,
        preview: PreviewFunction | None = None,
        *,
        ids: IdSource | None = None,
        tokenizer: Tokenizer | None = None,
        limit: int | None = DEFAULT_QUEUE_LIMIT,
    ) -> dict[str, str]:
        """Write the tables, the review page and summary.json.

        Args:
            folder: a directory or fsspec URL.
            dataset: each suspect is shown by fetching `dataset[id]`.
            preview: turns that item, or without a dataset the id, into an image, a text or a list of tokens.
            ids: as in `with_dataset`, if the report's ids cannot be found in `dataset`.
            tokenizer: decodes token ids for previews.
            limit: the maximum number of suspects on the page; None for all.

        Returns:
            The paths of the files, by kind: "issues", "classes", "pairs", "matrix", "review", "state" and "summary".

        Raises:
            ValueError: `dataset` is not the audited one, or `limit` is below 1.
        """
        return export.save_report(
            self._link_dataset(dataset, ids), folder, dataset, preview, tokenizer=tokenizer, limit=limit
        )

    def write_review(
        self,
        path: PathLike,
        dataset: object = None,
        preview: PreviewFunction | None = None,
        *,
        ids: IdSource | None = None,
        tokenizer: Tokenizer | None = None,
        limit: int | None = DEFAULT_QUEUE_LIMIT,
    ) -> None:
        """Write only the review page, to the file `path`. The other arguments and the errors are those of `save`."""
        write_atomic(path, page.render_page(self._link_dataset(dataset, ids), dataset, preview, tokenizer, limit))

    def to_label_studio(
        self,
        folder: PathLike,
        dataset: object = None,
        preview: PreviewFunction | None = None,
        *,
        ids: IdSource | None = None,
        tokenizer: Tokenizer | None = None,
        image_url: str | None = None,
        limit: int | None = DEFAULT_QUEUE_LIMIT,
    ) -> dict[str, str]:
        """Write Label Studio's tasks.json and config.xml, and return their paths as "tasks" and "config".

        Previews are embedded, unless `image_url` is a pattern such as "https://example.com/images/{id}.jpg".
        The other arguments and the errors are those of `save`.
        """
        queue = build_queue(self._link_dataset(dataset, ids), dataset, preview, tokenizer, limit)
        return label_studio.write_queue(queue, folder, image_url)

    def _link_dataset(self, dataset: object, ids: IdSource | None) -> Self:
        """The monitor has already linked its reports, when their samples were as the model saw them."""
        return self if self.catalog is not None and ids is None else self.with_dataset(dataset, ids)
