"""The errors and the warning that the package raises.

Bad input raises an `InputError`, which is a `ValueError`. Any other exception type is a bug or an I/O failure.
"""

import copyreg
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import EllipsisType
from typing import NamedTuple, override


class LabelNoiseWarning(UserWarning):
    """Something was left out or could not be written; the results remain available."""


def warn(message: str) -> None:
    warnings.warn(message, LabelNoiseWarning, stacklevel=3)


class Argument(NamedTuple):
    """A keyword argument in an error message, which the command shows as its own option.

    >>> str(Argument("task", "token")), str(Argument("ids"))
    ("task='token'", 'ids')
    """

    name: str
    value: object | EllipsisType = ...

    @override
    def __str__(self) -> str:
        return self.name if self.value is ... else f"{self.name}={self.value!r}"


type MessagePart = str | Argument


class InputError(ValueError):
    """The input or an option is invalid. The message is its parts, concatenated, and names the fix."""

    def __init__(self, *parts: MessagePart) -> None:
        super().__init__(*parts)

    def format_message(self, format_argument: Callable[[Argument], str] = str) -> str:
        return "".join(format_argument(part) if isinstance(part, Argument) else part for part in self.args)

    @override
    def __str__(self) -> str:
        return self.format_message()

    @override
    def __reduce__(self) -> tuple[object, ...]:
        # Bypass `__init__`, whose signature differs in each subclass.
        return copyreg.__newobj__, (type(self), *self.args), self.__dict__  # type: ignore[attr-defined]


class InvalidArgumentError(InputError):
    """The `value` of `parameter` violates `constraint`."""

    def __init__(self, parameter: str, constraint: str, value: object) -> None:
        super().__init__(Argument(parameter), f" must be {constraint}; got {value!r}.")
        self.parameter, self.constraint, self.value = parameter, constraint, value


class AmbiguousInputError(InputError):
    """The input has several interpretations, and `parameter` selects one."""

    def __init__(self, *parts: MessagePart, parameter: str) -> None:
        super().__init__(*parts)
        self.parameter = parameter


class EmptyInputError(InputError):
    """There are no predictions, or none with a usable label."""


class ShapeMismatchError(InputError):
    """No interpretation of `preds_shape` matches `target_shape`."""

    def __init__(self, preds_shape: tuple[int, ...], target_shape: tuple[int, ...], *expected: MessagePart) -> None:
        self.preds_shape, self.target_shape = tuple(preds_shape), tuple(target_shape)
        problem = f"Predictions of shape {self.preds_shape} do not fit targets of shape {self.target_shape}."
        super().__init__(f"{problem} Expected ", *expected, ".")


class InvalidRowError(InputError):
    """`invalid_count` rows are unusable. The other fields describe the first; `row_index` counts samples from 0."""

    def __init__(
        self,
        row_index: int,
        reason: tuple[MessagePart, ...],
        *,
        position: int | None = None,
        sample_id: int | str | None = None,
        rank: int | None = None,
        invalid_count: int = 1,
    ) -> None:
        self.row_index, self.reason, self.position = row_index, reason, position
        self.sample_id, self.rank, self.invalid_count = sample_id, rank, invalid_count
        location = ("" if rank is None else f"rank {rank}'s ") + f"row {row_index}"
        location += "" if position is None else f", position {position}"
        location += "" if sample_id is None else f" (id {sample_id!r})"
        total = f" Invalid rows in total: {invalid_count:,}." if invalid_count > 1 else ""
        super().__init__(f"Cannot use {location}: ", *reason, f".{total}")


class DuplicateIdError(InputError):
    """`sample_id` names samples that differ."""

    def __init__(self, sample_id: int | str, row_index: int, difference: str) -> None:
        problem = f"The id {sample_id!r} came with different {difference} when it recurred in row {row_index}."
        super().__init__(f"{problem} Give each sample its own id, unique across batches and ranks.")
        self.sample_id, self.row_index, self.difference = sample_id, row_index, difference


class StateFormatError(InputError):
    """A stored state has a format `version` that this release cannot read."""

    def __init__(self, description: str, version: object, latest_version: int) -> None:
        super().__init__(
            f"The {description} has format {version!r}, but this release reads formats up to {latest_version}. "
            "Upgrade cj-lightning."
        )
        self.version = version


class InvalidFileError(InputError):
    """The content at `location`, a path and possibly a row number counted from 1, is unusable for `reason`."""

    def __init__(self, location: object, *reason: MessagePart, row_number: int | None = None) -> None:
        self.location, self.reason = f"{location}" + ("" if row_number is None else f", row {row_number}"), reason
        super().__init__(f"{self.location}: ", *reason)


@contextmanager
def prefix_error_location(location: object, row_number: int | None = None) -> Iterator[None]:
    """Re-raise an `InputError` as an `InvalidFileError` at `location`."""
    try:
        yield
    except InputError as error:
        raise InvalidFileError(location, *error.args, row_number=row_number) from None
