"""Checks of the options that every interface shares."""

from collections.abc import Collection, Mapping

from cj_lightning.utilities.exceptions import InvalidArgumentError, StateFormatError


def check_choice(parameter: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise InvalidArgumentError(parameter, f"one of {', '.join(map(repr, choices))}", value)


def check_between(parameter: str, value: float, minimum: float, maximum: float) -> None:
    if not minimum <= value <= maximum:
        raise InvalidArgumentError(parameter, f"between {minimum:,} and {maximum:,}", value)


def check_state_format(description: str, state: Mapping[str, object], latest_version: int) -> None:
    if state.get("format") not in range(1, latest_version + 1):
        raise StateFormatError(description, state.get("format"), latest_version)
