"""Fine-tune a Hugging Face text classifier and find wrong labels. Needs `pip install transformers`.

python examples/text_classifier.py                      # generated messages, some mislabeled
python examples/text_classifier.py --csv messages.csv   # your own, with columns `text` and `label`
"""

import argparse
import itertools

import lightning as L
import pandas as pd
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, random_split
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from cj_lightning import LabelNoiseMonitor
from cj_lightning.functional import simulate_label_noise

PREFIXES = ["", "Hello, ", "Please help: ", "Once again ", "Sorry, but "]
SUFFIXES = [".", " today.", " this week.", ", what now?", ". Thanks."]
COMPLAINTS = {
    "account": ["I forgot my password", "I cannot log in", "my profile is locked", "my username is taken"],
    "billing": ["I was charged twice", "the invoice is wrong", "my refund is missing", "the fee went up"],
    "delivery": ["the parcel is late", "the courier never came", "the box got lost", "tracking has stalled"],
}


class TextClassifier(L.LightningModule):
    """A standard LightningModule, with no code for the monitor."""

    def __init__(self, model_name: str, class_names: list[str], learning_rate: float) -> None:
        super().__init__()
        id2label = dict(enumerate(class_names))
        self.model = AutoModelForSequenceClassification.from_pretrained(model_name, id2label=id2label).train()
        self.learning_rate = learning_rate

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(**batch).loss

    def validation_step(self, batch: dict[str, Tensor]) -> None:
        self.log("val_loss", self.model(**batch).loss, batch_size=len(batch["labels"]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.learning_rate)


class MessageDataset(Dataset[tuple[str, int]]):
    def __init__(self, table: pd.DataFrame) -> None:
        labels = pd.Categorical(table["label"])
        self.classes: list[str] = labels.categories.tolist()
        self.items: list[tuple[str, int]] = list(zip(table["text"], labels.codes.tolist(), strict=True))

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> tuple[str, int]:
        return self.items[index]


def generate_table() -> pd.DataFrame:
    texts, true_labels = [], []
    for label, complaints in enumerate(COMPLAINTS.values()):
        for parts in itertools.product(PREFIXES, complaints, SUFFIXES):
            texts.append("".join(parts))
            true_labels.append(label)
    labels = simulate_label_noise(torch.tensor(true_labels), 0.1)
    return pd.DataFrame({"text": texts, "label": [list(COMPLAINTS)[label] for label in labels]})


def main(argv: list[str] | None = None) -> LabelNoiseMonitor:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--csv", help="a table with the columns `text` and `label`")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased", help="a model name or directory")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--output", default="runs", help="output directory")
    args = parser.parse_args(argv)
    L.seed_everything(0, verbose=False)

    table = pd.read_csv(args.csv, dtype=str, keep_default_na=False) if args.csv else generate_table()
    if not {"text", "label"} <= set(table):
        parser.error(f"{args.csv} needs the columns `text` and `label`; it has {list(table)}")
    dataset = MessageDataset(table)
    train_set, val_set = random_split(dataset, [0.7, 0.3])
    tokenizer = AutoTokenizer.from_pretrained(args.model)

    def collate_batch(items: list[tuple[str, int]]) -> dict[str, Tensor]:
        texts, labels = zip(*items, strict=True)
        encoded = tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
        return {**encoded, "labels": torch.tensor(labels)}

    monitor = LabelNoiseMonitor()
    trainer = L.Trainer(
        callbacks=[monitor],
        logger=TensorBoardLogger(args.output, name="text_classifier", default_hp_metric=False),
        max_epochs=args.epochs,
        enable_checkpointing=False,
    )
    trainer.fit(
        TextClassifier(args.model, dataset.classes, args.learning_rate),
        DataLoader(train_set, batch_size=16, shuffle=True, collate_fn=collate_batch),
        DataLoader(val_set, batch_size=64, collate_fn=collate_batch),
    )

    top_issues = monitor.reports["train"].top(10)
    print(top_issues[["text", "given_name", "suggested_name", "error_probability"]].to_string(index=False))
    return monitor


if __name__ == "__main__":
    main()
