"""Find missing and spurious labels. Each image shows three digits; its labels mark the digits that are present.

python examples/multilabel.py
"""

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from cj_lightning import LabelNoiseMonitor


class MultilabelClassifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 128, 8, stride=8), nn.ReLU(), nn.Conv2d(128, 10, 1), nn.AdaptiveMaxPool2d(1), nn.Flatten()
        )

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        return nn.functional.binary_cross_entropy_with_logits(self.layers(images), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def generate_dataset(sample_count: int) -> TensorDataset:
    """Generate images, (N, 1, 8, 24), and their labels, (N, 10), of which 3% are flipped."""
    digits = load_digits()
    digit_indices = torch.randint(len(digits.target), (sample_count, 3))
    tiles = torch.tensor(digits.images, dtype=torch.float32)[digit_indices] / 16
    is_present = nn.functional.one_hot(torch.tensor(digits.target)[digit_indices]).any(dim=1)
    labels = is_present ^ (torch.rand(is_present.shape) < 0.03)
    return TensorDataset(torch.cat(tiles.unbind(1), dim=2).unsqueeze(1), labels.float())


def main() -> LabelNoiseMonitor:
    L.seed_everything(0, verbose=False)
    loader = DataLoader(generate_dataset(2000), batch_size=32, shuffle=True)

    monitor = LabelNoiseMonitor(task="multilabel", class_names=[f"digit {digit}" for digit in range(10)])
    trainer = L.Trainer(callbacks=[monitor], max_epochs=10, default_root_dir="runs/multilabel")
    trainer.fit(MultilabelClassifier(), loader)

    print(monitor.reports["train"].top(5)[["id", "attribute", "problem", "error_probability"]])
    return monitor


if __name__ == "__main__":
    main()
