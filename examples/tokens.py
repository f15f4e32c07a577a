"""Find wrong tags in generated sentences of varying length. Padding is labeled -100 and ignored.

python examples/tokens.py
"""

import random

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from cj_lightning import LabelNoiseMonitor
from cj_lightning.functional import simulate_label_noise

WORDS_BY_TAG = {
    "other": ["a", "the", "was", "seen", "near", "on", "early", "again"],
    "animal": ["fox", "heron", "otter", "badger", "lynx"],
    "place": ["river", "forest", "harbor", "meadow", "bridge"],
    "day": ["Monday", "Tuesday", "Friday", "Sunday"],
}
TEMPLATES = ["the animal was seen near a place", "early on day the animal was seen again", "the animal on day"]
VOCABULARY = [word for words in WORDS_BY_TAG.values() for word in words]
TAG_BY_WORD = {word: tag for tag, words in enumerate(WORDS_BY_TAG.values()) for word in words}


class Tagger(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(len(VOCABULARY), 32), nn.Linear(32, len(WORDS_BY_TAG)))

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        words, tags = batch
        return nn.functional.cross_entropy(self.layers(words).flatten(0, 1), tags.flatten())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def generate_sentences(sentence_count: int) -> list[tuple[Tensor, Tensor]]:
    """Generate word indices and tags, with 5% of the tags wrong."""
    sentences = [
        [random.choice(WORDS_BY_TAG.get(slot, [slot])) for slot in template.split()]
        for template in random.choices(TEMPLATES, k=sentence_count)
    ]
    words = [torch.tensor([VOCABULARY.index(word) for word in sentence]) for sentence in sentences]
    tags = torch.tensor([TAG_BY_WORD[word] for sentence in sentences for word in sentence])
    return list(zip(words, simulate_label_noise(tags, 0.05).split(list(map(len, words))), strict=True))


def pad_batch(items: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    return (
        nn.utils.rnn.pad_sequence([words for words, _ in items], batch_first=True),
        nn.utils.rnn.pad_sequence([tags for _, tags in items], batch_first=True, padding_value=-100),
    )


def decode_tokens(item: tuple[Tensor, Tensor]) -> list[str]:
    """Return the item's words, so that TensorBoard and the review page show a flagged token in context."""
    return [VOCABULARY[index] for index in item[0]]


def main() -> LabelNoiseMonitor:
    L.seed_everything(0, verbose=False)
    loader = DataLoader(generate_sentences(600), batch_size=32, shuffle=True, collate_fn=pad_batch)

    monitor = LabelNoiseMonitor(class_names=list(WORDS_BY_TAG), preview=decode_tokens)
    L.Trainer(callbacks=[monitor], max_epochs=4, default_root_dir="runs/tokens").fit(Tagger(), loader)

    report = monitor.reports["train"]
    print(report.top(5)[["id", "position", "given_name", "suggested_name", "error_probability"]])
    print("Highest-ranked sentences:", report.ranking["id"].head().tolist())
    return monitor


if __name__ == "__main__":
    main()
