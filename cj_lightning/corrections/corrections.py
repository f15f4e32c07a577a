"""The public collection of review decisions."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Self, get_args, override

import pandas as pd

from cj_lightning.corrections.applying import ApplyOptions, apply_decisions
from cj_lightning.corrections.decisions import CORRECTION_COLUMNS, IDENTITY_COLUMNS, Action, ReviewDecision
from cj_lightning.corrections.files import read_decisions, read_replaced_decisions
from cj_lightning.corrections.locating import MissingPolicy
from cj_lightning.corrections.merging import ConflictPolicy, DecisionChain, build_chains, get_split
from cj_lightning.corrections.outcomes import build_outcome_table
from cj_lightning.corrections.report_matching import match_rows
from cj_lightning.data.class_names import ClassReference
from cj_lightning.data.dataset_items import FieldKey
from cj_lightning.data.sample_catalog import IdSource
from cj_lightning.data.sample_ids import parse_id_texts
from cj_lightning.pipeline.result import AuditResult
from cj_lightning.utilities import filesystem
from cj_lightning.utilities.csv_format import encode_csv
from cj_lightning.utilities.exceptions import Argument, InputError
from cj_lightning.utilities.filesystem import PathLike
from cj_lightning.utilities.validation import check_between, check_choice


class Corrections:
    """Review decisions: keep a label, change it, drop the sample, or send it for relabeling.

    Create one with `load` or `accept_suggestions`. It is immutable, and its length is the number of decided labels.
    """

    def __init__(self, decisions: Iterable[ReviewDecision] = (), on_conflict: ConflictPolicy = "error") -> None:
        self._chains = build_chains(decisions, on_conflict)

    @classmethod
    def load(
        cls,
        path: PathLike | Sequence[PathLike],
        class_names: Sequence[str] | None = None,
        *,
        on_conflict: ConflictPolicy = "error",
    ) -> Self:
        """Read a table with `id` and `label` columns, an edited issues.csv, or a Label Studio export.

        Args:
            path: A path or fsspec URL, or one per review round, earliest first. A directory stands for its
                corrections*.csv and issues.csv files, and those of its split directories, oldest first.
            class_names: In class order. By default, those of the report beside the file, or else the file's own.
                Other names must then be among the dataset's `classes`.
            on_conflict: If decisions conflict, raise ("error"), or warn and use the "later" one or "skip" both.

        Returns:
            The merged decisions of all files. Rows without a label are undecided and are skipped.

        Raises:
            InputError: A file is malformed, a class is unknown, or decisions conflict. The message names the row.

        Example:
            >>> pd.DataFrame({"id": [0, 1], "label": [1, "drop"]}).to_csv("memory://review.csv")
            >>> Corrections.load("memory://review.csv", class_names=["cat", "dog"])
            Corrections(keep=0, change=1, drop=1, relabel=0, auto=0)
        """
        paths = [path] if isinstance(path, str | os.PathLike) else path
        names = None if class_names is None else list(class_names)
        return cls((each for file in paths for each in read_decisions(file, names)), on_conflict)

    @classmethod
    def accept_suggestions(cls, report: AuditResult, *, min_probability: float) -> Self:
        """Accept suggested labels without review.

        Args:
            report: A report of any task except segmentation.
            min_probability: The lowest error probability, from 0 to 1, at which a flagged label is changed.

        Returns:
            One change per accepted suggestion, with the source "auto".

        Raises:
            InputError: `min_probability` is out of range, or the report is of segmentation masks.

        Example:
            >>> from cj_lightning import audit
            >>> report = audit([[0.99, 0.01]] * 50 + [[0.01, 0.99]] * 50, [1] + [0] * 49 + [1] * 50)
            >>> Corrections.accept_suggestions(report, min_probability=0.5).table["id"].tolist()
            [0]
        """
        check_between("min_probability", min_probability, 0, 1)
        if report.adapter.aggregates_rows:
            raise InputError("A mask has no suggested label to accept. Review it: keep, drop or relabel.")
        return cls(
            ReviewDecision(
                id=str(row["id"]),
                action="change",
                label=ClassReference(row["suggested_label"], row["suggested_name"]),
                given=ClassReference(row["given_label"], row["given_name"]),
                position=row.get("position"),
                attribute=row.get("attribute"),
                split=report.split,
                source="auto",
                **{name: row.get(name) for name in IDENTITY_COLUMNS},
                location="the accepted suggestions",
            )
            for row in report.issues[report.issues["error_probability"] >= min_probability].to_dict("records")
        )

    def merge(self, *later: Corrections, on_conflict: ConflictPolicy = "error") -> Corrections:
        """Combine these decisions with those of later rounds.

        Args:
            later: The later rounds, earliest first.
            on_conflict: As in `load`. A reviewer's decision replaces an automatic one without a conflict.

        Returns:
            A new `Corrections`.

        Raises:
            InputError: Decisions conflict, and `on_conflict` is "error".

        Example:
            >>> pd.DataFrame({"id": [0, 1], "label": [1, "drop"]}).to_csv("memory://review.csv")
            >>> first_round = Corrections.load("memory://review.csv")
            >>> first_round.merge(first_round) == first_round  # duplicates merge
            True
        """
        return Corrections((each for part in (self, *later) for each in part._decisions), on_conflict)

    def save(self, path: PathLike, *, on_conflict: ConflictPolicy = "error") -> None:
        """Atomically write a CSV file sorted by split and id, merged with the decisions that it already contains.

        Args:
            path: A path or fsspec URL.
            on_conflict: As in `load`; these decisions are later than the file's.

        Raises:
            InputError: Decisions conflict, or the file has content that would be lost. Nothing is written.

        Example:
            >>> pd.DataFrame({"id": [0, 1], "label": [1, "drop"]}).to_csv("memory://review.csv")
            >>> Corrections.load("memory://review.csv").save("memory://corrections.csv")
            >>> pd.read_csv("memory://corrections.csv")["label"].tolist()
            ['1', 'drop']
        """
        decisions = Corrections([*read_replaced_decisions(path), *self._decisions], on_conflict)._decisions
        filesystem.write_atomic(path, encode_csv(_build_table(decisions)))

    def apply(
        self,
        dataset: Any,
        *,
        split: str | Sequence[str] | None = None,
        ids: IdSource | None = None,
        target: FieldKey | None = None,
        on_missing: MissingPolicy = "error",
    ) -> Any:
        """Return the data with changed labels and without dropped samples. The argument is not modified.

        Args:
            dataset: A map-style dataset, a DataFrame, a Hugging Face `Dataset`, a list of items, or the labels alone
                as an array, tensor, Series or list.
            split: The split or splits whose decisions apply. Required for several splits without fingerprints.
            ids: If ids are not row indices: the key of an item's id, a function of the item, or an id per sample.
            target: The key or index of an item's label, or its column, if it cannot be inferred.
            on_missing: If a reviewed sample is not in the data, raise ("error"), or "skip" it and warn with the count.

        Returns:
            The same type as `dataset`. For a torch dataset, a `Subset` whose `indices` are the original row indices,
            and whose `targets` and `samples` are corrected too.

        Raises:
            InputError: A sample cannot be found with certainty, its label contradicts the decision, a class is
                unknown, or an option is required.

        Example:
            >>> pd.DataFrame({"id": [0, 1], "label": [1, "drop"]}).to_csv("memory://review.csv")
            >>> Corrections.load("memory://review.csv").apply([("a", 0), ("b", 0), ("c", 0)])
            [('a', 1), ('c', 0)]
        """
        check_choice("on_missing", on_missing, get_args(MissingPolicy))
        options = ApplyOptions(ids, target, on_missing, has_split=split is not None)
        return apply_decisions(dataset, self.select_chains(split), options)

    def select_chains(self, split: str | Sequence[str] | None) -> list[DecisionChain]:
        """Return the decisions about each label, for these splits or for all. This is not a stable interface."""
        if split is None:
            return self._chains
        splits = [split] if isinstance(split, str) else list(split)
        known_splits = sorted({each.split for each in self._decisions if each.split is not None})
        if known_splits and set(splits).isdisjoint(known_splits):
            problem = f"These decisions were made for {' and '.join(map(repr, known_splits))}; got {split!r}."
            raise InputError(f"{problem} Pass this dataset's split: ", Argument("split", known_splits[0]), ".")
        return [chain for chain in self._chains if any(step.split in splits for step in chain) or not get_split(chain)]

    def reviewed(self, report: AuditResult) -> pd.DataFrame:
        """Find the rows of a report that a reviewer has decided. Automatic decisions do not count.

        Args:
            report: A decision counts if its sample is in the report, with the reviewed or the corrected label.

        Returns:
            A table for `audit(..., reviewed=)`, with `id`, `position` for tokens and multilabel, `is_wrong` (whether
            the report's label is wrong), and `is_evidence` (False once decisions were applied to the audited labels).

        Example:
            >>> pd.DataFrame({"id": [0, 1], "label": [1, "drop"]}).to_csv("memory://review.csv")
            >>> from cj_lightning import audit
            >>> report = audit([[0.9, 0.1], [0.8, 0.2], [0.2, 0.8]], [0, 0, 1])
            >>> Corrections.load("memory://review.csv").reviewed(report)["id"].tolist()
            [0, 1]
        """
        chains = [chain for chain in self._chains if not chain[-1].is_automatic]
        return build_outcome_table(report, match_rows(chains, report), chains)

    @property
    def table(self) -> pd.DataFrame:
        """The decision in effect for each label, with the columns of corrections.csv and `action`."""
        decisions = [chain[-1] for chain in self._chains]
        return _build_table(decisions).assign(
            id=parse_id_texts([each.id for each in decisions]), action=[each.action for each in decisions]
        )

    def summary(self) -> dict[str, int]:
        """Count the decisions in effect.

        Returns:
            The count of each action and, as "auto", the count of decisions made without review.

        Example:
            >>> pd.DataFrame({"id": [0, 1], "label": [1, "drop"]}).to_csv("memory://review.csv")
            >>> Corrections.load("memory://review.csv").summary()
            {'keep': 0, 'change': 1, 'drop': 1, 'relabel': 0, 'auto': 0}
        """
        action_counts = Counter(chain[-1].action for chain in self._chains)
        automatic_count = sum(chain[-1].is_automatic for chain in self._chains)
        return {action: action_counts[action] for action in get_args(Action)} | {"auto": automatic_count}

    @property
    def _decisions(self) -> list[ReviewDecision]:
        return [step for chain in self._chains for step in chain]

    def __len__(self) -> int:
        return len(self._chains)

    @override
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Corrections) and self._chains == other._chains

    @override
    def __repr__(self) -> str:
        return f"Corrections({', '.join(f'{name}={count}' for name, count in self.summary().items())})"


def _build_table(decisions: list[ReviewDecision]) -> pd.DataFrame:
    columns = [*CORRECTION_COLUMNS, *dict.fromkeys(name for each in decisions for name in each.extra_cells)]
    table = pd.DataFrame([each.to_record() for each in decisions], columns=columns, dtype=object)
    if table[list(IDENTITY_COLUMNS)].isna().all(axis=None):
        table = table.drop(columns=list(IDENTITY_COLUMNS))
    return table.where(table.notna(), None)
