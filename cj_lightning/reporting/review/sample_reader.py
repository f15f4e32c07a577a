"""Reads samples as they are stored, before any random transform."""

import copy
import re
from collections.abc import Mapping, Sized
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from torch.utils.data import ConcatDataset, Subset

from cj_lightning.data.dataset_items import FieldKey
from cj_lightning.data.dataset_views import is_huggingface_dataset, is_plain_subset, iterate_layers, unwrap_dataset
from cj_lightning.data.sample_catalog import SampleCatalog
from cj_lightning.data.stored_samples import StoredSamples
from cj_lightning.reporting.review.content import SampleContent, read_item, read_preview_output
from cj_lightning.reporting.review.images import create_thumbnail, is_image_path, read_image
from cj_lightning.utilities.exceptions import Argument, InputError

_TRANSFORM_NAME = re.compile(r"(?!target_|label_)(\w*_)?(transform|augment|augmentation|aug|tfm)s?")
_REPEAT_COUNT = 10  # reads of one item; a random flip passes as deterministic with a probability of 2^-9
_MIN_IMAGE_SIDE = 5  # a shorter axis holds channels


class SampleReader:
    """A `key` is a position in the underlying dataset, or a key of a mapping."""

    def __init__(self, dataset: object, catalog: SampleCatalog | None) -> None:
        self._catalog, self._base = catalog, unwrap_dataset(dataset).base
        self._samples = StoredSamples(0) if catalog is None else catalog.dataset.samples
        self._outer = next(layer.base for layer in iterate_layers(dataset) if not is_plain_subset(layer.base))
        self._is_random: bool | None = None

    def find_keys(self, ids: np.ndarray) -> list[Any]:
        """Raise `InputError` if an id is not in the dataset."""
        base, keys = self._base, (ids if self._catalog is None else self._catalog.find_indices(ids)).tolist()
        if isinstance(base, Sized):
            valid_keys = base if isinstance(base, Mapping) else range(len(base))
            if (key := next((key for key in keys if key not in valid_keys), None)) is not None:
                problem = f"The dataset has no item {key!r}. Pass the audited dataset and its "
                raise InputError(problem, Argument("ids"), ", or omit it and pass ", Argument("preview"), ".")
        return list(keys)

    def get_item(self, key: Any) -> object:
        """Return the item that the model receives, with the transforms of all wrappers."""
        if self._outer_positions is None or key not in self._outer_positions:
            return _get_item(self._base, key)
        return _get_item(self._outer, self._outer_positions[key])

    def read_stored(self, key: Any) -> SampleContent:
        """Return the untransformed item if it is an image or a text, else the item that the model receives."""
        content = self._read_untransformed(key) or read_item(self.get_item(key))
        path = self._read_field(self._samples.path_field, key)
        if content.image is not None and self._has_inline_augmentation(key):
            content = replace(content, image=self._read_stored_image(path, key) or content.image)
        elif content.image is None and path and content.texts == [path]:  # the collate function loads the file
            content = SampleContent(content.label, image) if (image := self._read_stored_image(path, key)) else content
        return self.add_stored_text(content, key)

    def add_stored_text(self, content: SampleContent, key: Any) -> SampleContent:
        """Restore the text of an item that is tokenized or augmented."""
        if not self._samples.text_fields:
            return content
        stored = read_preview_output({name: self._read_field(name, key) for name in self._samples.text_fields}, None)
        return replace(content, texts=stored.texts, word_lists=stored.word_lists or content.word_lists)

    @cached_property
    def _outer_positions(self) -> dict[int, int] | None:
        view = unwrap_dataset(self._outer)
        if view.base is self._outer:
            return None
        return {index: position for position, index in enumerate(view.get_indices().tolist())}

    @cached_property
    def _untransformed_dataset(self) -> object:
        return _remove_transforms(self._base)

    def _read_untransformed(self, key: Any) -> SampleContent | None:
        """Return None if the transform is essential: it loads the file, or computes a spectrogram."""
        with suppress(Exception):  # the user's `__getitem__` may depend on its transform's output
            content = read_item(_get_item(self._untransformed_dataset, key))
            shape = content.image.shape if isinstance(content.image, np.ndarray) else ()
            if isinstance(content.image, Image.Image) or sum(side >= _MIN_IMAGE_SIDE for side in shape) >= 2:
                return content
            if content.word_lists or (content.texts and not any(map(is_image_path, content.texts))):
                return content
        return None

    def _has_inline_augmentation(self, key: Any) -> bool:
        if self._is_random is None:
            contents = (self._read_untransformed(key) or read_item(self.get_item(key)) for _ in range(_REPEAT_COUNT))
            images = (np.asarray(content.image).tobytes() for content in contents)
            first_image = next(images)
            self._is_random = any(image != first_image for image in images)
        return self._is_random

    def _read_field(self, name: FieldKey | None, index: int) -> Any:
        return None if name is None else self._samples.fields[name](np.array([index]))[0]

    def _read_stored_image(self, path: str | None, index: int) -> Image.Image | None:
        if path and is_image_path(path):
            with suppress(FileNotFoundError):  # relative to a directory that only `__getitem__` knows
                return read_image(path)
        if self._samples.has_named_input:
            image = read_preview_output(self._read_field(self._samples.content_fields[0], index), None).image
            return None if image is None else create_thumbnail(image)
        return None


def _get_item(dataset: Any, key: Any) -> object:
    if isinstance(dataset, pd.DataFrame):
        return dataset.iloc[key].to_dict()
    return dataset.iloc[key] if isinstance(dataset, pd.Series) else dataset[key]


def _remove_transforms(dataset: Any) -> Any:
    """Return a shallow copy whose transforms are the identity function, or `dataset` if it has none."""
    if is_huggingface_dataset(dataset):
        return dataset.with_format(None)
    if isinstance(dataset, ConcatDataset):
        views = map(unwrap_dataset, dataset.datasets)
        return ConcatDataset([Subset(_remove_transforms(view.base), view.get_indices().tolist()) for view in views])
    attributes = getattr(dataset, "__dict__", {})
    if not (names := [name for name in attributes if _TRANSFORM_NAME.fullmatch(name) and callable(attributes[name])]):
        return dataset
    duplicate = copy.copy(dataset)
    vars(duplicate).update(dict.fromkeys(names, _return_arguments))
    return duplicate


def _return_arguments(*args: object, **kwargs: object) -> object:
    """The identity for `transform(image)`, `transforms(image, mask)` and Albumentations' `transform(image=image)`."""
    return kwargs or (args[0] if len(args) == 1 else args)
