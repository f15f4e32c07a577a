"""`audit` with its defaults beside cleanlab's module for each task, on injected errors.

    python -m benchmarks.tasks [--tasks binary token] [--seeds 2]

In each case a small network is trained on noisy labels, and both tools get the same predictions for
held-out samples whose labels are noisy too. F1 scores the default flags, average precision the ranking.
"""

import argparse
import io
import keyword
import sysconfig
import tokenize
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import cleanlab
import numpy as np
import pandas as pd
import torch
from cleanlab import multilabel_classification, segmentation, token_classification
from numpy.typing import ArrayLike
from sklearn.metrics import average_precision_score, f1_score
from torch import Tensor, nn

from cj_lightning import NoiseReport, audit
from cj_lightning.functional import simulate_label_noise
from examples.fashion_data import load_fashion

PADDING = -100
LINE_LENGTH = 24
VOCABULARY_SIZE = 4096
Scores = dict[str, object]


@dataclass(frozen=True)
class Case:
    """Held-out probabilities, with any class axis second, and the labels before and after corruption."""

    name: str
    probabilities: Tensor
    given: Tensor
    true: Tensor


def train_and_hold_out(
    name: str, model: nn.Module, inputs: Tensor, given: Tensor, true: Tensor, *, held_out: int, epochs: int
) -> Case:
    """Float labels are binary targets; integer labels are classes."""
    is_binary = given.is_floating_point()
    loss = nn.BCEWithLogitsLoss() if is_binary else nn.CrossEntropyLoss()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(epochs):
        for rows in torch.randperm(len(inputs) - held_out).split(64):
            optimizer.zero_grad()
            loss(model(inputs[rows]), given[rows]).backward()
            optimizer.step()
    with torch.no_grad():
        logits = torch.cat([model(batch) for batch in inputs[-held_out:].split(256)])
    probabilities = logits.sigmoid() if is_binary else logits.softmax(1)
    return Case(name, probabilities, given[-held_out:].long(), true[-held_out:].long())


def flip_labels(true: Tensor, lost: float, added: float) -> Tensor:
    return (true ^ (torch.rand(true.shape) < torch.where(true, lost, added))).float()


def make_fashion_strips(count: int, items: int) -> tuple[Tensor, Tensor]:
    """Images of several garments side by side, and their classes, (N, items)."""
    images, labels = load_fashion(limit=20_000)
    chosen = torch.randint(len(labels), (count, items))
    return torch.cat(images[chosen].unbind(1), dim=3), labels[chosen]


def make_binary_cases() -> Iterator[Case]:
    images, labels = load_fashion(limit=30_000)
    for name, classes, lost, added in [
        ("sneaker or ankle boot, 10% flipped", [7, 9], 0.1, 0.1),
        ("shirt or T-shirt, 20% flipped", [0, 6], 0.2, 0.2),
        ("bag or not, 30% of bags lost, 2% added", [0, 1, 2, 3, 5, 7, 9, 8], 0.3, 0.02),
    ]:
        chosen = torch.isin(labels, torch.tensor(classes)).nonzero()[:10_000, 0]
        true = labels[chosen] == classes[-1]
        model = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 1), nn.Flatten(0))
        given = flip_labels(true, lost, added)
        yield train_and_hold_out(name, model, images[chosen], given, true, held_out=2500, epochs=5)


def make_multilabel_cases() -> Iterator[Case]:
    images, classes = make_fashion_strips(11_000, items=3)
    true = nn.functional.one_hot(classes).any(dim=1)
    for name, lost, added in [("3% flipped", 0.03, 0.03), ("20% lost, 1% added", 0.2, 0.01)]:
        layers = [nn.Conv2d(1, 128, 28, stride=28), nn.ReLU(), nn.Conv2d(128, 10, 1)]
        model = nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten())
        given = flip_labels(true, lost, added)
        yield train_and_hold_out(f"three garments, {name}", model, images, given, true, held_out=3000, epochs=8)


def load_tagged_code(count: int, punctuation: bool) -> tuple[Tensor, Tensor]:
    """Lines of Python's standard library as hashed words, each tagged with its syntactic role."""
    lines: list[list[tuple[int, int]]] = [[]]
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        tokens = list(tokenize.tokenize(io.BytesIO(path.read_bytes()).readline))
        for before, token, after in zip(tokens, tokens[1:], tokens[2:], strict=False):
            if token.type == tokenize.NEWLINE and lines[-1]:
                lines.append([])
            elif token.type == tokenize.NAME or (punctuation and token.type == tokenize.OP):
                word = 1 + zlib.crc32(token.string.encode()) % (VOCABULARY_SIZE - 1)
                lines[-1].append((word, get_syntactic_role(before.string, token.string, after.string)))
        if len(lines) > count:
            break
    padded = torch.tensor([(line + [(0, PADDING)] * LINE_LENGTH)[:LINE_LENGTH] for line in lines[:count]])
    words, tags = padded[torch.randperm(count)].unbind(2)
    return words, tags


def get_syntactic_role(before: str, word: str, after: str) -> int:
    """Other, defined, called, attribute or variable."""
    roles = [not word.isidentifier() or keyword.iskeyword(word), before in ("def", "class"), after == "("]
    return [*roles, before == ".", True].index(True)


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY_SIZE, 32)
        self.layers = nn.Sequential(nn.Conv1d(32, 64, 3, padding=1), nn.ReLU(), nn.Conv1d(64, 5, 1))

    def forward(self, words: Tensor) -> Tensor:
        return self.layers(self.embedding(words).transpose(1, 2))


def make_token_cases() -> Iterator[Case]:
    for name, punctuation, rate, kind in [
        ("code, 5% uniform", True, 0.05, "uniform"),
        ("code without punctuation, 5% uniform", False, 0.05, "uniform"),
        ("code without punctuation, 15% pairs", False, 0.15, "pair"),
    ]:
        words, true = load_tagged_code(15_000, punctuation)
        given, is_labeled = true.clone(), true != PADDING
        given[is_labeled] = simulate_label_noise(true[is_labeled], rate, kind=kind, seed=torch.initial_seed())
        yield train_and_hold_out(name, Tagger(), words, given, true, held_out=4000, epochs=4)


class Segmenter(nn.Module):
    """Each 28 × 28 tile votes for a class, and each pixel for whether it is part of the garment."""

    def __init__(self) -> None:
        super().__init__()
        self.tiles = nn.Sequential(
            nn.Conv2d(1, 128, 28, stride=28), nn.ReLU(), nn.Conv2d(128, 11, 1), nn.Upsample(scale_factor=28)
        )
        self.pixels = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 11, 1))

    def forward(self, images: Tensor) -> Tensor:
        return self.tiles(images) + 4 * self.pixels(4 * images - 0.4)


def make_segmentation_cases() -> Iterator[Case]:
    images, classes = make_fashion_strips(4000, items=2)
    true = (images[:, 0] > 0.1) * (1 + classes.repeat_interleave(28, dim=1))[:, None]
    first = true[:, :, :28]
    for name, corrupted in [
        ("class swapped", (first > 0) * (1 + (first + torch.randint(9, (len(true), 1, 1))) % 10)),
        ("garment dropped", torch.zeros_like(first)),
        ("mask shifted", first.roll((3, 3), dims=(1, 2))),
    ]:
        given = true.clone()
        given[::7, :, :28] = corrupted[::7]
        name = f"two garments, {name} in 1 of 7"
        yield train_and_hold_out(name, Segmenter(), images, given, true, held_out=700, epochs=4)


def compare_tools(
    unit: str, wrong: ArrayLike, ours: tuple[ArrayLike, ArrayLike], theirs: tuple[ArrayLike, ArrayLike]
) -> Scores:
    """Each tool gives flags, and a score that is higher for likelier errors."""
    wrong = np.ravel(wrong)
    return {
        "unit": unit,
        "F1": f1_score(wrong, np.ravel(ours[0])),
        "cleanlab F1": f1_score(wrong, np.ravel(theirs[0])),
        "AP": average_precision_score(wrong, np.ravel(ours[1])),
        "cleanlab AP": average_precision_score(wrong, np.ravel(theirs[1])),
    }


def get_row_scores(report: NoiseReport) -> tuple[ArrayLike, ArrayLike]:
    samples = report.samples.sort_values([name for name in ("id", "position") if name in report.samples])
    return samples["flagged"], samples["error_probability"]


def get_sample_scores(report: NoiseReport) -> tuple[ArrayLike, ArrayLike]:
    """Whole samples, in the report's own ranking."""
    ranking = report.ranking.assign(rank=range(len(report.ranking))).sort_values("id")
    return ranking["flagged_count"] > 0, -ranking["rank"]


def score_binary(case: Case) -> Iterator[Scores]:
    labels, probabilities = case.given.numpy(), torch.stack([1 - case.probabilities, case.probabilities], 1)
    flags = cleanlab.filter.find_label_issues(labels, probabilities.numpy(), n_jobs=1)
    quality = cleanlab.rank.get_label_quality_scores(labels, probabilities.numpy())
    report = audit(case.probabilities, case.given)
    yield compare_tools("sample", case.given != case.true, get_row_scores(report), (flags, -quality))


def score_multilabel(case: Case) -> Iterator[Scores]:
    given = [row.nonzero()[:, 0].tolist() for row in case.given], case.probabilities.numpy()
    flags = multilabel_classification.filter.find_multilabel_issues_per_class(*given, n_jobs=1)
    quality = multilabel_classification.rank.get_label_quality_scores_per_class(*given)
    sample_quality = multilabel_classification.rank.get_label_quality_scores(*given)
    report, wrong = audit(case.probabilities, case.given, task="multilabel"), case.given != case.true
    yield compare_tools("label", wrong, get_row_scores(report), (flags, -quality))
    yield compare_tools("sample", wrong.any(1), get_sample_scores(report), (flags.any(axis=1), -sample_quality))


def score_token(case: Case) -> Iterator[Scores]:
    is_labeled = case.given != PADDING
    labels = [tags[kept].tolist() for tags, kept in zip(case.given, is_labeled, strict=True)]
    probabilities = [line.T[kept].numpy() for line, kept in zip(case.probabilities, is_labeled, strict=True)]
    flags = np.zeros(is_labeled.shape, bool)
    for line, position in token_classification.filter.find_label_issues(labels, probabilities, n_jobs=1):
        flags[line, position] = True
    line_quality, quality = token_classification.rank.get_label_quality_scores(labels, probabilities)
    report, wrong = audit(case.probabilities, case.given), case.given != case.true
    yield compare_tools(
        "token", wrong[is_labeled], get_row_scores(report), (flags[is_labeled], -np.concatenate(quality))
    )
    yield compare_tools("sequence", wrong.any(1), get_sample_scores(report), (flags.any(axis=1), -line_quality))


def score_segmentation(case: Case) -> Iterator[Scores]:
    """cleanlab flags pixels; an image counts as flagged when any of its pixels is."""
    given = case.given.numpy(), case.probabilities.numpy()
    flags = segmentation.filter.find_label_issues(*given, n_jobs=1, verbose=False)
    quality, _ = segmentation.rank.get_label_quality_scores(*given, n_jobs=1, verbose=False)
    report, wrong = audit(case.probabilities, case.given), (case.given != case.true).flatten(1).any(1)
    yield compare_tools("image", wrong, get_sample_scores(report), (flags.any(axis=(1, 2)), -quality))


TASKS: dict[str, tuple[Callable[[], Iterator[Case]], Callable[[Case], Iterator[Scores]]]] = {
    "binary": (make_binary_cases, score_binary),
    "multilabel": (make_multilabel_cases, score_multilabel),
    "token": (make_token_cases, score_token),
    "segmentation": (make_segmentation_cases, score_segmentation),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=2, help="runs to average")
    args = parser.parse_args()
    rows = []
    for task in args.tasks:
        cases, score = TASKS[task]
        for seed in range(args.seeds):
            torch.manual_seed(seed)
            rows += [{"task": task, "case": case.name, **scores} for case in cases() for scores in score(case)]
    table = pd.DataFrame(rows).groupby(["task", "case", "unit"], sort=False).mean()
    print(table.to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    main()
