"""Small real models, datasets and Trainers."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from cj_lightning import LabelNoiseMonitor, LabelNoiseWarning
from tests.reference import compute_reference_counts, make_noisy_logits

CLASS_COUNT = 4


def make_trainer(root, *callbacks, namespace=pl, **options):
    defaults = {
        "max_epochs": 2,
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return namespace.Trainer(default_root_dir=root, callbacks=list(callbacks), **defaults | options)


def make_logit_dataset(sample_count=203, seed=0, class_count=CLASS_COUNT):
    """The inputs are informative logits, so the expected report is known."""
    logits, given, _ = make_noisy_logits(sample_count, class_count, seed=seed)
    return TensorDataset(logits, given)


DATASET = make_logit_dataset()


def make_loader(dataset, batch_size=32, **options):
    return DataLoader(dataset, batch_size=batch_size, **options)


def make_identity_layer():
    layer = nn.Linear(CLASS_COUNT, CLASS_COUNT, bias=False)
    nn.init.eye_(layer.weight)
    return layer


class StepMixin:
    """Subclasses override `step`, which returns the loss or the step's whole output."""

    learning_rate = 0.0

    def __init__(self):
        super().__init__()
        self.model = make_identity_layer()

    def step(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.step(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.step(batch)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        return self.step(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.learning_rate)


class FrozenModel(StepMixin, pl.LightningModule):
    """Its logits are its inputs, in every epoch."""


class PassThroughModel(FrozenModel):
    """Returns its inputs as logits, whatever their shape."""

    def step(self, batch):
        return {"loss": self.model.weight.sum() * 0, "logits": batch[0]}


class TrainableModel(FrozenModel):
    learning_rate = 0.1

    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(
            nn.Linear(CLASS_COUNT, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, CLASS_COUNT)
        )


def assert_report_matches(report, dataset, rows=None):
    """Assert that `report` holds exactly `rows` of `dataset`, each with its label_probs label and prediction."""
    logits, given = dataset.tensors[:2]
    rows = torch.arange(len(given)) if rows is None else torch.as_tensor(sorted(rows))
    probs, given = logits[rows].softmax(1), given[rows]
    assert report.samples["id"].tolist() == rows.tolist()
    assert report.samples["given_label"].tolist() == given.tolist()
    assert torch.equal(report.counts, compute_reference_counts(probs, given))
    label_probs = probs[torch.arange(len(rows)), given]
    assert torch.allclose(torch.tensor(report.samples["confidence"].to_numpy()), label_probs, atol=0.02)


def fit_monitor(root, model=None, monitor=None, dataset=DATASET, *, callbacks=(), collate_fn=None, **options):
    """Fit on shuffled `dataset`, validate on it in order, and return the monitor."""
    monitor, ckpt_path = monitor or LabelNoiseMonitor(), options.pop("ckpt_path", None)
    loaders = [make_loader(dataset, shuffle=shuffle, collate_fn=collate_fn) for shuffle in (True, False)]
    make_trainer(root, monitor, *callbacks, **options).fit(model or FrozenModel(), *loaders, ckpt_path=ckpt_path)
    return monitor


def assert_splits_match(reports, dataset=DATASET):
    for split in ("train", "val"):
        assert_report_matches(reports[split], dataset)


def get_monitor_warnings(records):
    return [str(record.message) for record in records if record.category is LabelNoiseWarning]
