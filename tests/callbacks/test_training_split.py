"""Memorization and class-balanced sampling, in real runs."""

import io
import pickle
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset, WeightedRandomSampler

from cj_lightning import LabelNoiseMonitor
from cj_lightning.callbacks.state import MonitorState
from cj_lightning.functional import simulate_label_noise
from tests.callbacks.helpers import CLASS_COUNT, FrozenModel, make_loader, make_trainer

STATE_PATH = Path(__file__).parents[1] / "fixtures" / "monitor-state-2.pt"


class MemorizingModel(FrozenModel):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Linear(48, 192), nn.ReLU(), nn.Linear(192, CLASS_COUNT))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def fit_train_split(root, model, loader, monitor=None, **options):
    monitor = monitor or LabelNoiseMonitor(verbose=False)
    make_trainer(root, monitor, limit_val_batches=0, **options).fit(model, loader)
    return monitor


@pytest.fixture(scope="module")
def memorized_run(tmp_path_factory):
    """A monitor, a model that has memorized 20% of wrong labels, and its loader."""
    torch.manual_seed(0)
    true_labels = torch.arange(768) % CLASS_COUNT
    inputs = torch.randn(768, 48) + 4 * torch.eye(48)[true_labels]
    dataset = TensorDataset(inputs, simulate_label_noise(true_labels, 0.2, CLASS_COUNT))
    model, loader = MemorizingModel(), make_loader(dataset, 64, shuffle=True)
    return fit_train_split(tmp_path_factory.mktemp("run"), model, loader, max_epochs=14), model, loader


def test_memorized_passes_do_not_count(memorized_run):
    report = memorized_run[0].reports["train"]
    assert report.noise_rate == pytest.approx(0.2, abs=0.06)
    assert not report.passes["counted"][4:].any() and report.passes["memorising"][4:].all()


def test_joint_is_that_of_the_latest_counted_pass(memorized_run):
    monitor = memorized_run[0]
    report = pickle.loads(pickle.dumps(monitor.reports["train"]))
    passes, paths = report.passes, sorted(Path(monitor.dirpath, "train", "matrices").iterdir())
    last_counted = passes.index[passes["counted"]][-1]
    assert len(paths) == len(passes)
    for result, index in ((report, last_counted), (report.with_latest_joint(), len(passes) - 1)):
        assert result.off_diagonal_share == passes["off_diagonal_share"][index]
        assert result.cells["count"].tolist() == pd.read_csv(paths[index])["count"].tolist()
    assert report.off_diagonal_share > 0.1 > 10 * report.with_latest_joint().off_diagonal_share


def test_state_gives_the_result_without_a_pass(memorized_run):
    monitor = memorized_run[0]
    torch.save(monitor.state_dict(), file := io.BytesIO())
    history = MonitorState.from_state(torch.load(io.BytesIO(file.getvalue()), weights_only=True)).histories["train"]
    result, expected = history.get_result(None, "train").result, monitor.reports["train"]
    assert torch.equal(result.counts, expected.counts) and torch.equal(result.thresholds, expected.thresholds)
    pd.testing.assert_frame_equal(result.passes, expected.passes)
    assert result.samples["error_probability"].tolist() == expected.samples["error_probability"].tolist()


def test_state_format_2_loads():
    """The fixture is `state_dict()` after `fit_monitor` on `make_logit_dataset(60)`. It is never regenerated."""
    for split, history in MonitorState.from_state(torch.load(STATE_PATH, weights_only=True)).histories.items():
        result = history.get_result(None, split).result
        assert (result.num_samples, len(result.samples), len(result.passes)) == (60, 60, 2)


def test_validating_on_memorized_data_withholds_the_estimate(memorized_run, tmp_path):
    monitor, model, loader = memorized_run
    monitor = pickle.loads(pickle.dumps(monitor))
    trainer = make_trainer(tmp_path, monitor)
    trainer.validate(model, make_loader(loader.dataset), verbose=False)
    assert "this is the training data" in monitor.reports["val"].withheld_reason
    inputs, labels = loader.dataset.tensors
    trainer.validate(model, make_loader(TensorDataset(inputs.flip(0), labels.flip(0))), verbose=False)
    assert monitor.reports["val"].informative  # other ids, so not known to be the training data


def test_fine_tuning_a_memorized_model_withholds_the_estimate(memorized_run, tmp_path):
    model = MemorizingModel()
    model.load_state_dict(memorized_run[1].state_dict())
    report = fit_train_split(tmp_path, model, memorized_run[2], max_epochs=3).reports["train"]
    assert report.withheld_reason.startswith("memorized labels") and report.num_flagged == 0
    assert report.passes["memorising"].all() and not report.passes["counted"].any()


def fit_with_balanced_sampler(root, labels, logits, draw_count, max_epochs):
    """The model's logits are those of one that learned the sampler's even prior."""
    sampler = WeightedRandomSampler(1 / labels.bincount()[labels], draw_count)
    loader = make_loader(TensorDataset(F.pad(logits, (0, 2), value=-30), labels), 500, sampler=sampler)
    return fit_train_split(root, FrozenModel(), loader, max_epochs=max_epochs).reports["train"]


def test_balanced_sampler_invents_no_noise(tmp_path):
    labels = (torch.arange(10_000) < 100).long()
    logits = 2 * (torch.randn(10_000, 2) + 2 * F.one_hot(labels))
    report = fit_with_balanced_sampler(tmp_path, labels, logits, 10_000, max_epochs=2)
    assert report.off_diagonal_share > 0.01
    assert report.noise_rate < 0.01 and report.num_flagged < 100


def test_undersampling_gives_the_rate_of_the_dataset(tmp_path):
    true_labels = (torch.arange(10_000) < 500).long()
    labels = simulate_label_noise(true_labels, 0.05, 2)
    logits = 4 * F.one_hot(true_labels) + 0.5 * torch.randn(10_000, 2)
    report = fit_with_balanced_sampler(tmp_path, labels, logits, 3000, max_epochs=3)
    assert report.samples["error_probability"].mean() > 0.1
    assert report.noise_rate == pytest.approx(0.05, abs=0.015)
