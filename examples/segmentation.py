"""Rank images by the error probability of their masks. Every tenth mask gives its disk the wrong class.

python examples/segmentation.py
"""

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from cj_lightning import LabelNoiseMonitor

CLASS_NAMES = ["background", "red", "green", "blue"]
IMAGE_SIZE = 32
IGNORE_INDEX = 255


class SegmentationModel(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, len(CLASS_NAMES), 3, padding=1)
        )

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, masks = batch
        return nn.functional.cross_entropy(self.layers(images), masks, ignore_index=IGNORE_INDEX)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def generate_dataset(image_count: int) -> TensorDataset:
    """Generate noisy images of a colored disk, (N, 3, H, W), and masks that ignore its boundary, (N, H, W)."""
    x, y = torch.randint(8, IMAGE_SIZE - 8, (2, image_count, 1, 1))
    distance = ((torch.arange(IMAGE_SIZE) - x) ** 2 + (torch.arange(IMAGE_SIZE)[:, None] - y) ** 2).sqrt()
    radius, colors = torch.randint(5, 9, (image_count, 1, 1)), torch.randint(1, 4, (image_count, 1, 1))
    masks = (distance < radius) * colors
    pixel_noise = torch.rand(image_count, 3, IMAGE_SIZE, IMAGE_SIZE)
    images = 0.6 * nn.functional.one_hot(masks)[..., 1:].movedim(-1, 1) + 0.4 * pixel_noise
    masks[::10] = torch.tensor([0, 2, 3, 1])[masks[::10]]
    masks[(distance >= radius) & (distance < radius + 1)] = IGNORE_INDEX
    return TensorDataset(images, masks)


def main() -> LabelNoiseMonitor:
    L.seed_everything(0, verbose=False)
    loader = DataLoader(generate_dataset(200), batch_size=8, shuffle=True)

    monitor = LabelNoiseMonitor(class_names=CLASS_NAMES, ignore_index=IGNORE_INDEX)
    trainer = L.Trainer(callbacks=[monitor], max_epochs=5, default_root_dir="runs/segmentation")
    trainer.fit(SegmentationModel(), loader)

    print(monitor.reports["train"].top(5)[["id", "given_name", "suggested_name", "suspect_share"]])
    return monitor


if __name__ == "__main__":
    main()
