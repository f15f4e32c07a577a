"""Translating the classes of decisions into the label values that a dataset stores."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from cj_lightning.corrections.merging import DecisionChain
from cj_lightning.data.class_names import ClassNameResolver, ClassReference
from cj_lightning.data.conversion import convert_class_names
from cj_lightning.utilities.csv_format import parse_integer
from cj_lightning.utilities.exceptions import InputError

type LabelValue = int | str | None
type _ClassKey = tuple[int | None, str | None]  # the fields of a `ClassReference`, which hash faster

_UNKNOWN_CLASS = ClassReference(name="\0")


class LabelResolver:
    """Stored labels may be class indices, names, or integer codes such as 1 to 5 that are the classes' names."""

    def __init__(
        self,
        chains: Sequence[DecisionChain],
        labels: np.ndarray | None,
        class_names: Sequence[str] | None,
        dataset_fingerprint: str | None,
    ) -> None:
        self.labels, self.has_names = labels, labels is not None and labels.dtype == object
        steps = [step for chain in chains for step in chain if step.attribute is None]
        given_keys = {(step.given.index, step.given.name) for step in steps if step.given is not None}
        values = [] if labels is None else pd.unique(labels).tolist()
        self._stored_names = ClassNameResolver([each for each in values if isinstance(each, str)])
        self._names_by_index: dict[int | None, str] = {}
        self._cache: dict[_ClassKey, ClassReference] = {}

        classes = ClassNameResolver(convert_class_names(class_names) or [])
        has_class_names = any(name and name != str(index) and classes.find_indices(name) for index, name in given_keys)
        # A dataset's `classes` may describe something else, such as attributes.
        are_labels_classes = has_class_names or all((index or 0) < len(classes.names) for index, _ in given_keys)
        self._classes = classes if classes.names and are_labels_classes else None
        self._has_stored_names = any(name and self._stored_names.find_indices(name) for _, name in given_keys)
        self._given_names = {name for _, name in given_keys}
        self._is_renamed = not has_class_names and any(name not in (None, str(index)) for index, name in given_keys)
        self.compares_names = has_class_names or self._has_stored_names
        self._follows_names = has_class_names and _may_be_renumbered(chains, dataset_fingerprint)
        self._has_codes = not classes.names and not self.has_names and _are_codes(given_keys, set(values))

    @property
    def has_class_list(self) -> bool:
        return self._classes is not None

    def resolve(self, reference: ClassReference) -> ClassReference:
        """Return the class with this dataset's index and name. Raise `InputError` if it has no such class."""
        key = reference.index, reference.name
        if (resolved := self._cache.get(key)) is None:
            resolved = self._cache[key] = self._resolve_name(self._resolve_index(reference))
        return resolved

    def try_resolve(self, reference: ClassReference) -> ClassReference:
        """Like `resolve`, but an unknown class matches no label."""
        try:
            return self.resolve(reference)
        except InputError:
            return _UNKNOWN_CLASS

    def encode(self, reference: ClassReference | None) -> LabelValue:
        """Return the value that `labels` holds for this class, or None if that is unknown."""
        if reference is None or (resolved := self.try_resolve(reference)) is _UNKNOWN_CLASS:
            return None
        return resolved.name if self.has_names else resolved.index

    def learn_names(self, samples: Iterable[tuple[DecisionChain, int]]) -> None:
        """Pair the reviewed class indices with the names stored for those samples, if that is one to one."""
        if self.labels is None or not self.has_names or self._has_stored_names:
            return
        pairs = {(chain[0].given.index, self.labels[index]) for chain, index in samples if chain[0].given is not None}
        names = dict(pairs)
        if len(pairs) != len(names) or len(pairs) != len(set(names.values())):
            return
        other_indices = self._stored_names.names.keys() - names.keys()
        other_names = set(self._stored_names.names.values()) - set(names.values())
        if len(other_indices) == len(other_names) == 1:
            names[other_indices.pop()] = other_names.pop()
        self._names_by_index, self._cache = names, {}

    def _resolve_index(self, reference: ClassReference) -> ClassReference:
        if self._has_codes and (code := parse_integer(reference.name or "")) is not None:
            return ClassReference(code, reference.name)
        if self._classes is None:
            return reference
        if reference.name in (None, str(reference.index)):  # a report without class names uses numerals
            return self._classes.resolve_reference(ClassReference(reference.index))
        resolved = self._classes.resolve_reference(
            ClassReference(name=reference.name) if self._follows_names else reference
        )
        if not self._is_renamed and reference.name not in self._given_names:  # else the dataset has other names
            self._classes.check_consistent(resolved)
        return resolved

    def _resolve_name(self, reference: ClassReference) -> ClassReference:
        if not self.has_names:
            return reference
        if reference.index is None or self._stored_names.find_indices(reference.text):
            stored = self._stored_names.resolve_reference(ClassReference(name=reference.text))
            return ClassReference(reference.index, stored.name)
        is_new_name = (self._has_stored_names or not self._names_by_index) and reference.name != str(reference.index)
        return ClassReference(
            reference.index, reference.name if is_new_name else self._names_by_index.get(reference.index)
        )


def _may_be_renumbered(chains: Sequence[DecisionChain], dataset_fingerprint: str | None) -> bool:
    """Whether a name outranks its index: the dataset changed since the review, and no index was edited by hand."""
    keys = {
        (step.dataset_fingerprint, each.index, each.name)
        for chain in chains
        for step in chain
        for each in (step.given, step.label)
        if step.fingerprint and each is not None and each.name is not None
    }
    is_consistent = len(keys) == len({key[:2] for key in keys}) == len({key[::2] for key in keys})
    return is_consistent and any(version != dataset_fingerprint for version, _, _ in keys)


def _are_codes(given_keys: set[_ClassKey], values: set[object]) -> bool:
    """Whether the stored integers are the numerals that name the reviewed classes, rather than their indices."""
    name_count = sum(parse_integer(name or "") in values for _, name in given_keys)
    index_count = sum(index in values for index, _ in given_keys)
    return name_count > index_count or (0 < name_count == index_count and 0 not in values)
