"""One list of samples as each kind of dataset, and a review of it without training."""

import io
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch.utils.data import Dataset, TensorDataset
lazy import datasets
lazy from torchvision.datasets import ImageFolder

from cj_lightning import Corrections, audit

CLASS_NAMES = ["bird", "cat", "dog"]


class Sample(NamedTuple):
    content: int  # below 256
    label: int
    name: str = ""  # of its file

    @property
    def text(self):
        return f"message {self.content}"


@cache
def encode_image(content):
    file = io.BytesIO()
    Image.new("L", (2, 2), content).save(file, "png")
    return file.getvalue()


def write_images(samples, root, class_names=CLASS_NAMES):
    for class_name in class_names:
        Path(root, class_name).mkdir(parents=True, exist_ok=True)
    for sample in samples:
        Path(root, class_names[sample.label], sample.name or f"{sample.content:03d}.png").write_bytes(
            encode_image(sample.content)
        )
    return root


def create_image_folder(samples, directory):
    return ImageFolder(write_images(samples, tempfile.mkdtemp(dir=directory)), allow_empty=True)


def create_table(samples, directory=None):
    return pd.DataFrame(
        {"text": [each.text for each in samples], "label": [CLASS_NAMES[each.label] for each in samples]}
    )


def create_huggingface_dataset(samples, directory=None):
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=CLASS_NAMES))
    images = [{"bytes": encode_image(each.content), "path": None} for each in samples]
    return datasets.Dataset.from_dict({"image": images, "label": [each.label for each in samples]}, features)


def create_tensor_dataset(samples, directory=None):
    features = torch.tensor([[each.content, 0.5] for each in samples])
    return TensorDataset(features, torch.tensor([each.label for each in samples]))


class TableDataset(Dataset):
    """Stores names, and encodes them in its items."""

    def __init__(self, samples, directory=None):
        self.df = create_table(samples)

    def __len__(self):
        return len(self.df)

    def __getitem__(self, index):
        return self.df["text"].iloc[index], CLASS_NAMES.index(self.df["label"].iloc[index])


class OpaqueDataset(Dataset):
    """Stores nothing that could be read without loading its items."""

    def __init__(self, samples, directory=None):
        self.length, self.load = len(samples), lambda index: (samples[index].text, samples[index].label)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.load(index)


class TransformWrapper(Dataset):
    def __init__(self, subset):
        self.subset = subset

    def __len__(self):
        return len(self.subset)

    def __getitem__(self, index):
        return self.subset[index]


DATASET_FACTORIES = {
    "ImageFolder": create_image_folder,
    "DataFrame": create_table,
    "Hugging Face": create_huggingface_dataset,
    "TensorDataset": create_tensor_dataset,
    "list": lambda samples, directory=None: [{"text": each.text, "label": each.label} for each in samples],
    "df attribute": TableDataset,
}


def create_fingerprinted_datasets(samples, directory):
    """Returns a dataset for each kind of fingerprint. The files are not images, so no encoder affects their bytes."""
    labels, contents = [each.label for each in samples], [each.content for each in samples]
    for sample in samples:
        Path(directory, CLASS_NAMES[sample.label]).mkdir(parents=True, exist_ok=True)
        Path(directory, CLASS_NAMES[sample.label], f"{sample.content:03d}.png").write_text(sample.text * 2000)
    return {
        "file": ImageFolder(directory, loader=str),
        "text": [(each.text, each.label) for each in samples],
        "input": create_tensor_dataset(samples),
        "record": pd.DataFrame({"width": contents, "color": "red", "label": labels}),
        "id": pd.DataFrame({"id": [f"row{each}" for each in contents], "label": labels}),
    }


def read_samples(data):
    """Returns the content and the label of each item."""
    samples = []
    for item in (
        data.to_dict("records") if isinstance(data, pd.DataFrame) else (data[index] for index in range(len(data)))
    ):
        content, label = item.values() if isinstance(item, dict) else item
        if isinstance(content, Image.Image):
            content = content.convert("L").getpixel((0, 0))
        content = content.split()[1] if isinstance(content, str) else np.ravel(content)[0]
        samples.append(Sample(int(content), CLASS_NAMES.index(label) if isinstance(label, str) else int(label)))
    return samples


def audit_dataset(data, class_names=CLASS_NAMES, **options):
    labels = [sample.label for sample in read_samples(data)]
    return audit(0.05 + 0.85 * np.eye(3)[labels], labels, class_names=class_names, **options).with_dataset(data)


def review_rows(report, decisions, path, split=None):
    """Writes the decisions, a class index or "drop" by row, as the review page would, and loads them."""
    rows = report.build_row_table(np.array(list(decisions)))
    names = [None if each == "drop" else report.class_names[each] for each in decisions.values()]
    rows = rows.assign(label=list(decisions.values()), label_name=names, split=split)
    rows.filter(regex="id|given|^label|split|path|fingerprint").drop(columns="confidence").to_csv(path, index=False)
    return Corrections.load(path)
