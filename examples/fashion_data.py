"""Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research, 2017) from a directory of idx files.

Debian's dataset-fashion-mnist package installs the four files in the default directory.
"""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

DEFAULT_DATA_DIRECTORY = "/usr/share/datasets/fashion-mnist"
CLASS_NAMES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]


class FashionDataset(TensorDataset):
    """(image, label) items, with the class names in `classes`, as in torchvision's datasets."""

    classes = CLASS_NAMES


def load_fashion(
    data_directory: str | Path = DEFAULT_DATA_DIRECTORY, *, train: bool = True, limit: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return the first `limit` images, (N, 1, 28, 28) in [0, 1], and their labels, (N,)."""
    prefix = "train" if train else "t10k"
    images = read_idx(Path(data_directory) / f"{prefix}-images-idx3-ubyte", limit)
    labels = read_idx(Path(data_directory) / f"{prefix}-labels-idx1-ubyte", limit)
    return images.unsqueeze(1) / 255, labels.long()


def read_idx(path: Path, limit: int | None = None) -> Tensor:
    """Read the first `limit` items of the uint8 idx file at `path` or `path`.gz."""
    gzip_path = path.with_name(f"{path.name}.gz")
    if not path.exists() and not gzip_path.exists():
        raise FileNotFoundError(
            f"Neither {path} nor {gzip_path.name} exists. Install Debian's dataset-fashion-mnist, or pass a "
            "directory with the four files from https://github.com/zalandoresearch/fashion-mnist."
        )
    with open(path, "rb") if path.exists() else gzip.open(gzip_path) as file:
        dimension_count = file.read(4)[3]
        item_count, *shape = np.frombuffer(file.read(4 * dimension_count), ">u4").tolist()
        item_count = item_count if limit is None else min(item_count, limit)
        values = bytearray(file.read(item_count * int(np.prod(shape))))
    return torch.frombuffer(values, dtype=torch.uint8).reshape(item_count, *shape)
