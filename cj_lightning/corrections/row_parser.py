"""Table rows to decisions."""

import difflib
import re
import unicodedata
from collections.abc import Iterator, Sequence

from cj_lightning.corrections.decisions import (
    CORRECTION_COLUMNS,
    IDENTITY_COLUMNS,
    ISSUE_COLUMNS,
    Action,
    Cells,
    DecisionRow,
    ReviewDecision,
)
from cj_lightning.data.class_names import ClassNameResolver, ClassReference
from cj_lightning.data.tasks import PRESENCE_NAMES
from cj_lightning.utilities.csv_format import normalize_name, parse_integer
from cj_lightning.utilities.exceptions import Argument, InputError, InvalidFileError, prefix_error_location

_KEYWORDS = ("accept", "keep", "drop", "relabel")
_KNOWN_COLUMNS = {*CORRECTION_COLUMNS, *ISSUE_COLUMNS} - {"text"}
_SOURCES = {"": "review", "review": "review", "labelstudio": "label-studio", "auto": "auto", "automatic": "auto"}
_CLASS_COLUMNS = (("given_label", "given_name"), ("suggested_label", "suggested_name"), ("label", "label_name"))


def parse_decisions(rows: Sequence[DecisionRow], class_names: Sequence[str] | None) -> list[ReviewDecision]:
    """Return the decisions in `rows`. A row without a label is undecided and is skipped."""
    classes = ClassNameResolver(_collect_class_names(rows) if class_names is None else class_names)
    presence = ClassNameResolver(PRESENCE_NAMES)
    decisions = []
    for location, cells in rows:
        values = presence if cells.get("attribute") else classes
        with prefix_error_location(location):
            if cells.get("label") or cells.get("label_name"):
                decisions.append(_parse_row(location, cells, classes, values))
            else:
                _check_undecided_row(cells, values)
    return decisions


def iterate_class_pairs(cells: Cells) -> Iterator[tuple[int, str]]:
    """Yield each class index that has a name column beside it, and the name, which may be empty."""
    for index_column, name_column in [("position", "attribute")] if cells.get("attribute") else _CLASS_COLUMNS:
        if name_column in cells and (index := parse_integer(cells.get(index_column, ""))) is not None:
            yield index, cells[name_column]


def has_class_name(row: DecisionRow) -> bool:
    """Whether the row's decision is a class that is not given by its index."""
    text = row.cells.get("label") or row.cells.get("label_name")
    return bool(text and parse_integer(text) is None and not _parse_keyword(text))


def _collect_class_names(rows: Sequence[DecisionRow]) -> dict[int, str]:
    """Refuse an index with two names or a name with two indices: one of a row's two cells was edited."""
    names: dict[int, str] = {}
    first_pairs: dict[int | str, tuple[int, str, str]] = {}  # by index, and by name
    for location, cells in rows:
        for index, name in iterate_class_pairs(cells):
            for key in (index, name) if name else ():
                first_index, first_name, first_location = first_pairs.setdefault(key, (index, name, location))
                if first_index != index or normalize_name(first_name) != normalize_name(name):
                    problem = f"class {index} is {name!r}, but {first_location} has {first_name!r} as {first_index}."
                    fix = "Correct or clear the index or the name; if the classes were renamed, pass "
                    raise InvalidFileError(location, f"{problem} {fix}", Argument("class_names"), ".")
                names.setdefault(index, name)
    return names


def _check_undecided_row(cells: Cells, resolver: ClassNameResolver) -> None:
    """Refuse a decision that was written into another column, which would be lost."""
    for column, text in cells.items():
        if column not in _KNOWN_COLUMNS | {"text"} and _parse_keyword(text) and not resolver.find_indices(text):
            raise InputError(f"{column} is {text!r}, but label is empty. Write the decision under label.")
    for column, name_column in _CLASS_COLUMNS:
        _parse_class(cells, column, name_column, resolver)


def _parse_keyword(text: str) -> str | None:
    keyword = normalize_name(text).rstrip(".!")
    return keyword if keyword in _KEYWORDS else None


def _parse_source(cells: Cells) -> str | None:
    """Return None if the column is the user's own."""
    key = re.sub(r"[\W_]", "", normalize_name(cells.get("source", "")))
    if key not in _SOURCES and "label_name" in cells and difflib.get_close_matches(key, ["auto", "automatic"], 1, 0.75):
        raise InputError(f"the source is {cells['source']!r}. Write auto or review, or move it to own_source.")
    return _SOURCES.get(key)


def _parse_row(location: str, cells: Cells, classes: ClassNameResolver, values: ClassNameResolver) -> ReviewDecision:
    """`values` resolves the row's labels. It differs from `classes` in a multilabel row."""
    if not cells["id"]:
        raise InputError("the id is empty. Fill it in, or delete the row.")
    extra_cells = {name: text for name, text in cells.items() if text and name not in _KNOWN_COLUMNS}
    if (source := _parse_source(cells)) is None:
        source, extra_cells["own_source"] = "review", cells["source"]
    given = _parse_class(cells, "given_label", "given_name", values)
    action, label = _parse_action(cells, given, values)
    path, fingerprint, dataset_fingerprint = (cells.get(name) or None for name in IDENTITY_COLUMNS)
    return ReviewDecision(
        *(cells["id"], action, label, given),
        position=_parse_position(cells, classes),
        attribute=cells.get("attribute") or None,
        split=unicodedata.normalize("NFKC", cells.get("split", "")).casefold().rstrip(".") or None,
        source=source,
        path=path,
        fingerprint=fingerprint,
        dataset_fingerprint=dataset_fingerprint,
        extra_cells=extra_cells,
        location=location,
    )


def _parse_action(
    cells: Cells, given: ClassReference | None, resolver: ClassNameResolver
) -> tuple[Action, ClassReference | None]:
    keyword = _parse_keyword(cells.get("label", ""))
    if "label_name" not in cells and resolver.find_indices(cells["label"]):  # a class may be named "drop"
        keyword = None
    match keyword:
        case "drop" | "relabel":
            return keyword, None
        case "keep":
            return keyword, given
        case "accept":
            if (label := _parse_class(cells, "suggested_label", "suggested_name", resolver)) is None:
                raise InputError("accept requires a suggested_label in the row. Write the class instead.")
        case _:
            label = _parse_class(cells, "label", "label_name", resolver)
    # A row whose given name is unknown too was written before the classes were renamed.
    if label and (given is None or resolver.is_consistent(given)):
        resolver.check_consistent(label)
    return "keep" if given and given.matches(label) else "change", label


def _parse_class(cells: Cells, column: str, name_column: str, resolver: ClassNameResolver) -> ClassReference | None:
    text, name = cells.get(column, ""), cells.get(name_column) or None
    index = parse_integer(text)
    if name_column in cells and (index is not None or not text):  # next to a name column, a numeral is an index
        return resolver.resolve_reference(ClassReference(index, name)) if text or name else None
    if not text:
        return None
    if not resolver.find_indices(text) and resolver.find_indices(text.rstrip(".!")):
        text = text.rstrip(".!")
    label = resolver.parse_reference(text, prefer_names=not ("given_name" in cells and "given_label" in cells))
    if name is not None and not label.matches(resolver.resolve_reference(ClassReference(name=name))):
        raise InputError(f"{column} is {text!r} but {name_column} is {name!r}. Clear one of them.")
    return label


def _parse_position(cells: Cells, classes: ClassNameResolver) -> int | None:
    if text := cells.get("position"):
        if (position := parse_integer(text)) is None or position < 0:
            raise InputError(f"the position is {text!r}. Write an integer, counting from 0.")
        attribute = cells.get("attribute")
        return classes.resolve_reference(ClassReference(position, attribute)).index if attribute else position
    if attribute := cells.get("attribute"):
        if (position := classes.resolve_reference(ClassReference(name=attribute)).index) is None:
            raise InputError(f"{attribute!r} has no position. Add one, or pass ", Argument("class_names"), ".")
        return position
    return None
