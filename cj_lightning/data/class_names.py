"""Class names, and references to a class by name or by index."""

import difflib
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from cj_lightning.utilities.csv_format import normalize_name, parse_integer
from cj_lightning.utilities.exceptions import InputError

_MAX_LISTED_NAMES = 12


def format_names(names: Sequence[str]) -> str:
    """Return the first names, quoted, for an error message."""
    return ", ".join(map(repr, names[:_MAX_LISTED_NAMES])) + (", ..." if len(names) > _MAX_LISTED_NAMES else "")


@dataclass(frozen=True)
class ClassReference:
    """A class, identified by its index, its name or both."""

    index: int | None = None
    name: str | None = None

    @property
    def text(self) -> str:
        return str(self.index) if self.name is None else self.name

    def matches(self, other: Self | None) -> bool:
        """Compare the indices if both are known, else the normalized names."""
        if other is None:
            return False
        if self.index is not None and other.index is not None:
            return self.index == other.index
        return normalize_name(self.text) == normalize_name(other.text)


class ClassNameResolver:
    """Maps between names and indices. A sequence names every class; a mapping by index may name only some."""

    def __init__(self, names: Sequence[str] | Mapping[int, str]) -> None:
        self._is_complete = not isinstance(names, Mapping)
        pairs = names.items() if isinstance(names, Mapping) else enumerate(names)
        self.names = {index: str(name) for index, name in pairs}
        self._indices_by_name, self._indices_by_normalized_name = defaultdict(list), defaultdict(list)
        for index, name in self.names.items():
            self._indices_by_name[name].append(index)
            self._indices_by_normalized_name[normalize_name(name)].append(index)
        # With names such as "1" to "5", the text "3" is both a name and the index of another class.
        self.has_ambiguous_numerals = any(parse_integer(name) not in (None, i) for i, name in self.names.items())

    def find_indices(self, name: str) -> list[int]:
        return self._indices_by_name.get(name) or self._indices_by_normalized_name.get(normalize_name(name), [])

    def is_consistent(self, reference: ClassReference) -> bool:
        """Whether the reference's name is that of its index, as far as both are known."""
        if reference.index is None or reference.name is None or reference.index not in self.names:
            return True
        name = reference.name.removesuffix(f" ({reference.index})")  # reports number the classes that share a name
        return reference.index in self.find_indices(reference.name) + self.find_indices(name)

    def check_consistent(self, reference: ClassReference) -> None:
        if reference.index is not None and not self.is_consistent(reference):
            problem = f"class {reference.index} is {self.names[reference.index]!r}, but the row names it"
            raise InputError(f"{problem} {reference.name!r}. Correct or clear the index or the name.")

    def parse_reference(self, text: str, *, prefer_names: bool = True) -> ClassReference:
        """Parse a name, an index, or "#3" for an explicit index. Without `prefer_names`, ambiguous numerals raise."""
        is_name, index = bool(self.find_indices(text)), parse_integer(text)
        if index is not None and self.has_ambiguous_numerals and not (is_name and prefer_names):
            raise InputError(
                f"{text!r} could be a class name or a class index, because some names are numerals. "
                f"Write #{index} for the index, or put names in a label_name column."
            )
        if not is_name and (match := re.fullmatch(r"(?:.* )?#([0-9]{1,9})", text, re.DOTALL)):
            index = int(match[1])
        return self.resolve_reference(ClassReference(name=text) if is_name or index is None else ClassReference(index))

    def resolve_reference(self, reference: ClassReference) -> ClassReference:
        """Fill in the missing name or index if it is known. Raise `InputError` if no class matches."""
        index, name = reference.index, reference.name
        indices = [] if name is None else self.find_indices(name)
        if index is None:
            if len(indices) > 1:
                raise InputError(f"several classes are named {name!r}. Write {' or '.join(f'#{i}' for i in indices)}.")
            if not indices and self._is_complete:
                raise InputError(f"{name!r} is not a class. {self._suggest_names(reference.text)}.")
            return ClassReference(indices[0], self.names[indices[0]]) if indices else reference
        if index < 0 or (self._is_complete and index >= len(self.names)):
            upper_bound = f" to {len(self.names) - 1}" if self._is_complete else ""
            raise InputError(f"there is no class {index}. Indices run from 0{upper_bound}.")
        if self._is_complete and indices and index not in indices:
            raise InputError(f"{name!r} is class {indices[0]}, but the row has index {index}. Correct or clear one.")
        return ClassReference(index, self.names.get(index) if name is None else name)

    def _suggest_names(self, unknown_name: str) -> str:
        names = list(self.names.values())
        matches = difflib.get_close_matches(unknown_name, names, 1)
        return f"The nearest is {matches[0]!r}" if matches else f"The classes are {format_names(names)}"
