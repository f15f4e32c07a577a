"""The Fashion-MNIST example under LightningCLI, where a YAML file attaches the monitor.

python examples/fashion_cli.py fit --config configs/single_device.yaml
"""

from fashion_mnist import FashionDataModule
from fashion_model import FashionCNN
from lightning.pytorch.cli import LightningCLI


def main(argv: list[str] | None = None) -> LightningCLI:
    return LightningCLI(FashionCNN, FashionDataModule, args=argv)


if __name__ == "__main__":
    main()
