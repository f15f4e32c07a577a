"""Validating that each located sample has the label that was reviewed, and deriving its change."""

from collections import defaultdict
from collections.abc import Iterable
from enum import IntEnum, auto

import numpy as np

from cj_lightning.corrections.decisions import ReviewDecision
from cj_lightning.corrections.fingerprint_matching import Evidence, Match
from cj_lightning.corrections.label_resolution import LabelResolver
from cj_lightning.corrections.sources import CorrectionSource
from cj_lightning.data.class_names import ClassReference
from cj_lightning.data.label_values import LabelChanges, as_array, contains_label, is_mask, read_label, replace_label
from cj_lightning.utilities.exceptions import Argument, InputError, InvalidFileError, prefix_error_location, warn

_MIN_SAMPLES_PER_CLASS = 5  # for a dataset's labels to show which classes exist
_INSPECTED_SAMPLE_COUNT = 20


class _LabelState(IntEnum):
    REVIEWED = auto()
    CORRECTED = auto()
    OTHER = auto()
    OTHER_MASK = auto()


def has_reviewed_label(match: Match, source: CorrectionSource, resolver: LabelResolver) -> bool:
    """Whether the sample has the label before or after the decision. A sample outside `source.dataset` has neither."""
    try:
        return (
            source.positions[match.sample_index] >= 0
            and _compare_label(match, source, resolver) is not _LabelState.OTHER
        )
    except InputError:
        return False


def collect_changes(matches: list[Match], source: CorrectionSource, resolver: LabelResolver) -> dict[int, LabelChanges]:
    """Return the changes by sample index. Raise `InvalidFileError` if the labels contradict the decisions."""
    changes: dict[int, LabelChanges] = defaultdict(list)
    matches_by_state: dict[_LabelState, list[Match]] = defaultdict(list)
    validated_labels = set()
    if decision := next((chain[-1] for chain, _, _ in matches if chain[-1].attribute is not None), None):
        _check_presence_vectors(decision, source)
    for match in matches:
        chain, index, _ = match
        last = chain[-1]
        try:
            matches_by_state[_compare_label(match, source, resolver)].append(match)
            if last.label is not None and (last.action == "change" or any(step.action == "change" for step in chain)):
                label = last.label if last.attribute is not None else resolver.resolve(last.label)
                is_new = (key := (label.index, label.name)) not in validated_labels
                if is_new or last.position is not None:
                    replace_label(source.read_target(index), last.position, label)  # raise here, not in a loader worker
                if is_new and label.name is None and last.attribute is None and not resolver.has_class_list:
                    _check_class_index(label, source)
                validated_labels.add(key)
                changes[index].append((last.position, label))
        except InputError as error:
            raise InvalidFileError(last.location, *error.args) from None
    _check_states(matches_by_state, sum(map(len, changes.values())), source, resolver)
    return dict(changes)


def _compare_label(match: Match, source: CorrectionSource, resolver: LabelResolver) -> _LabelState:
    chain, index, _ = match
    last = chain[-1]
    given_labels = [step.given for step in chain if step.given is not None]
    if not given_labels:
        return _LabelState.REVIEWED
    if resolver.labels is not None and last.position is None:  # without loading the item
        if (stored := resolver.labels[index]) in map(resolver.encode, given_labels):
            return _LabelState.REVIEWED
        if stored == resolver.encode(last.label):
            return _LabelState.CORRECTED
    target = source.read_target(index)
    expected = [each if last.attribute is not None else resolver.try_resolve(each) for each in given_labels]
    if any(contains_label(target, last.position, each) for each in expected):
        return _LabelState.REVIEWED
    if last.position is None and is_mask(target):
        return _LabelState.OTHER_MASK
    label = last.label and (last.label if last.attribute is not None else resolver.try_resolve(last.label))
    return _LabelState.CORRECTED if read_label(target, last.position).matches(label) else _LabelState.OTHER


def _check_presence_vectors(decision: ReviewDecision, source: CorrectionSource) -> None:
    """An element of a list of class indices would be mistaken for the presence of the class at its position."""
    targets = [as_array(source.read_target(index)) for index in source.indices[:_INSPECTED_SAMPLE_COUNT].tolist()]
    if len({each.shape for each in targets}) > 1 or any(
        each.dtype.kind not in "biuf" or (each > 1).any() for each in targets
    ):
        problem = "this multilabel decision needs a vector of 0 and 1 per sample, or a column per label"
        raise InvalidFileError(decision.location, f"{problem}; the data has lists of classes. Convert them first.")


def _check_class_index(label: ClassReference, source: CorrectionSource) -> None:
    """Without class names, the largest label of a dataset that is not tiny is its last class."""
    samples = source.samples
    if samples.label_field is None or label.index is None or label.index < 2:
        return
    targets: Iterable[object] = samples.read_field(samples.label_field) if samples.labels is None else [samples.labels]
    largest = 0
    for values in map(as_array, targets):
        if (
            values.dtype.kind not in "iuf"
            or (largest := max(largest, int(np.nanmax(values, initial=0)))) >= label.index
        ):
            return
    if largest and samples.count >= _MIN_SAMPLES_PER_CLASS * (largest + 1):
        problem = f"there is no class {label.index}: the dataset's labels run from 0 to {largest}."
        raise InputError(f"{problem} For a new class, pass ", Argument("class_names"), " to Corrections.load.")


def _check_states(
    matches_by_state: dict[_LabelState, list[Match]],
    change_count: int,
    source: CorrectionSource,
    resolver: LabelResolver,
) -> None:
    reviewed, corrected, other, other_masks = (matches_by_state[state] for state in _LabelState)
    total = sum(map(len, matches_by_state.values()))
    # If the classes were renumbered, no sample of a reviewed class still has that label.
    stable_classes = {match.chain[0].given for match in reviewed} if other else set()
    relabeled: list[Match] = []
    mismatches: list[Match] = []
    for match in other:
        is_stable = resolver.compares_names or match.chain[0].given in stable_classes
        (relabeled if match.evidence is Evidence.CONTENT and is_stable else mismatches).append(match)
    # With two classes, an unrelated dataset has the corrected label half of the time: accept only all or none.
    if len(corrected) < change_count and not source.is_corrected:
        mismatches += (match for match in corrected if match.evidence is Evidence.INDEX)
    other_masks = [match for match in other_masks if match.evidence is not Evidence.CONTENT]
    if len(other_masks) > total / 2:  # a random crop can remove a class from some masks
        mismatches += other_masks
    if mismatches:
        raise InvalidFileError(
            mismatches[0].chain[-1].location,
            f"{_describe_mismatch(mismatches[0], source)} ({len(mismatches):,} of {total:,} decisions do not match). "
            "They may belong to another dataset or split. If they follow an earlier round, load both files together.",
        )
    if overridden := [match for match in relabeled if match.chain[-1].action == "change"]:
        problem = _describe_mismatch(overridden[0], source)
        warn(
            f"Applied the decisions for {len(overridden):,} samples that were relabeled since their review: {problem}."
        )


def _describe_mismatch(match: Match, source: CorrectionSource) -> str:
    last, target = match.chain[-1], source.read_target(match.sample_index)
    given = next(step.given for step in match.chain if step.given is not None)
    prefix = f"{last.path or f'id {last.id!r}'} was reviewed with the label {given.text!r}, but"
    if last.position is None and is_mask(target):
        return f"{prefix} its mask in this dataset has no such pixel"
    with prefix_error_location(last.location):
        return f"{prefix} this dataset has {read_label(target, last.position).text!r}"
