"""A decision lands on its own sample, or is refused."""

import pickle
import random
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset
lazy from torchvision.datasets import ImageFolder

from cj_lightning import Corrections, LabelNoiseWarning, audit
from cj_lightning.data import fingerprints
from cj_lightning.utilities.exceptions import InputError
from tests.corrections.datasets import (
    CLASS_NAMES,
    DATASET_FACTORIES,
    OpaqueDataset,
    Sample,
    TableDataset,
    TransformWrapper,
    audit_dataset,
    create_fingerprinted_datasets,
    create_image_folder,
    create_table,
    create_tensor_dataset,
    read_samples,
    review_rows,
    write_images,
)

SAMPLES = [Sample(content, content // 10) for content in range(30)]
SEED_COUNT = 10


@pytest.fixture(autouse=True)
def _enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def review(data, decisions, path="corrections.csv", **options):
    return review_rows(audit_dataset(data), decisions, path, **options)


def get_labels(data):
    return [sample.label for sample in read_samples(data)]


def sort_like_files(samples):
    return sorted(samples, key=lambda sample: (sample.label, sample.name))


def generate_samples(rng, has_copies):
    """File names recur in each class. Copies repeat another sample's content, and sometimes its label or name."""
    samples = [Sample(8 * label + index, label, f"{index}.png") for label in range(3) for index in range(8)]
    for number, original in enumerate(rng.sample(samples, 4 if has_copies else 0)):
        name = f"copy{number}.png"
        samples[samples.index(original)] = original._replace(name=name)
        label = rng.randrange(3)
        samples.append(Sample(original.content, label, name if label != original.label else f"other-{name}"))
    return sort_like_files(samples)


def edit_samples(rng, samples, decisions):
    """Returns (original or None, current) pairs after insertions, deletions and corrections by hand."""
    deleted = rng.sample(samples, rng.choice([0, 0, 1, 4]))
    pairs = [(each, each) for each in samples if each not in deleted]
    for number in range(rng.randrange(4)):  # a new file may take a deleted one's path
        new = deleted[number] if number < len(deleted) else Sample(0, rng.randrange(3), f"00{number}.png")
        pairs.append((None, new._replace(content=100 + number)))
    for index, (original, current) in enumerate(pairs):
        if decisions.get(original, "drop") != "drop" and rng.random() < 0.2:
            moved = current._replace(label=decisions[original])
            if all(each[1:] != moved[1:] for _, each in pairs):
                pairs[index] = original, moved
    rng.shuffle(pairs)
    return pairs


def split_dataset(rng, data, indices):
    if isinstance(data, pd.DataFrame):
        return data.iloc[indices]
    parts = [Subset(data, indices[:5]), Subset(data, indices[5:])]
    return rng.choice([Subset(data, indices), TransformWrapper(Subset(data, indices)), ConcatDataset(parts)])


@pytest.mark.parametrize("has_copies", [False, True])
@pytest.mark.parametrize("kind", DATASET_FACTORIES)
def test_decisions_follow_samples_through_random_edits(tmp_path, kind, has_copies):
    applied_count = 0
    for rng in map(random.Random, range(SEED_COUNT)):
        samples = generate_samples(rng, has_copies)
        reviewed_indices = rng.sample(range(len(samples)), 20)
        report = audit_dataset(split_dataset(rng, DATASET_FACTORIES[kind](samples, tmp_path), reviewed_indices))
        rows = {row: rng.choice([0, 1, 2, "drop"]) for row in rng.sample(range(20), 8)}
        corrections = review_rows(report, rows, "corrections.csv")
        decisions = {samples[reviewed_indices[row]]: decision for row, decision in rows.items()}

        pairs = edit_samples(rng, samples, decisions)
        pairs.sort(key=lambda pair: pair[1][1:] if kind == "ImageFolder" else pair[1].label)
        data = DATASET_FACTORIES[kind]([current for _, current in pairs], tmp_path)
        indices = rng.sample(range(len(pairs)), 18) if rng.random() < 0.5 else None
        is_complete = decisions.keys() <= {original for original, _ in pairs}
        if indices is not None:
            data, pairs = split_dataset(rng, data, indices), [pairs[index] for index in indices]
            is_complete &= kind != "DataFrame"  # a part of a table does not refer to the rest
        outcomes = [(current, decisions.get(original, current.label)) for original, current in pairs]
        expected = [Sample(current.content, label) for current, label in outcomes if label != "drop"]
        try:
            with warnings.catch_warnings(action="ignore", category=LabelNoiseWarning):
                corrected = corrections.apply(data, on_missing="error" if is_complete or has_copies else "skip")
        except InputError:
            assert has_copies
            continue
        applied_count += 1
        order = sorted if has_copies else list  # copies with equal labels are interchangeable
        assert order(read_samples(corrected)) == order(expected)
    assert applied_count >= SEED_COUNT / 5


@pytest.mark.parametrize("create_data", [OpaqueDataset, lambda samples: np.array([each.label for each in samples])])
def test_data_without_content_is_refused_after_any_change_of_its_label_sequence(create_data):
    corrections = review(OpaqueDataset(SAMPLES), {4: 1, 15: "drop"})
    assert len(corrections.apply(create_data(SAMPLES))) == 29
    for changed in (SAMPLES[1:], [SAMPLES[0], *SAMPLES], [*SAMPLES[1:], SAMPLES[-1]]):
        with pytest.raises(InputError, match="may now name another sample"):
            corrections.apply(create_data(changed), on_missing="skip")


def test_regenerated_row_numbers_are_not_content():
    def create_numbered_table(samples):
        return pd.DataFrame({"id": range(len(samples)), "label": [sample.label for sample in samples]})

    table = create_numbered_table(SAMPLES)
    corrections = review_rows(
        audit(np.eye(3)[table["label"]] * 0.7 + 0.1, table["label"]).with_dataset(table), {4: 1}, "review.csv"
    )
    assert corrections.apply(table)["label"][4] == corrections.apply(table[1:])["label"][4] == 1
    with pytest.raises(InputError, match="may now name another sample"):
        corrections.apply(create_numbered_table(SAMPLES[1:]))


def test_stored_fingerprints_still_match():
    """The fixture has a decision for each kind of fingerprint. It is never regenerated."""
    corrections = Corrections.load(Path(__file__).parents[1] / "fixtures" / "corrections-fingerprints.csv")
    for split, data in create_fingerprinted_datasets(SAMPLES[::-1], "images").items():
        corrected = corrections.apply(data, split=split)
        labels = corrected["label"].tolist() if isinstance(data, pd.DataFrame) else [item[1] for item in corrected]
        assert labels.index(1) == (4 if split == "file" else 10) and labels[4 if split == "file" else 25] == 1


def test_former_indices_as_ids_apply_to_changed_data():
    corrections = review(OpaqueDataset(SAMPLES), {4: 1})
    assert read_samples(corrections.apply(OpaqueDataset(SAMPLES[1:]), ids=range(1, 30)))[3] == Sample(4, 1)


def test_rounds_without_content_apply_to_each_version():
    first = review(OpaqueDataset(SAMPLES), {4: 1, 5: 2}, "first.csv")
    second = review(OpaqueDataset(read_samples(first.apply(OpaqueDataset(SAMPLES)))), {4: 2, 20: 0}, "second.csv")
    labels = [sample.label for sample in SAMPLES]
    expected = [{4: 2, 5: 2, 20: 0}.get(index, label) for index, label in enumerate(labels)]
    for version in (labels, first.apply(labels), expected):
        assert first.merge(second).apply(version) == expected


@pytest.mark.parametrize("kind", DATASET_FACTORIES)
def test_decisions_never_touch_dataset_with_same_ids_paths_and_labels(tmp_path, kind):
    samples = [sample._replace(name=f"{sample.content:02d}.png") for sample in SAMPLES]
    train = DATASET_FACTORIES[kind](samples, tmp_path)
    val = DATASET_FACTORIES[kind]([each._replace(content=each.content + 100) for each in samples], tmp_path)
    corrections = review(val, {4: 1, 5: "drop"}, split="val")
    for options in ({}, {"ids": range(30)}):
        with pytest.raises(InputError, match="made for other data"):
            corrections.apply(train, **options)
    with pytest.warns(LabelNoiseWarning, match="Skipped 2 of 2 decisions"):
        assert read_samples(corrections.apply(train, on_missing="skip")) == SAMPLES
    both = corrections.merge(review(train, {4: 2}, "train.csv", split="train"))
    assert (get_labels(both.apply(train))[4:6], len(both.apply(val))) == ([2, 0], 29)


def test_deleted_samples_raise_or_are_counted():
    corrections = review(create_table(SAMPLES), {0: 1, 1: 1, 2: "drop", 4: 2})
    with pytest.raises(InputError, match=r"2 of 4 decisions.*on_missing='skip'"):
        corrections.apply(create_table(SAMPLES[3:]))
    with pytest.warns(LabelNoiseWarning, match="Skipped 2 of 4"):
        assert get_labels(corrections.apply(create_table(SAMPLES[3:]), on_missing="skip"))[:3] == [0, 2, 0]


@pytest.mark.parametrize("compared_file_count", [0, 1000])
def test_dropping_one_copy_of_a_file_never_drops_the_other(monkeypatch, compared_file_count):
    monkeypatch.setattr(fingerprints, "_MAX_COMPARED_FILE_COUNT", compared_file_count)
    write_images([*SAMPLES, Sample(0, 1)], "images")
    corrections = review(ImageFolder("images"), {0: "drop", 1: 2})
    Path("images/bird/000.png").unlink()
    assert sorted(read_samples(corrections.apply(ImageFolder("images")))) == [Sample(0, 1), Sample(1, 2), *SAMPLES[2:]]


def test_new_class_directory_renumbers_decisions():
    corrections = review(ImageFolder(write_images(SAMPLES, "images")), {0: 2, 15: 0})
    write_images([Sample(200, 0)], "images", ["cow"])
    corrected = corrections.apply(ImageFolder("images"))
    assert [corrected.classes[corrected.targets[index]] for index in (0, 15)] == ["dog", "bird"]


def test_file_moved_to_third_class_takes_decided_class():
    corrections = review(ImageFolder(write_images(SAMPLES, "images")), {0: 1})
    shutil.move("images/bird/000.png", "images/dog")
    with pytest.warns(LabelNoiseWarning, match="1 samples that were relabeled"):
        assert Sample(0, 1) in read_samples(corrections.apply(ImageFolder("images")))


def test_renumbered_classes_without_names_are_refused():
    corrections = review(create_tensor_dataset(SAMPLES), {0: 1, 15: 0, 16: 0})
    with pytest.raises(InputError, match="2 of 3 decisions do not match"):
        corrections.apply(create_tensor_dataset([each._replace(label=[0, 2, 3][each.label]) for each in SAMPLES]))


def test_decisions_from_torch_dataset_apply_to_its_table_and_labels():
    corrections, table = review(TableDataset(SAMPLES), {4: 1}), create_table(SAMPLES)
    assert corrections.apply(table[::-1].assign(fold=0, note="new"))["label"][4] == "cat"
    assert corrections.apply(table["label"])[4] == "cat"
    assert review(create_tensor_dataset(SAMPLES), {4: 2}).apply(table)["label"][4] == "dog"


def test_relative_paths_in_table_match_files():
    corrections = review(ImageFolder(write_images(SAMPLES, "images")), {4: 1})
    table = pd.DataFrame({"file": ["cat/004.png", "bird/004.png"], "label": ["bird", "bird"]})
    assert corrections.apply(table)["label"].tolist() == ["bird", "cat"]


def test_released_ids_are_positions_in_transform_wrapper():
    """0.1.0 numbered a wrapper's own positions, and wrote no fingerprint."""
    wrapper = TransformWrapper(Subset(create_tensor_dataset(SAMPLES), range(29, -1, -1)))
    Path("released.csv").write_text("id,given_label,label\n0,2,1\n")
    Path("current.csv").write_text("id,given_label,label\n29,2,1\n")
    for path in ("released.csv", "current.csv"):
        assert read_samples(Corrections.load(path).apply(wrapper))[0] == Sample(29, 1)
    Path("ambiguous.csv").write_text("id,given_label,label\n12,1,0\n")
    with pytest.raises(InputError, match="do not tell which"):
        Corrections.load("ambiguous.csv").apply(wrapper)


def test_row_added_by_hand_is_refused_once_dataset_has_changed():
    Path("extra.csv").write_text("id,label\n7,2\n")
    corrections = review(create_table(SAMPLES), {4: 1}).merge(Corrections.load("extra.csv", CLASS_NAMES))
    assert get_labels(corrections.apply(create_table(SAMPLES)))[7] == 2
    with pytest.raises(InputError, match=r"extra\.csv, row 2: .* may now name another sample"):
        corrections.apply(create_table(SAMPLES[1:]))


def test_rounds_on_different_versions_merge_by_fingerprint():
    first = review(create_table(SAMPLES), {4: 1, 5: 1}, "first.csv")
    changed = first.apply(create_table(SAMPLES))[1:]
    merged = first.merge(review(changed, {3: 2, 5: 2}, "second.csv"))
    assert len(merged) == 3
    assert get_labels(merged.apply(create_table(SAMPLES)))[3:8] == [0, 2, 1, 2, 0]


def test_reviewed_rows_follow_samples(tmp_path):
    corrections = review(create_image_folder(SAMPLES, tmp_path), {4: 0, 15: 0}, split="val")
    changed = [Sample(200, 0, "0.png"), *SAMPLES[:15], Sample(15, 0), *SAMPLES[16:]]
    report = audit_dataset(create_image_folder(changed, tmp_path))
    for each in (report, pickle.loads(pickle.dumps(report))):
        paths = each.samples["path"][corrections.reviewed(each)["id"]]
        assert [Path(path).name for path in paths] == ["004.png", "015.png"]


def test_reviewed_warns_for_indices_of_other_version():
    corrections = review(OpaqueDataset(SAMPLES), {4: 0})
    with pytest.warns(LabelNoiseWarning, match="None of the 1 decisions"):
        assert corrections.reviewed(audit_dataset(OpaqueDataset(SAMPLES[1:]))).empty


@pytest.mark.parametrize("ids", [np.arange(30) + 5, [f"00{index}" for index in range(30)], list(map(str, range(30)))])
def test_corrections_table_excludes_rows_for_each_id_type(ids):
    probs, labels = torch.eye(3).repeat(10, 1) * 0.85 + 0.05, [1] + [1, 2, 0] * 9 + [1, 2]
    report = audit(probs, labels, ids, budget=1)
    table = Corrections.accept_suggestions(report, min_probability=0).table
    samples = audit(probs, labels, ids, reviewed=table.assign(source="review")).samples
    assert samples["id"][samples["reviewed"]].tolist() == report.issues["id"].tolist() == [ids[0]]
    assert table["id"].dtype == report.issues["id"].dtype or ids[0] == "0"
