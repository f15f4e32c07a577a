"""Clean a DataFrame of texts in two rounds: train, review, apply, add and shuffle rows, and repeat.

The labels are names, which the collate function encodes. The review is simulated from the words of each message.
With real data, open review.html and save corrections.csv instead.

python examples/text_table.py
"""

import argparse
import random
from pathlib import Path

import lightning as L
import pandas as pd
import torch
from sklearn.feature_extraction.text import HashingVectorizer
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from cj_lightning import Corrections, LabelNoiseMonitor

TOPICS = {
    "account": ["password", "login", "profile", "username"],
    "billing": ["invoice", "refund", "payment", "fee"],
    "delivery": ["parcel", "courier", "tracking", "shipment"],
}
VECTORIZER = HashingVectorizer(n_features=256, token_pattern="[a-z]+")


class MessageDataset(Dataset):
    def __init__(self, table: pd.DataFrame) -> None:
        self.table = table

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> tuple[str, str]:
        return self.table["text"].iloc[index], self.table["label"].iloc[index]


def collate_messages(items: list[tuple[str, str]]) -> tuple[Tensor, Tensor]:
    texts, names = zip(*items, strict=True)
    features = torch.tensor(VECTORIZER.transform(texts).toarray(), dtype=torch.float32)
    return features, torch.tensor([list(TOPICS).index(name) for name in names])


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(VECTORIZER.n_features, len(TOPICS))

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.linear(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.1)


def generate_messages(ticket_numbers: range) -> pd.DataFrame:
    """About a tenth of the labels are wrong."""
    rng, rows = random.Random(ticket_numbers.start), []
    for number in ticket_numbers:
        topic, other_topic = rng.sample(list(TOPICS), 2)
        text = "Ticket {}: a problem with my {} and the {}".format(number, *rng.sample(TOPICS[topic], 2))
        rows.append({"text": text, "label": other_topic if rng.random() < 0.1 else topic})
    return pd.DataFrame(rows)


def get_true_topic(text: str) -> str:
    return next(topic for topic, words in TOPICS.items() if text.split()[-1] in words)


def count_wrong_labels(table: pd.DataFrame) -> int:
    return int((table["label"] != table["text"].map(get_true_topic)).sum())


def main(argv: list[str] | None = None) -> pd.DataFrame:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=300, help="number of new rows in each round")
    parser.add_argument("--output", type=Path, default="runs/text_table", help="output directory")
    args = parser.parse_args(argv)

    L.seed_everything(0, verbose=False)
    quiet_options = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    table, corrections, results = pd.DataFrame(), Corrections(), []
    for index in range(2):
        new_rows = generate_messages(range(index * args.rows, (index + 1) * args.rows))
        table = pd.concat([table, new_rows]).sample(frac=1, random_state=0)
        directory = args.output / f"round{index + 1}"
        monitor = LabelNoiseMonitor(dirpath=directory, corrections=corrections)
        trainer = L.Trainer(callbacks=[monitor], max_epochs=5, devices=1, logger=False, **quiet_options)
        trainer.fit(Classifier(), DataLoader(MessageDataset(table), 32, shuffle=True, collate_fn=collate_messages))

        issues = monitor.reports["train"].issues
        issues.assign(label=issues["text"].map(get_true_topic)).to_csv(directory / "corrections.csv", index=False)
        corrections = corrections.merge(Corrections.load(directory / "corrections.csv"))
        corrected = corrections.apply(table)
        results.append({"wrong before": count_wrong_labels(table), "after": count_wrong_labels(corrected)})
        table = corrected
    table.to_csv(args.output / "messages.csv", index=False)
    summary = pd.DataFrame(results, pd.RangeIndex(1, 3, name="round"))
    print(summary)
    return summary


if __name__ == "__main__":
    main()
