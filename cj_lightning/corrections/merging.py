"""Merging the decisions of several rounds and reviewers."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal, get_args

from cj_lightning.corrections.decisions import IDENTITY_COLUMNS, ReviewDecision
from cj_lightning.data.fingerprints import DatasetFingerprint, Fingerprint
from cj_lightning.utilities.csv_format import parse_integer
from cj_lightning.utilities.exceptions import Argument, InputError, warn
from cj_lightning.utilities.garbage_collection import pause_garbage_collection
from cj_lightning.utilities.validation import check_choice

ConflictPolicy = Literal["error", "later", "skip"]
# The decisions about one label. Each starts from the label that the previous one set, and the last is in effect.
type DecisionChain = list[ReviewDecision]
type Conflict = tuple[ReviewDecision, ReviewDecision]

_MAX_LISTED_CONFLICTS = 5


class DecisionConflictError(InputError):
    """Each pair in `conflicts` assigns different outcomes to one label."""

    def __init__(self, conflicts: list[Conflict]) -> None:
        fix = " to 'later' (the later decision applies) or 'skip' (these samples stay undecided)."
        super().__init__(f"{_format_conflicts(conflicts)} Delete the wrong rows, or set ", Argument("on_conflict"), fix)
        self.conflicts = conflicts


@pause_garbage_collection()
def build_chains(decisions: Iterable[ReviewDecision], on_conflict: ConflictPolicy = "error") -> list[DecisionChain]:
    """Group the decisions by label, sorted by split, id and position."""
    check_choice("on_conflict", on_conflict, get_args(ConflictPolicy))
    chains_by_label: dict[tuple[str, int | None], list[DecisionChain]] = defaultdict(list)
    chains_by_fingerprint: dict[tuple[object, ...], DecisionChain] = {}
    conflicts, conflicting_chain_ids = [], set()
    for new in decisions:
        chains = chains_by_label[new.id, new.position]
        keys = _get_fingerprint_keys(new)
        chain = next((chains_by_fingerprint[key] for key in keys if key in chains_by_fingerprint), None)
        chain = chain or next((each for each in chains if _may_be_same_sample(each, new)), None)
        if chain is None:
            chains.append(chain := [new])
        elif not _merge_decision(chain, new):
            conflicts.append((chain[-1], new))
            conflicting_chain_ids.add(id(chain))
            chain[:] = [*_get_predecessors(chain, new), new]
        chains_by_fingerprint.update(dict.fromkeys(keys, chain))
    if conflicts and on_conflict == "error":
        raise DecisionConflictError(conflicts)
    if conflicts:
        warn(f"{_format_conflicts(conflicts)} {'The later one applies' if on_conflict == 'later' else 'Skipped'}.")
    skipped_ids = conflicting_chain_ids if on_conflict == "skip" else set()
    merged = (chain for chains in chains_by_label.values() for chain in chains if id(chain) not in skipped_ids)
    return sorted(merged, key=_get_sort_key)


def get_split(chain: DecisionChain) -> str | None:
    return chain[-1].split or chain[0].split


def _get_fingerprint_keys(decision: ReviewDecision) -> list[tuple[object, ...]]:
    """Equal fingerprints name one sample within a split, and within one dataset across splits."""
    if (fingerprint := Fingerprint.parse(decision.fingerprint)) is None:
        return []
    key = fingerprint[:4], decision.position  # the number of copies depends on the labels
    return [(*key, "split", decision.split), (*key, "dataset", decision.dataset_fingerprint or decision.split)]


def _may_be_same_sample(chain: DecisionChain, new: ReviewDecision) -> bool:
    """Equal ids name one sample, unless the splits, the fingerprints or the datasets' lengths differ."""
    return not any(
        None not in pair and pair[0] != pair[1]
        for step in chain
        for pair in zip(_get_scope(step), _get_scope(new), strict=True)
    )


def _get_scope(decision: ReviewDecision) -> tuple[object, ...]:
    dataset = DatasetFingerprint.parse(decision.dataset_fingerprint)
    return decision.split, Fingerprint.parse(decision.fingerprint), dataset and dataset.length


def _merge_decision(chain: DecisionChain, new: ReviewDecision) -> bool:
    """Merge `new` into `chain` in place. Return False if they conflict."""
    for index, step in enumerate(chain):
        if _is_duplicate(step, new):
            chain[index] = _merge_duplicates(step, new)
            return True
    if new.is_automatic and not chain[-1].is_automatic:
        return True  # a reviewer's decision takes precedence
    predecessors = _get_predecessors(chain, new)
    if _is_predecessor(chain[-1], new):
        chain.append(new)
    elif _is_predecessor(new, chain[0]):
        chain.insert(0, new)
    elif not new.is_automatic and all(step.is_automatic for step in chain[len(predecessors) :]):
        chain[:] = [*predecessors, new]
    else:
        return False
    return True


def _is_duplicate(old: ReviewDecision, new: ReviewDecision) -> bool:
    if old.label is None or new.label is None:  # "keep" has no label if the given label is not recorded
        return old.action == new.action
    return old.label.matches(new.label) and (not old.given or not new.given or old.given.matches(new.given))


def _merge_duplicates(old: ReviewDecision, new: ReviewDecision) -> ReviewDecision:
    base = new if old.given is None and new.given is not None else old
    source = new.source if old.is_automatic else old.source
    extra_cells = {**new.extra_cells, **old.extra_cells}
    split = None if old.split and new.split and old.split != new.split else old.split or new.split
    identified = max(base, old, new, key=lambda each: (bool(each.fingerprint), bool(each.dataset_fingerprint)))
    identity = {name: getattr(identified, name) for name in ("id", *IDENTITY_COLUMNS)}
    return replace(base, source=source, split=split, extra_cells=extra_cells, **identity)


def _is_predecessor(earlier: ReviewDecision, later: ReviewDecision) -> bool:
    return earlier.action == "change" and later.given is not None and later.given.matches(earlier.label)


def _get_predecessors(chain: DecisionChain, new: ReviewDecision) -> DecisionChain:
    return next((chain[: index + 1] for index, step in enumerate(chain) if _is_predecessor(step, new)), [])


def _get_sort_key(chain: DecisionChain) -> tuple[str, bool, int, str, int]:
    last, integer_id = chain[-1], parse_integer(chain[-1].id)
    position = -1 if last.position is None else last.position
    return last.split or "", integer_id is None, integer_id or 0, last.id, position


def _format_conflicts(conflicts: list[Conflict]) -> str:
    descriptions = []
    for old, new in conflicts[:_MAX_LISTED_CONFLICTS]:
        position = "" if new.position is None else f", position {new.position}"
        outcomes = (f"{repr(each.label.text) if each.label else each.action} in {each.location}" for each in (old, new))
        descriptions.append(f"id {new.id!r}{position} is {' but '.join(outcomes)}")
    if len(conflicts) > _MAX_LISTED_CONFLICTS:
        descriptions.append(f"and {len(conflicts) - _MAX_LISTED_CONFLICTS:,} more")
    return f"Decisions conflict: {'; '.join(descriptions)}."
