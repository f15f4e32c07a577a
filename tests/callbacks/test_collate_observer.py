"""Each row of a collated batch is attributed to its sample, or the reordering is detected."""

import random

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from cj_lightning.callbacks.extraction.ids.collate_observer import CollateObserver
from cj_lightning.callbacks.extraction.ids.order_check import OrderValidator


def observe(collate, samples):
    return CollateObserver(collate, receives_samples=True)(list(samples)).observation


def is_reordered(collate, samples, batch_size=16):
    validator = OrderValidator()
    observations = [observe(collate, samples[start : start + batch_size]) for start in range(0, 96, batch_size)]
    assert not any(each.has_moved_rows for each in observations)
    return any(validator.is_reordered(each.order_evidence or {}, batch_size) for each in observations)


PADDING_FUNCTIONS = {
    "right": lambda tokens: pad_sequence(tokens, True),
    "left": lambda tokens: pad_sequence(tokens, True, 1, "left"),
    "time first": pad_sequence,
    "time first, left": lambda tokens: pad_sequence(tokens, padding_side="left"),
    "truncated": lambda tokens: pad_sequence(tokens, True)[:, :12].float(),
}


@pytest.mark.parametrize("padding", PADDING_FUNCTIONS)
@pytest.mark.parametrize("seed", range(10))
def test_rows_of_random_selection(padding, seed):
    """Sequences with a common prefix and one label are sorted, shuffled, dropped and repeated."""
    generator, count = random.Random(seed), random.Random(seed).choice([3, 5, 32])
    sequences = {(101, *generator.choices(range(2, 50), k=generator.randrange(20))) for _ in range(count)}
    samples = [{"input_ids": list(each), "attention_mask": [1] * len(each), "label": 0} for each in sequences]
    expected = generator.sample(range(len(samples)), max(1, len(samples) - seed % 3)) + [0] * (seed % 2)

    def collate(samples):
        labels = torch.tensor([samples[index].pop("label", 0) for index in expected])
        columns = {key: [torch.tensor(samples[index][key]) for index in expected] for key in samples[expected[0]]}
        return {key: PADDING_FUNCTIONS[padding](column) for key, column in columns.items()} | {"labels": labels}

    assert observe(collate, samples).rows.tolist() == expected


def test_in_place_sort_and_none_samples_need_no_content():
    def collate(samples):
        samples.sort(key=lambda sample: len(sample[0]) if sample else 0)
        return torch.tensor([len(sample[0]) for sample in samples if sample and sample[1] is not None])

    assert observe(collate, [("ccc", 0), None, ("a", 0), ("dddd", None), ("bb", 0)]).rows.tolist() == [2, 4, 0]


def test_equal_inputs_are_separated_by_label_or_unknown():
    inputs = torch.randn(12, 3)[[0, 0, 1, 1, 2, 2, *range(3, 12)]]
    samples = [(row, int(index == 1), "other" if index == 5 else "text") for index, row in enumerate(inputs)]
    rows = observe(lambda samples: default_collate(samples[::-1])[:2], samples).rows[::-1]
    assert rows.tolist() == [0, 1, 3, 2, -1, -1, *range(6, 15)]


@pytest.mark.parametrize("step", [1, -1])
def test_lengths_alone_identify_no_sample(step):
    def prepend_prompt(samples):
        masks = [torch.ones(len(mask) + 2, dtype=torch.int64) for mask, _ in samples[::step]]
        return pad_sequence(masks, True), torch.zeros(len(masks), dtype=torch.int64)

    lengths = random.Random(0).choices(range(3, 30), k=96)
    assert is_reordered(prepend_prompt, [([1] * length, 0) for length in lengths]) == (step == -1)


def mix_inputs(samples):
    inputs, labels = default_collate(samples)
    return inputs.roll(1, 0), labels, labels.roll(1)


def add_noise(transform_labels, step=1):
    def collate(samples):
        inputs, labels = default_collate(samples[::step])
        return inputs + torch.randn_like(inputs), transform_labels(labels)

    return collate


def make_samples(class_count):
    torch.manual_seed(class_count)
    labels = torch.cat([torch.randperm(16) for _ in range(6)]) % class_count  # equal class sizes in each batch
    return list(zip(torch.randn(96, 5), labels.tolist(), strict=True))


@pytest.mark.parametrize("class_count", [2, 4, 16])
def test_label_transforms_are_not_reordering(class_count):
    transforms = [torch.clone, lambda y: y + 1, lambda y: y // 2, F.one_hot, lambda y: (y, y.flip(0))]
    transforms += [lambda y: class_count - 1 - y] * (class_count < 16)
    for collate in [mix_inputs, *map(add_noise, transforms)]:
        assert not is_reordered(collate, make_samples(class_count))


@pytest.mark.parametrize(("class_count", "transform"), [(2, torch.clone), (4, F.one_hot), (16, torch.clone)])
def test_reordering_of_transformed_inputs_is_detected(class_count, transform):
    assert is_reordered(add_noise(transform, step=-1), make_samples(class_count))


@pytest.mark.parametrize("batch_size", [2, 16])
@pytest.mark.parametrize("is_sorted_by_sampler", [False, True])
def test_sorting_of_tokenized_texts_with_one_label(is_sorted_by_sampler, batch_size):
    generator = random.Random(0)
    texts = [" ".join(generator.choices(["a", "dog", "barked"], k=generator.randint(2, 30))) for _ in range(96)]

    def collate(samples):
        tokens = [torch.tensor([len(word) for word in text.split()]) for text, _ in samples]
        return pad_sequence(sorted(tokens, key=len, reverse=True), True), torch.zeros(len(tokens), dtype=torch.int64)

    texts = sorted(texts, key=lambda text: -text.count(" ")) if is_sorted_by_sampler else texts
    assert is_reordered(collate, [(text, 0) for text in texts], batch_size) != is_sorted_by_sampler


def test_left_padding_counts_only_what_collate_adds():
    masks = [[1, 1, 1], [0, 0, 1], [0, 1, 1]]
    batch = {"attention_mask": torch.tensor(masks)}
    assert observe(lambda _: batch, ["a b c", "a", "a b"]).left_padding.counts.tolist() == [0, 2, 1]
    assert observe(lambda _: batch, [{"attention_mask": np.array(mask)} for mask in masks]).left_padding is None
    prompts = [torch.tensor(each) for each in ([-100, -100, 5], [-100, 6], [-100, -100, -100, 7])]
    assert observe(lambda samples: pad_sequence(samples, True, -100), prompts).left_padding is None
