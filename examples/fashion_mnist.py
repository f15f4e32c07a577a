"""Find wrong labels in Fashion-MNIST while a CNN trains, on one device or several.

python examples/fashion_mnist.py --devices 2 --noise 0.2
"""

import argparse

import lightning as L
from fashion_data import DEFAULT_DATA_DIRECTORY, FashionDataset, load_fashion
from fashion_model import FashionCNN
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor
from torch.utils.data import DataLoader

from cj_lightning import LabelNoiseMonitor
from cj_lightning.functional import simulate_label_noise


class FashionDataModule(L.LightningDataModule):
    """Fashion-MNIST, with its test images for validation.

    Args:
        folder: The directory of the four idx files.
        noise: The fraction of labels to corrupt.
        limit: The maximum number of images per split.
        batch_size: Images per batch on each device.
    """

    def __init__(
        self, folder: str = DEFAULT_DATA_DIRECTORY, noise: float = 0.0, limit: int | None = None, batch_size: int = 128
    ) -> None:
        super().__init__()
        self.data_directory, self.noise, self.limit, self.batch_size = folder, noise, limit, batch_size

    def train_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        return self._create_loader(train=True)

    def val_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        return self._create_loader(train=False)

    def _create_loader(self, train: bool) -> DataLoader[tuple[Tensor, ...]]:
        images, labels = load_fashion(self.data_directory, train=train, limit=self.limit)
        labels = simulate_label_noise(labels, self.noise, num_classes=10)
        return DataLoader(FashionDataset(images, labels), self.batch_size, shuffle=train)


def main(argv: list[str] | None = None) -> LabelNoiseMonitor:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--folder", dest="data_directory", default=DEFAULT_DATA_DIRECTORY, help="directory of the idx files"
    )
    parser.add_argument("--devices", type=int, default=1, help="number of GPUs, or of processes without a GPU")
    parser.add_argument("--noise", type=float, default=0.0, help="fraction of labels to corrupt")
    parser.add_argument("--limit", type=int, help="maximum number of images per split")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--output", default="runs", help="output directory")
    args = parser.parse_args(argv)
    L.seed_everything(0, verbose=False)

    monitor = LabelNoiseMonitor()
    trainer = L.Trainer(
        callbacks=[monitor],
        logger=TensorBoardLogger(args.output, name="fashion_mnist", default_hp_metric=False),
        devices=args.devices,
        max_epochs=args.epochs,
    )
    trainer.fit(FashionCNN(), FashionDataModule(args.data_directory, args.noise, args.limit))
    trainer.print(monitor.reports["train"])
    return monitor


if __name__ == "__main__":
    main()
