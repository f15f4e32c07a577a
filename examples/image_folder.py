"""Clean a torchvision ImageFolder in two rounds: train, review, `cj-lightning apply`, add files, and repeat.

The images are scikit-learn's digits, every tenth in a wrong directory. The review is simulated: each file's name
starts with its true class. With real data, open review.html and save corrections.csv instead.

python examples/image_folder.py
"""

import argparse
from pathlib import Path

import lightning as L
import numpy as np
import pandas as pd
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from cj_lightning import LabelNoiseMonitor, cli

CLASS_NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=5e-3)


def write_digits(root: Path, indices: range) -> None:
    digits = load_digits()
    for index in indices:
        true_label = digits.target[index]
        label = (true_label + 1 + index // 10 % 9) % 10 if index % 10 == 3 else true_label
        (root / CLASS_NAMES[label]).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray((15 * digits.images[index]).astype(np.uint8))
        image.save(root / CLASS_NAMES[label] / f"{CLASS_NAMES[true_label]}-{index}.png")


def train_model(image_directory: Path, output_directory: Path, decisions: list[str], epochs: int) -> None:
    L.seed_everything(0, verbose=False)
    dataset = ImageFolder(image_directory, transforms.ToTensor())
    monitor = LabelNoiseMonitor(dirpath=output_directory, corrections=decisions)
    quiet_options = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(callbacks=[monitor], max_epochs=epochs, devices=1, logger=False, **quiet_options)
    trainer.fit(Classifier(), DataLoader(dataset, batch_size=32, shuffle=True))


def get_true_class(path: str | Path) -> str:
    return Path(path).name.partition("-")[0]


def simulate_review(issues_path: Path, corrections_path: Path) -> None:
    issues = pd.read_csv(issues_path)
    issues.assign(label=issues["path"].map(get_true_class)).to_csv(corrections_path, index=False)


def count_misfiled_images(root: Path) -> int:
    return sum(get_true_class(path) != path.parent.name for path in root.glob("*/*.png"))


def main(argv: list[str] | None = None) -> pd.DataFrame:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=800, help="number of new images in each round, up to 898")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--output", type=Path, default="runs/image_folder", help="a new output directory")
    args = parser.parse_args(argv)

    decisions: list[str] = []
    results = []
    for index in range(2):
        source, corrected = args.output / f"images{index}", args.output / f"images{index + 1}"
        report_directory = args.output / f"round{index + 1}"
        write_digits(source, range(index * args.images, (index + 1) * args.images))
        train_model(source, report_directory, decisions, args.epochs)
        decisions.append(str(report_directory / "corrections.csv"))
        simulate_review(report_directory / "train" / "issues.csv", Path(decisions[-1]))
        if exit_code := cli.main(["apply", *decisions, str(source), "--output", str(corrected)]):
            raise SystemExit(exit_code)
        results.append({"misfiled before": count_misfiled_images(source), "after": count_misfiled_images(corrected)})
    table = pd.DataFrame(results, pd.RangeIndex(1, 3, name="round"))
    print(table)
    return table


if __name__ == "__main__":
    main()
