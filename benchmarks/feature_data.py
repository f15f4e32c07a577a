"""Embeddings for the features benchmark: the datasets, edited copies of their first samples, and junk."""

import inspect
import string
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate, normalize
lazy import transformers

from examples.fashion_data import load_fashion

COPY_COUNT, JUNK_COUNT = 100, 40
TEXT_MODEL, IMAGE_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "facebook/dinov2-small"


class Plants(NamedTuple):
    copies: dict[str, np.ndarray]
    junk: dict[str, np.ndarray]


def load_cached(path: Path, compute: Callable[[], Tensor]) -> np.ndarray:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, compute().numpy())
    return np.load(path)


@torch.inference_mode()
def embed_texts(texts: list[str]) -> Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT_MODEL)
    model, parts = transformers.AutoModel.from_pretrained(TEXT_MODEL).eval(), []
    for start in range(0, len(texts), 32):
        batch = tokenizer(texts[start : start + 32], padding=True, truncation=True, max_length=128, return_tensors="pt")
        parts.append(normalize((model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)))
    return torch.cat(parts)


@torch.inference_mode()
def embed_images(images: Tensor) -> Tensor:
    """As cifar10_features was computed: at 98 pixels, with ImageNet's normalization."""
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    pixels = (interpolate(images, size=98, mode="bicubic") - mean) / deviation
    return transformers.AutoModel.from_pretrained(IMAGE_MODEL).eval()(pixels).pooler_output


def load_cifar(directory: Path) -> tuple[np.ndarray, dict[str, np.ndarray], np.ndarray]:
    """The features, each set of crowd labels, and the true labels."""
    stored = np.load(directory / "cifar10_features.npz")
    features = (stored["codes"] * stored["scale"]).astype(np.float32)
    labels = {name: column[: len(features)] for name, column in np.load(directory / "cifar10_labels.npz").items()}
    return (
        features,
        {name: labels[name] for name in ("aggre_label", "random_label2", "random_label3")},
        labels["clean_label"],
    )


def load_news(directory: Path, cache: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The embeddings, the given labels and the true labels."""
    table = pd.read_csv(directory / "agnews.csv.gz")
    features = load_cached(cache / "agnews.npy", lambda: embed_texts(table["text"].tolist()))
    return features, table["given"].to_numpy(), table["true"].to_numpy()


def make_synthetic_plants(features: np.ndarray) -> Plants:
    noise = np.random.default_rng(0).standard_normal((COPY_COUNT, features.shape[1]), np.float32) * features.std(0)
    copies = {"Gaussian noise, 0.1 SD": features[:COPY_COUNT] + 0.1 * noise}
    return Plants(copies, {"Gaussian vectors": features.mean(0) + noise[:JUNK_COUNT]})


def make_cifar_plants(directory: Path, cache: Path, features: np.ndarray) -> Plants:
    torch.manual_seed(0)
    with Image.open(directory / "cifar10_images.jpg") as sheet:
        strip = torch.tensor(np.asarray(sheet)[:32, : 32 * COPY_COUNT])
    images = strip.unflatten(1, (COPY_COUNT, 32)).permute(1, 3, 0, 2) / 255
    copies = {"brightened": (images * 1.15).clamp(0, 1), "mirrored": images.flip(3)}
    junk = {
        "color blobs": interpolate(torch.rand(JUNK_COUNT, 3, 4, 4), size=32, mode="bilinear"),
        "Fashion-MNIST": load_fashion(limit=JUNK_COUNT)[0].expand(-1, 3, -1, -1),
    }
    return add_plants(make_synthetic_plants(features), copies, junk, embed_images, cache)


def make_news_plants(directory: Path, cache: Path, features: np.ndarray) -> Plants:
    texts, generator = pd.read_csv(directory / "agnews.csv.gz")["text"][:COPY_COUNT], np.random.default_rng(0)
    letters = [*string.ascii_lowercase, *" " * 5]
    junk = {
        "random letters": ["".join(generator.choice(letters, 50)) for _ in range(JUNK_COUNT)],
        "source code": [line for line in inspect.getsource(inspect).splitlines() if "=" in line[30:]][:JUNK_COUNT],
    }
    copies = {"last 15% cut": [text[: int(0.85 * len(text))] for text in texts]}
    return add_plants(make_synthetic_plants(features), copies, junk, embed_texts, cache)


def add_plants(plants: Plants, copies: dict, junk: dict, embed: Callable[..., Tensor], cache: Path) -> Plants:
    for embeddings, inputs in zip(plants, (copies, junk), strict=True):
        for name, values in inputs.items():
            embeddings[name] = load_cached(cache / f"{name}.npy", lambda values=values: embed(values))
    return plants
