"""A reviewer's decision, and its row in a table."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from cj_lightning.data.class_names import ClassReference

Action = Literal["keep", "change", "drop", "relabel"]
type Cells = Mapping[str, str]  # by normalized column name

IDENTITY_COLUMNS = ("path", "fingerprint", "dataset_fingerprint")
CORRECTION_COLUMNS = (
    *("id", "position", "attribute", "split"),
    *("given_label", "given_name", "label", "label_name", "source"),
    *IDENTITY_COLUMNS,
)
ISSUE_COLUMNS = (
    *("id", "position", "attribute", "label", "given_name", "suggested_name", "error_probability"),
    *("given_label", "suggested_label", "split", "text"),
    *IDENTITY_COLUMNS,
)


class DecisionRow(NamedTuple):
    location: str  # the file and row, for error messages
    cells: Cells


@dataclass(frozen=True)
class ReviewDecision:
    id: str
    action: Action
    label: ClassReference | None = None  # the label after the decision
    given: ClassReference | None = None  # the label that was reviewed
    position: int | None = None
    attribute: str | None = None
    split: str | None = None
    source: str = "review"
    path: str | None = None
    fingerprint: str | None = None
    dataset_fingerprint: str | None = None
    extra_cells: Cells = field(default_factory=dict, compare=False)  # from the user's own columns
    location: str = field(default="", compare=False)

    @property
    def is_automatic(self) -> bool:
        return self.source == "auto"

    def to_record(self) -> dict[str, object]:
        """Return the decision's row of corrections.csv. A name that only repeats the index is omitted."""
        given, label = self.given or ClassReference(), self.label or ClassReference()
        given_name, label_name = (None if each.name == str(each.index) else each.name for each in (given, label))
        label_cell = self.action if self.label is None else label.index
        values = (self.id, self.position, self.attribute, self.split, given.index, given_name, label_cell, label_name)
        identity = (self.path, self.fingerprint, self.dataset_fingerprint)
        return {**self.extra_cells, **dict(zip(CORRECTION_COLUMNS, (*values, self.source, *identity), strict=True))}
