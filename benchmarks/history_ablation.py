"""The effect of each constant of `HistoryConfig` that sets the weight of a pass.

    python -m benchmarks.history_ablation CACHE_DIRECTORY

Replays the runs that `detection_live` and `detection_crowd` stored with --cache, and small networks on Gaussian
clusters that memorize within three epochs, or learn clean labels slowly. Each row changes one constant.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn

from benchmarks.detection_scores import Row, compute_f1, print_table
from cj_lightning.algorithms.evidence.averaging import EvidenceAverager
from cj_lightning.algorithms.evidence.config import DEFAULT_HISTORY_CONFIG, HistoryConfig
from cj_lightning.algorithms.evidence.top_k import TopKEvidence, compute_evidence
from cj_lightning.algorithms.noise_model.model import NoiseModel, select_default_flags
from cj_lightning.functional import simulate_label_noise

VARIANTS: dict[str, tuple[Any, ...]] = {
    "recency_exponent": (0, 2),
    "held_out_smoothings": ((0.3,), (1.0,)),
    "contradiction_margin": (0, 0.5),
    "min_contradiction_ratio": (0, 0.8, 1),
    "contradiction_tolerance": (0, 1),
    "suspect_tolerance": (0, 0.1, 100),
    "min_contradicted_share": (0, 0.3),
}


class Run(NamedTuple):
    group: str
    class_count: int
    passes: list[TopKEvidence]
    is_wrong: Tensor


def create_run(group: str, logits: Tensor, given: Tensor, true: Tensor) -> Run:
    return Run(group, logits.shape[2], [compute_evidence(probs, given) for probs in logits.softmax(2)], given != true)


def load_runs(cache: Path) -> Iterator[Run]:
    for path, split in product(sorted(cache.glob("*.pt")), ("train", "val")):
        stored = torch.load(path)
        group = "val" if split == "val" else "Fashion" if path.stem.startswith(("mlp", "cnn", "dinov2")) else "crowd"
        yield create_run(group, *(stored[key][split] for key in ("logits", "given", "true")))


def train_on_clusters(group: str, row_count: int, rate: float, learning_rate: float, batch_size: int) -> Run:
    true = torch.randint(4, (row_count,))
    inputs, given = torch.randn(row_count, 64) + 4 * torch.eye(64)[true], simulate_label_noise(true, rate, 4)
    network = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 4))
    optimizer, logits = torch.optim.Adam(network.parameters(), learning_rate), torch.zeros(10, row_count, 4)
    for epoch_logits in logits:
        for rows in torch.randperm(row_count).split(batch_size):
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores := network(inputs[rows]), given[rows]).backward()
            optimizer.step()
            epoch_logits[rows] = scores.detach()
    return create_run(group, logits, given, true)


def score_run(run: Run, config: HistoryConfig) -> Row:
    averager = EvidenceAverager(run.class_count, in_sample=run.group != "val", config=config)
    for evidence in run.passes:
        averager.update(torch.arange(len(run.is_wrong)), evidence)
    evidence = averager.get_evidence()
    model = NoiseModel.fit(evidence, run.class_count)
    probability = model.compute_posterior(evidence)[0]
    threshold = model.compute_short_list_threshold(probability, int(evidence.is_ranked_below().sum()))
    flags, error = select_default_flags(probability, threshold), probability.mean() - run.is_wrong.float().mean()
    return {"group": run.group, "F1": compute_f1(flags.numpy(), run.is_wrong.numpy()), "rate error": abs(float(error))}


def score_config(name: str, runs: list[Run], config: HistoryConfig) -> Row:
    if name != "default":  # a constant applies to either held-out or training passes
        runs = [run for run in runs if (run.group == "val") == name.startswith("held_out")]
    means = pd.DataFrame(score_run(run, config) for run in runs).groupby("group").mean()
    f1_scores = {f"{group} F1": value for group, value in means["F1"].drop("clean", errors="ignore").items()}
    return {"config": name} | f1_scores | {f"{group} error": value for group, value in means["rate error"].items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cache", type=Path)
    torch.manual_seed(0)
    runs = [*load_runs(parser.parse_args().cache)]
    runs += [
        train_on_clusters("fast", 1000, rate, *options)
        for rate in (0.02, 0.1, 0.2)
        for options in ((1e-2, 64), (3e-3, 64))
    ]
    runs += [
        train_on_clusters("clean", *options)
        for options in ((1000, 0, 3e-3, 64), (2000, 0, 2e-4, 64), (20_000, 0, 2e-4, 512))
    ]
    configs = {"default": DEFAULT_HISTORY_CONFIG} | {
        f"{name}={value}": replace(DEFAULT_HISTORY_CONFIG, **{name: value})
        for name, values in VARIANTS.items()
        for value in values
    }
    print_table(
        "Mean F1, and mean error of the noise rate", (score_config(name, runs, each) for name, each in configs.items())
    )


if __name__ == "__main__":
    main()
