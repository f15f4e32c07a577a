"""Mixup and CutMix on the training split."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score
from torch.nn import functional as F
from torch.utils.data import TensorDataset, default_collate

from cj_lightning import LabelNoiseMonitor, LabelNoiseWarning
from tests.callbacks.helpers import (
    CLASS_COUNT,
    DATASET,
    FrozenModel,
    TrainableModel,
    assert_report_matches,
    make_loader,
    make_logit_dataset,
    make_trainer,
)
from tests.test_devices import forbid_synchronization

SHARES = [0.9, 0.2, 1.0, 0.35, 0.0, 0.7, 0.1]
PAIRINGS = {
    "randperm": lambda count: lambda values, order=torch.randperm(count): values[order],  # noqa: B008
    "numpy": lambda count: lambda values, order=np.random.default_rng(count).permutation(count): values[order],  # noqa: B008
    "flip": lambda count: lambda values: values.flip(0),
    "roll": lambda count: lambda values: values.roll(1, 0),
}


def mix_labels(labels, partner_labels, share):
    share = torch.as_tensor(share).view(-1, 1)
    return share * F.one_hot(labels, CLASS_COUNT) + (1 - share) * F.one_hot(partner_labels, CLASS_COUNT)


def mix_in_place(labels, share):
    one_hot = F.one_hot(labels, CLASS_COUNT).float()
    return one_hot.roll(1, 0).mul_(1 - share).add_(one_hot.mul(share))


def compute_pair_loss(logits, labels, partner_labels, share, **options):
    losses = [F.cross_entropy(logits, each, **options) for each in (labels, partner_labels)]
    return share * losses[0] + (1 - share) * losses[1]


LOSSES = {
    "pair": compute_pair_loss,
    "weighted": lambda *args: compute_pair_loss(*args, weight=torch.tensor([1.0, 2, 3, 1])),
    "soft": lambda logits, *args: F.cross_entropy(logits, mix_labels(*args), label_smoothing=0.1),
    "partner first": lambda logits, labels, partner_labels, share: compute_pair_loss(
        logits, partner_labels, labels, 1 - share
    ),
    "in place": lambda logits, labels, _, share: F.cross_entropy(logits, mix_in_place(labels, share)),
    "custom": lambda logits, *args: -(logits.log_softmax(1) * mix_labels(*args)).sum(1).mean(),
}


class DominantRowModel(FrozenModel):
    """Its logits are exactly those of each row's dominant sample, so the expected report is known."""

    def __init__(
        self, pairing="randperm", compute_loss=compute_pair_loss, get_share=lambda index, count: SHARES[index % 7]
    ):
        super().__init__()
        self.pairing, self.compute_loss, self.get_share = PAIRINGS[pairing], compute_loss, get_share

    def training_step(self, batch, batch_idx):
        x, y = batch
        if (share := self.get_share(batch_idx, len(y))) is None:
            return self.step(batch)
        select_partners = self.pairing(len(y))
        inputs = x.where(torch.as_tensor(share).view(-1, 1) >= 0.5, select_partners(x))
        return self.compute_loss(self.predict(inputs), y, select_partners(y), share)

    def predict(self, inputs):
        return self.model(inputs)


def fit_train_split(root, model, loader, monitor=None, max_epochs=1, **options):
    monitor = monitor or LabelNoiseMonitor(verbose=False)
    make_trainer(root, monitor, max_epochs=max_epochs, limit_val_batches=0, **options).fit(model, loader)
    return monitor.reports.get("train")


@pytest.mark.parametrize(
    ("pairing", "loss"),
    [
        ("randperm", "pair"),
        ("numpy", "weighted"),
        ("roll", "soft"),
        ("flip", "custom"),
        ("randperm", "partner first"),
        ("roll", "in place"),
    ],
)
def test_mixup_in_step_credits_the_dominant_sample(pairing, loss, tmp_path):
    model = DominantRowModel(pairing, LOSSES[loss])
    report = fit_train_split(tmp_path, model, make_loader(DATASET, shuffle=True), accumulate_grad_batches=2)
    assert_report_matches(report, DATASET)


def test_each_row_may_have_its_own_share(tmp_path):
    def get_share(batch_index, count):
        shares = torch.rand(count)
        return torch.where(torch.arange(count) < count // 2, shares, shares.flip(0))  # equal for a row and its partner

    logits, labels = DATASET.tensors
    dataset = TensorDataset(logits[:192], labels[:192])
    model = DominantRowModel("flip", LOSSES["custom"], get_share)
    report = fit_train_split(tmp_path, model, make_loader(dataset))
    has_other_label = labels[:192] != labels[:192].view(-1, 32).flip(1).flatten()
    expected = logits[:192].softmax(1).gather(1, labels[:192, None])[:, 0]
    torch.testing.assert_close(torch.tensor(report.samples["confidence"])[has_other_label], expected[has_other_label])


@pytest.mark.parametrize("width", [1, CLASS_COUNT])
def test_mixup_with_sigmoid_outputs(width, tmp_path):
    class SigmoidModel(DominantRowModel):
        def predict(self, inputs):
            return self.model(inputs)[:, :width]

    def compute_loss(logits, labels, partner_labels, share):
        return F.binary_cross_entropy_with_logits(logits, share * labels + (1 - share) * partner_labels)

    logits = 3 * torch.randn(224, CLASS_COUNT)
    labels = ((logits[:, :width] > 0) ^ (torch.rand(224, width) < 0.1)).float()
    report = fit_train_split(
        tmp_path, SigmoidModel("randperm", compute_loss), make_loader(TensorDataset(logits, labels))
    )
    expected = (logits[:, :width] * (2 * labels - 1)).sigmoid().flatten()
    torch.testing.assert_close(torch.tensor(report.samples["confidence"]), expected)


def test_mixup_that_starts_late_does_not_synchronize(tmp_path):
    class SyncCheckingMonitor(LabelNoiseMonitor):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            with forbid_synchronization("cpu") if batch_idx >= 8 and not trainer.is_last_batch else nullcontext():
                super().on_train_batch_end(trainer, module, outputs, batch, batch_idx)

    model = DominantRowModel(get_share=lambda index, count: 0.2 if index in (11, 13) else None)
    dataset, monitor = make_logit_dataset(256), SyncCheckingMonitor(verbose=False)
    report = fit_train_split(tmp_path, model, make_loader(dataset, 16, shuffle=True), monitor, max_epochs=2)
    assert_report_matches(report, dataset)


class MixingModel(FrozenModel):
    """Takes 8x8 inputs whose mean pattern is the logits, and a soft target or a pair of labels."""

    def step(self, batch):
        logits = self.model(batch[0].flatten(1).unflatten(1, (-1, CLASS_COUNT)).mean(1))
        return F.cross_entropy(logits, batch[1]) if len(batch) == 2 else compute_pair_loss(logits, *batch[1:])


def mix_batch(batch, pairing, is_cutmix, is_soft):
    (x, y), select_partners = batch, PAIRINGS[pairing](len(batch[1]))
    cut = int(torch.randint(9, ()))
    share = 1 - cut / 8
    if is_cutmix:
        x = torch.cat([select_partners(x)[:, :cut], x[:, cut:]], 1)
    else:
        x = share * x + (1 - share) * select_partners(x)
    return (x, mix_labels(y, select_partners(y), share)) if is_soft else (x, y, select_partners(y), share)


@pytest.mark.parametrize(
    ("location", "pairing", "is_cutmix", "is_soft"),
    [
        pytest.param(
            *("collate", "randperm", False, True),
            marks=pytest.mark.xfail(reason="known fault: batches are skipped as reordered", strict=False),
        ),
        ("collate", "randperm", True, False),
        ("collate", "roll", True, True),
        ("hook", "roll", False, True),
    ],
)
def test_mixup_before_the_step_finds_wrong_labels(location, pairing, is_cutmix, is_soft, tmp_path):
    class MixesInHook(MixingModel):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return mix_batch(batch, pairing, is_cutmix, is_soft)

    def collate(samples):
        return mix_batch(default_collate(samples), pairing, is_cutmix, is_soft)

    torch.manual_seed(0)
    true_labels = torch.arange(400) % CLASS_COUNT
    is_wrong = torch.rand(400) < 0.15
    labels = (true_labels + is_wrong) % CLASS_COUNT
    images = (5 * F.one_hot(true_labels).repeat(1, 16) + torch.randn(400, 64)).view(-1, 8, 8)
    model, collate_fn = (MixingModel(), collate) if location == "collate" else (MixesInHook(), None)
    loader = make_loader(TensorDataset(images, labels), shuffle=True, collate_fn=collate_fn)
    report = fit_train_split(tmp_path, model, loader, max_epochs=3)
    assert report.samples["given_label"].tolist() == labels.tolist()
    assert f1_score(is_wrong, report.samples["flagged"]) > 0.9
    assert report.noise_rate == pytest.approx(float(is_wrong.float().mean()), abs=0.03)


def test_monitor_does_not_change_training_with_mixup(tmp_path):
    class TrainableMixupModel(DominantRowModel):
        learning_rate = 0.1

    def train(*callbacks):
        torch.manual_seed(0)
        model = TrainableMixupModel()
        model.model = TrainableModel().model
        make_trainer(tmp_path, *callbacks, limit_val_batches=0).fit(model, make_loader(DATASET, shuffle=True))
        return model.state_dict()

    torch.testing.assert_close(train(LabelNoiseMonitor(verbose=False)), train(), rtol=0, atol=0)


def test_reordering_without_mixing_is_not_discounted(tmp_path):
    class FocalModel(FrozenModel):
        def step(self, batch):
            losses = F.cross_entropy(self.model(batch[0]), batch[1], reduction="none")
            return (losses * (1 - (-losses).exp()) ** 2).mean() + 0 * batch[0].flip(0).sum()

    assert_report_matches(fit_train_split(tmp_path, FocalModel(), make_loader(DATASET)), DATASET)


def test_untraceable_mixup_skips_its_passes(tmp_path):
    class MixesWithOtherBatch(FrozenModel):
        def training_step(self, batch, batch_idx):
            if self.current_epoch:
                return self.step(batch)
            x, y = (column[: len(batch[1])] for column in make_logit_dataset(32, seed=batch_idx + 1).tensors)
            return compute_pair_loss(self.model(0.2 * batch[0] + 0.8 * x), batch[1], y, 0.2)

    with pytest.warns(LabelNoiseWarning, match="cannot be traced"):
        report = fit_train_split(tmp_path, MixesWithOtherBatch(), make_loader(DATASET), max_epochs=2)
    assert report.passes["epoch"].tolist() == [1]
    assert_report_matches(report, DATASET)


def test_mixup_without_gradient_skips_its_passes(tmp_path):
    """Like a compiled step, this one shows neither its operations nor a gradient."""

    class OpaqueStep(FrozenModel):
        def training_step(self, batch, batch_idx):
            logits = torch.from_numpy(np.roll(batch[0].numpy(), batch_idx % 2, 0))
            return {"loss": self.model.weight.sum(), "logits": logits}

    with pytest.warns(LabelNoiseWarning, match="compile the network instead"):
        assert fit_train_split(tmp_path, OpaqueStep(), make_loader(make_logit_dataset(320))) is None
