"""The networks that the live benchmark trains on Fashion-MNIST, and their inputs."""

import copy
from functools import cache

import torch
from torch import Tensor, nn
lazy from transformers import AutoModel

from examples.fashion_data import load_fashion
from examples.fashion_model import FashionCNN

PRETRAINED_MODEL_NAME = "facebook/dinov2-small"
FROZEN_BLOCK_COUNT = 8  # of 12
PRETRAINED_IMAGE_SIZE = 56


def build_network(model_name: str) -> nn.Module:
    if model_name == "mlp":
        return nn.Sequential(
            nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
        )
    return FashionCNN().layers if model_name == "cnn" else FineTunedBlocks()


@cache
def load_inputs(model_name: str, train: bool, sample_count: int) -> Tensor:
    images = (load_fashion(train=train, limit=sample_count)[0] - 0.286) / 0.353
    return torch.cat([_apply_frozen_blocks(batch) for batch in images.split(256)]) if model_name == "dinov2" else images


class FineTunedBlocks(nn.Module):
    """The pretrained model's last blocks and a new head. `load_inputs` caches the output of the frozen blocks."""

    def __init__(self) -> None:
        super().__init__()
        backbone = copy.deepcopy(_load_backbone()).train()
        self.blocks, self.norm = backbone.encoder.layer[FROZEN_BLOCK_COUNT:], backbone.layernorm
        self.head = nn.Linear(2 * backbone.config.hidden_size, 10)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = self.norm(_apply_blocks(self.blocks, tokens))
        return self.head(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))


@cache
def _load_backbone() -> nn.Module:
    return AutoModel.from_pretrained(PRETRAINED_MODEL_NAME)


@torch.no_grad()
def _apply_frozen_blocks(images: Tensor) -> Tensor:
    pixels = nn.functional.interpolate(images, size=PRETRAINED_IMAGE_SIZE, mode="bilinear").expand(-1, 3, -1, -1)
    backbone = _load_backbone()
    return _apply_blocks(backbone.encoder.layer[:FROZEN_BLOCK_COUNT], backbone.embeddings(pixels))


def _apply_blocks(blocks: nn.ModuleList, tokens: Tensor) -> Tensor:
    with torch.autocast("cpu", torch.bfloat16):
        for block in blocks:
            tokens = block(tokens)
    return tokens.float()
