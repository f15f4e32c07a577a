"""`LabelNoiseMonitor()` on training runs with labels by people, with and without mixup, beside cleanlab.

    python -m benchmarks.detection_crowd DATA_DIRECTORY [--seed 0] [--cache DIRECTORY]

Two recorded runs of a CNN are replayed. The other networks train here, far past memorization. With --cache, the
predictions of the runs without mixup are stored for `benchmarks.history_ablation`.
"""

import argparse
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, override

import numpy as np
import pandas as pd
import torch
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.detection_live import ReplayModule, fit_with_monitor, save_run, score_reports
from benchmarks.detection_scores import Row, check_target, print_table, score_report

VAL_SIZE = 2000
MIXUP_ALPHA = 0.8
RECORDED_TARGETS = {"random_label2": 0.67, "aggre_label": 0.53}
VOCABULARY_SIZE, TEXT_LENGTH = 8000, 48


class LiveCase(NamedTuple):
    name: str
    inputs: Tensor
    given: Tensor
    true: Tensor
    learning_rate: float
    epochs: int

    def build_network(self) -> tuple[nn.Module, nn.Module]:
        """An encoder and a head. Mixup is applied between them, as token ids cannot be mixed."""
        class_count = int(self.given.max()) + 1
        if not self.inputs.is_floating_point():
            return nn.EmbeddingBag(VOCABULARY_SIZE + 1, 32, padding_idx=0), nn.Linear(32, class_count)
        width = 256 if self.inputs.shape[1] < 1000 else 32
        layers = nn.Linear(self.inputs.shape[1], width), nn.ReLU(), nn.Linear(width, class_count)
        return nn.Identity(), nn.Sequential(*layers)


class LiveModule(ReplayModule):
    """Trains a network, and records its logits. The last `VAL_SIZE` rows are held out."""

    def __init__(self, case: LiveCase, uses_mixup: bool) -> None:
        self.inputs = split_rows(case.inputs)
        class_count = int(case.given.max()) + 1
        super().__init__({split: torch.zeros(case.epochs, len(x), class_count) for split, x in self.inputs.items()})
        self.encoder, self.head = case.build_network()
        self.learning_rate, self.uses_mixup = case.learning_rate, uses_mixup

    @override
    def predict(self, split: str, indices: Tensor) -> Tensor:
        logits = self.head(self.encoder(self.inputs[split][indices]))
        self.recorded_logits[split][self.current_epoch, indices] = logits.detach()
        return logits

    @override
    def training_step(self, batch: list[Tensor]) -> dict[str, Tensor]:
        if not self.uses_mixup:
            return super().training_step(batch)
        features, labels = self.encoder(self.inputs["train"][batch[0]]), batch[1]
        share, order = torch.distributions.Beta(MIXUP_ALPHA, MIXUP_ALPHA).sample(), torch.randperm(len(labels))
        logits = self.head(share * features + (1 - share) * features[order])
        return {"loss": share * cross_entropy(logits, labels) + (1 - share) * cross_entropy(logits, labels[order])}

    @override
    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.learning_rate, fused=True)


def split_rows(values: Tensor, dim: int = 0) -> dict[str, Tensor]:
    return dict(zip(("train", "val"), values.tensor_split([-VAL_SIZE], dim), strict=True))


def load_live_cases(data_directory: Path) -> Iterator[LiveCase]:
    news = pd.read_csv(data_directory / "agnews.csv.gz")
    given, true = (torch.tensor(news[name].to_numpy()) for name in ("given", "true"))
    vectorizer = CountVectorizer(max_features=VOCABULARY_SIZE).fit(news["text"])
    vocabulary, texts = vectorizer.vocabulary_, map(vectorizer.build_analyzer(), news["text"])
    tokens = [[vocabulary.get(word, -1) + 1 for word in words] + [0] * TEXT_LENGTH for words in texts]
    yield LiveCase("AG News, embeddings", torch.tensor([row[:TEXT_LENGTH] for row in tokens]), given, true, 5e-3, 14)
    weights = TfidfVectorizer(max_features=4000, sublinear_tf=True, stop_words="english").fit_transform(news["text"])
    yield LiveCase("AG News, TF-IDF", torch.tensor(weights.astype(np.float32).toarray()), given, true, 3e-3, 10)

    stored, labels = (np.load(data_directory / f"cifar10_{name}.npz") for name in ("features", "labels"))
    features = torch.tensor(stored["codes"] * stored["scale"]).float()[: 12_000 + VAL_SIZE]
    features = (features - features.mean(0)) / features.std(0)
    for name in ("random_label2", "aggre_label"):
        given, true = (torch.tensor(labels[key][: len(features)]).long() for key in (name, "clean_label"))
        yield LiveCase(f"CIFAR-10 features, {name}", features, given, true, 1e-3, 15)


def score_run(name: str, module: ReplayModule, given: Tensor, true: Tensor, batch_size: int, cache: Path | None) -> Row:
    given_labels, true_labels = split_rows(given), split_rows(true)
    reports = [each["train"] for each in fit_with_monitor(module, given_labels, batch_size)]
    if cache:
        save_run(cache / f"{name}.pt", module.recorded_logits, given_labels, true_labels)
    scores = score_reports(reports, module.recorded_logits["train"], given_labels["train"], true_labels["train"])
    return {"run": name} | scores


def replay_recorded_runs(data_directory: Path, cache: Path | None) -> Iterator[Row]:
    for name in RECORDED_TARGETS:
        run = np.load(data_directory / f"run_cnn_{name}.npz")
        module = ReplayModule(split_rows(torch.tensor(run["codes"]).float() / -16, dim=1))
        yield score_run(name, module, torch.tensor(run["given"]).long(), torch.tensor(run["true"]).long(), 4096, cache)


def run_live_case(case: LiveCase, seed: int, cache: Path | None) -> Row:
    torch.manual_seed(seed)
    row = score_run(case.name, LiveModule(case, uses_mixup=False), case.given, case.true, 128, cache)
    report = fit_with_monitor(LiveModule(case, uses_mixup=True), split_rows(case.given), 128)[-1]["train"]
    scores = score_report(report, split_rows(case.given != case.true)["train"].numpy())
    return row | {"mixup F1": scores["F1"], "mixup noise_rate": scores["noise_rate"]}


def check_targets(recorded: pd.DataFrame, live: pd.DataFrame) -> Iterator[Row]:
    for name, f1 in zip(recorded["run"], recorded["F1"], strict=True):
        yield check_target(f"recorded {name}: F1", f1, at_least=RECORDED_TARGETS[name])
    yield check_target(
        "smallest F1 lead on cleanlab's best epoch", (live["F1"] - live["cleanlab best F1"]).min(), at_least=0
    )
    yield check_target("largest loss of F1 with mixup", (live["F1"] - live["mixup F1"]).max(), at_most=0.04)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, help="directory that receives each run's predictions")
    args = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    torch.set_flush_denormal(True)

    recorded = print_table("Recorded runs, training split", replay_recorded_runs(args.data_directory, args.cache))
    rows = [run_live_case(case, args.seed, args.cache) for case in load_live_cases(args.data_directory)]
    print_table("Targets", check_targets(recorded, print_table("Live runs, training split", rows)))


if __name__ == "__main__":
    main()
