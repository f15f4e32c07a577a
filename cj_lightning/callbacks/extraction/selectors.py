"""The `logits`, `target`, `ids` and `mask` options, which select a value from a batch or a step's output."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cj_lightning.data.dataset_items import get_field
from cj_lightning.utilities.exceptions import Argument, InputError

Selector = int | str | Callable[[Any], Any]


class FieldSelectors(NamedTuple):
    logits: Selector | None
    target: Selector | None
    ids: Selector | None
    mask: Selector | None


def apply_selector(parameter: str, selector: Selector, container: object) -> Any:
    """Return the selected value. An exception from the user's function becomes an `InputError`."""
    if not callable(selector):
        return get_field(container, selector)
    try:
        return selector(container)
    except Exception as error:
        raise InputError("The ", Argument(parameter), f" function raised {error!r}.") from error
