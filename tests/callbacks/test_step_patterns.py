"""Padding, masks, skipped steps and other patterns of is_token training loops."""

import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset, default_collate

from cj_lightning import LabelNoiseMonitor, LabelNoiseWarning
from cj_lightning.utilities.exceptions import InputError
from tests import tasks
from tests.callbacks.helpers import (
    CLASS_COUNT,
    DATASET,
    FrozenModel,
    PassThroughModel,
    assert_report_matches,
    assert_splits_match,
    fit_monitor,
    make_loader,
    make_logit_dataset,
    make_trainer,
)
from tests.reference import compute_reference_counts

TOKENS = tasks.make_token_case()
IS_TOKEN = TOKENS.target >= 0
ZERO_PADDED_LABELS = TOKENS.target.clamp(min=0)  # the padding has class 0


class Tagger(FrozenModel):
    def step(self, batch):
        losses = F.cross_entropy(self.model(batch["x"]).transpose(1, 2), batch["labels"], reduction="none")
        return losses[batch["labels"] >= 0].mean()


def make_records(**columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"attention_mask": IS_TOKEN.long()}, {}),
        ({"words": (torch.arange(IS_TOKEN.numel()).view_as(IS_TOKEN) + 1) * IS_TOKEN}, {}),
        ({"weight": IS_TOKEN.float()}, {"mask": "weight"}),
    ],
)
def test_padded_tokens_are_ignored(fields, options, tmp_path):
    reports = fit_monitor(
        tmp_path,
        Tagger(),
        LabelNoiseMonitor(**options),
        make_records(x=TOKENS.preds, labels=ZERO_PADDED_LABELS, **fields),
    ).reports
    for report in reports.values():
        tasks.assert_report_matches_case(report, TOKENS)


def test_undeclared_mask_raises_input_error(tmp_path):
    with pytest.raises(InputError, match=r"looks like a mask.*mask='weight'"):
        fit_monitor(
            tmp_path, Tagger(), dataset=make_records(x=TOKENS.preds, labels=ZERO_PADDED_LABELS, weight=IS_TOKEN.float())
        )


def test_loss_over_fewer_labels_is_followed(tmp_path):
    class MaskedLoss(FrozenModel):
        def step(self, batch):
            is_token = batch[2][..., 0]
            return F.cross_entropy(self.model(batch[0])[is_token], batch[1][is_token])

    dataset = TensorDataset(TOKENS.preds, ZERO_PADDED_LABELS, IS_TOKEN[..., None])
    reports = fit_monitor(tmp_path, MaskedLoss(), dataset=dataset).reports
    tasks.assert_report_matches_case(reports["val"], TOKENS)


def test_ignore_index_of_loss_applies_to_splits_without_loss(tmp_path):
    class IgnoresClassZero(FrozenModel):
        def training_step(self, batch, batch_idx):
            return nn.CrossEntropyLoss(ignore_index=0)(self.model(batch[0]), batch[1])

        def validation_step(self, batch, batch_idx):
            self.model(batch[0])

    reports = fit_monitor(tmp_path, IgnoresClassZero()).reports
    for split in ("train", "val"):
        assert_report_matches(reports[split], DATASET, DATASET.tensors[1].nonzero()[:, 0].tolist())


def test_loss_identifies_logits_in_unit_range(tmp_path):
    logits, given = DATASET.tensors
    dataset = TensorDataset(logits.softmax(1) * torch.linspace(0.9, 1, len(given))[:, None].clamp(max=0.99), given)
    assert_report_matches(fit_monitor(tmp_path, FrozenModel(), dataset=dataset).reports["train"], dataset)


def test_softmax_before_cross_entropy_is_not_applied_twice(tmp_path):
    assert_splits_match(
        fit_monitor(
            tmp_path, FrozenModel(), dataset=TensorDataset(DATASET.tensors[0].softmax(1), DATASET.tensors[1])
        ).reports
    )


def test_step_that_pops_labels(tmp_path):
    class PopsLabels(FrozenModel):
        def step(self, batch):
            labels = batch.pop("labels")
            return F.cross_entropy(self.model(**batch), labels)

    assert_splits_match(
        fit_monitor(
            tmp_path, PopsLabels(), dataset=make_records(input=DATASET.tensors[0], labels=DATASET.tensors[1])
        ).reports
    )


@pytest.mark.filterwarnings("ignore:.*returned `None`")
def test_skipped_training_steps_are_ignored(tmp_path):
    class SkipsEvenBatches(FrozenModel):
        def training_step(self, batch, batch_idx):
            return self.step(batch) if batch_idx % 2 else None

    monitor = LabelNoiseMonitor()
    make_trainer(tmp_path, monitor).fit(SkipsEvenBatches(), make_loader(DATASET))
    assert_report_matches(monitor.reports["train"], DATASET, [row for row in range(len(DATASET)) if row // 32 % 2])


def test_regression_targets_raise_input_error(tmp_path):
    dataset = TensorDataset(torch.randn(64, 1), torch.rand(64, 1))
    with pytest.raises(InputError, match="as in regression"):
        make_trainer(tmp_path, LabelNoiseMonitor()).validate(PassThroughModel(), make_loader(dataset))


def test_unlabeled_test_split_is_disabled(tmp_path):
    class UnlabeledTestStep(FrozenModel):
        def test_step(self, batch, batch_idx):
            self.model(batch[0])

    monitor, model = LabelNoiseMonitor(), UnlabeledTestStep()
    trainer = make_trainer(tmp_path, monitor)
    trainer.fit(model, make_loader(DATASET))
    with pytest.warns(LabelNoiseWarning, match="skipping the test split"):
        trainer.test(model, make_loader(TensorDataset(DATASET.tensors[0])))
    assert list(monitor.reports) == ["train"]


def test_collate_function_that_sorts_and_recodes_keeps_ids(tmp_path):
    def collate(rows):
        x, y = default_collate(sorted(rows, key=lambda row: float(row[0][0])))
        return x, y - 1

    dataset, monitor = TensorDataset(DATASET.tensors[0], DATASET.tensors[1] + 1), LabelNoiseMonitor(preview=str)
    make_trainer(tmp_path, monitor).validate(FrozenModel(), make_loader(dataset, collate_fn=collate))
    assert_report_matches(monitor.reports["val"], DATASET)


def test_masks_warped_in_step_skip_the_pass(tmp_path):
    class FlipsMasks(FrozenModel):
        def __init__(self):
            super().__init__()
            self.model = nn.Conv2d(3, 3, 1)

        def training_step(self, batch, batch_idx):
            probs = self.model(batch[0].flip(-1)).softmax(1)
            masks = F.one_hot(torch.from_numpy(batch[1].numpy()[..., ::-1].copy()), 3).movedim(-1, 1)
            return 1 - (2 * (probs * masks).sum((0, 2, 3)) / (probs + masks).sum((0, 2, 3))).mean()

    torch.manual_seed(0)
    case, monitor = tasks.make_segmentation_case(), LabelNoiseMonitor()
    dataset = TensorDataset(case.preds, case.target.long().clamp(max=2))
    with pytest.warns(LabelNoiseWarning, match="replace or move"):
        make_trainer(tmp_path, monitor).fit(FlipsMasks(), make_loader(dataset, 8))
    assert not monitor.reports


def test_previews_with_custom_target(tmp_path):
    class ColorHead(FrozenModel):
        def step(self, batch):
            return super().step((batch["x"], batch["color"]))

    logits, given = DATASET.tensors
    texts = [f"sample {row}" for row in range(len(given))]
    dataset = make_records(text=texts, x=logits, color=given, label=(given + 1) % CLASS_COUNT)
    report = fit_monitor(tmp_path, ColorHead(), LabelNoiseMonitor(target="color"), dataset).reports["val"]
    assert f"sample {report.issues['id'].iloc[0]}" in (tmp_path / "label_noise/val/review.html").read_text()


def test_lightning_cli_config_round_trip(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    options = ["--trainer.callbacks+=cj_lightning.LabelNoiseMonitor", "--trainer.callbacks.target=1"]
    options += [
        "--trainer.callbacks.logits=model",
        f"--trainer.default_root_dir={tmp_path}",
        "--trainer.accelerator=cpu",
    ]
    dataset, saved = make_logit_dataset(60), tmp_path / "lightning_logs/version_0/config.yaml"
    for args in (options, [f"--config={saved}"]):
        cli = LightningCLI(FrozenModel, run=False, args=args, seed_everything_default=False)
        cli.trainer.validate(cli.model, make_loader(dataset), verbose=False)
        report = cli.trainer.callbacks[0].reports["val"]
        assert torch.equal(report.counts, compute_reference_counts(dataset.tensors[0].softmax(1), dataset.tensors[1]))
