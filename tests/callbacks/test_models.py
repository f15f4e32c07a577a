"""Discovery of logits and labels in unmodified LightningModules."""

import copy
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import pytorch_lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset, default_collate

from cj_lightning import LabelNoiseMonitor, LabelNoiseWarning
from cj_lightning.utilities.exceptions import InputError
from tests.callbacks.helpers import (
    CLASS_COUNT,
    DATASET,
    FrozenModel,
    StepMixin,
    assert_report_matches,
    assert_splits_match,
    fit_monitor,
    get_monitor_warnings,
    make_identity_layer,
    make_loader,
    make_logit_dataset,
    make_trainer,
)
from tests.reference import compute_reference_counts


class CallsSelf(FrozenModel):
    def forward(self, x):
        return self.model(2 * x) / 2

    def step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])


class CallsForward(FrozenModel):
    def step(self, batch):
        return F.cross_entropy(input=self.model.forward(batch[0]), target=batch[1])


class BackboneThenHead(FrozenModel):
    """The features are batch × classes too."""

    def __init__(self):
        super().__init__()
        self.head, self.criterion = make_identity_layer(), nn.CrossEntropyLoss()
        self.model.weight.data.neg_(), self.head.weight.data.neg_()

    def step(self, batch):
        return self.criterion(self.head(self.model(batch[0])), batch[1])


class CustomLoss(BackboneThenHead):
    def step(self, batch):
        return -self.head(self.model(batch[0])).log_softmax(1).gather(1, batch[1][:, None]).mean()


class FunctionalHead(FrozenModel):
    def __init__(self):
        super().__init__()
        self.model = nn.Linear(CLASS_COUNT, 7, bias=False)
        self.model.weight.data = -torch.eye(7, CLASS_COUNT)
        self.prototypes = nn.Parameter(-torch.eye(7, CLASS_COUNT))

    def step(self, batch):
        return F.cross_entropy(self.model(batch[0]) @ self.prototypes, batch[1])


class UnscoredFunctionalHead(FunctionalHead):
    def validation_step(self, batch, batch_idx):
        return (self.model(batch[0]) @ self.prototypes).logsumexp(1).mean()


class LogSoftmax(FrozenModel):
    def forward(self, x):
        return self.model(x).log_softmax(1)

    def step(self, batch):
        return F.nll_loss(self(batch[0]), batch[1], reduction="none").mean()


class Softmax(FrozenModel):
    def forward(self, x):
        return self.model(x).softmax(1)

    def step(self, batch):
        return F.nll_loss(self(batch[0]).log(), batch[1])


class ReturnsLogits(FrozenModel):
    def step(self, batch):
        logits = self.model(batch[0])
        return {"loss": F.cross_entropy(logits, batch[1]), "logits": logits, "target": batch[1]}


class ReturnsNothing(FrozenModel):
    def validation_step(self, batch, batch_idx):
        self.log("accuracy", (self.model(batch[0]).argmax(1) == batch[1]).float().mean())


class TupleOutput(FrozenModel):
    def forward(self, x):
        return x.flip(1), self.model(x)

    def step(self, batch):
        return F.cross_entropy(self(batch[0])[1], batch[1], label_smoothing=0.1)


class TwoForwards(FrozenModel):
    def step(self, batch):
        other = self.model(batch[0].flip(0))
        return F.cross_entropy(self.model(batch[0]), batch[1]) + 0 * other.sum()


class Teacher(FrozenModel):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Linear(CLASS_COUNT, CLASS_COUNT)

    def step(self, batch):
        logits = self.model(batch[0])
        return F.cross_entropy(logits, batch[1]) + 0.001 * F.mse_loss(logits, self.teacher(batch[0]))


class InPlace(FrozenModel):
    def step(self, batch):
        logits = self.model(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        logits.detach().zero_()
        return loss


class ManualOptimization(FrozenModel):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.step(batch))
        self.optimizers().step()


class CompiledChild(FrozenModel):
    def __init__(self):
        super().__init__()
        self.model = torch.compile(nn.Sequential(self.model), backend="aot_eager")


class Traced(FrozenModel):
    def __init__(self):
        super().__init__()
        self.model = torch.fx.symbolic_trace(nn.Sequential(self.model))


class Script(torch.jit.ScriptModule):
    """Its children reject hooks."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)


class Scripted(FrozenModel):
    def __init__(self):
        super().__init__()
        self.model = Script(self.model)


MODELS = [
    FrozenModel, CallsSelf, CallsForward, BackboneThenHead, CustomLoss, FunctionalHead, LogSoftmax, Softmax,
    ReturnsLogits, ReturnsNothing, TupleOutput, TwoForwards, Teacher, InPlace, ManualOptimization, CompiledChild,
    Traced, Scripted, UnscoredFunctionalHead,
]  # fmt: skip


@pytest.mark.parametrize("model_type", MODELS)
def test_logits_are_found_without_options(model_type, tmp_path):
    model = model_type()
    assert_splits_match(fit_monitor(tmp_path, model).reports)
    assert not any(module._forward_hooks for module in model.modules())


def test_standalone_lightning_package(tmp_path):
    class Standalone(StepMixin, pytorch_lightning.LightningModule):
        pass

    assert_splits_match(fit_monitor(tmp_path, Standalone(), namespace=pytorch_lightning).reports)


@pytest.mark.parametrize("model_type", [CallsSelf, BackboneThenHead])
def test_monitor_adds_no_compiled_graphs(model_type, tmp_path):
    def count_graphs(*callbacks):
        torch._dynamo.reset()
        compiled_graphs = []
        model = torch.compile(model_type(), backend=lambda graph, _: compiled_graphs.append(graph) or graph.forward)
        make_trainer(tmp_path, *callbacks).fit(model, make_loader(DATASET, shuffle=True), make_loader(DATASET))
        return len(compiled_graphs)

    monitor = LabelNoiseMonitor()
    assert count_graphs(monitor) == count_graphs() > 0
    assert_splits_match(monitor.reports)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_counts_are_exact_in_each_precision(precision, tmp_path):
    dataset = make_logit_dataset(3000)
    logits, given = dataset.tensors
    logits = logits.double() if precision == "64-true" else logits.bfloat16().float()
    reports = fit_monitor(tmp_path, FrozenModel(), dataset=dataset, precision=precision, max_epochs=1).reports
    for split in ("train", "val"):
        assert torch.equal(reports[split].counts, compute_reference_counts(logits.softmax(1), given))


def test_hugging_face_model(tmp_path):
    from transformers import BatchEncoding, DistilBertConfig, DistilBertForSequenceClassification

    class TextClassifier(FrozenModel):
        def __init__(self):
            super().__init__()
            config = DistilBertConfig(
                vocab_size=50, dim=8, n_layers=1, n_heads=2, hidden_dim=8, num_labels=3, initializer_range=1.0
            )
            self.model = DistilBertForSequenceClassification(config)

        def step(self, batch):
            return self.model(**batch).loss

    tokens, labels, model = torch.randint(50, (64, 3)), torch.randint(3, (64,)), TextClassifier().eval()
    dataset = [
        {"input_ids": row, "attention_mask": torch.ones(3).long(), "labels": y}
        for row, y in zip(tokens, labels, strict=True)
    ]
    reports = fit_monitor(
        tmp_path, model, dataset=dataset, collate_fn=lambda rows: BatchEncoding(default_collate(rows))
    ).reports
    expected = compute_reference_counts(model.eval().model(tokens).logits.detach().softmax(1), labels)
    assert torch.equal(reports["val"].counts, expected) and reports["train"].num_samples == 64


@dataclass
class Batch:
    image: torch.Tensor
    label: torch.Tensor


class Pair(NamedTuple):
    image: torch.Tensor
    y: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x, y: {"image": x, "Label": y, "mask": y * 0}, lambda b: (b["image"], b["Label"])),
        (lambda x, y: {"image": x, "species": y}, lambda b: (b["image"], b["species"])),
        (Batch, lambda b: (b.image, b.label)),
        (Pair, tuple),
        (lambda x, y: (y, x), lambda b: b[::-1]),
        (lambda x, y: (x, torch.arange(len(y)), y, torch.rand(len(y))), lambda b: b[::2]),
        (lambda x, y: (x, y[:, None]), lambda b: (b[0], b[1][:, 0])),
    ],
)
def test_labels_are_found_in_each_batch_type(pack, unpack, tmp_path):
    class Model(FrozenModel):
        def step(self, batch):
            return super().step(unpack(batch))

    assert_splits_match(fit_monitor(tmp_path, Model(), collate_fn=lambda rows: pack(*default_collate(rows))).reports)


def test_squeezed_batch_of_size_one(tmp_path):
    class SqueezedOutput(FrozenModel):
        def forward(self, x):
            return self.model(x).squeeze()

        def step(self, batch):
            return F.cross_entropy(self(batch[0]), batch[1].squeeze())

    dataset = make_logit_dataset(65)
    assert_report_matches(fit_monitor(tmp_path, SqueezedOutput(), dataset=dataset).reports["val"], dataset)


class TwoHeads(FrozenModel):
    def __init__(self):
        super().__init__()
        self.other = nn.Linear(CLASS_COUNT, CLASS_COUNT)

    def step(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1]) + F.cross_entropy(self.other(batch[0]), batch[1])


class NoModules(FrozenModel):
    def step(self, batch):
        return self.model.weight.sum()


class RenumberedLabels(FrozenModel):
    def step(self, batch):
        return super().step((batch[0], torch.from_numpy((batch[1].numpy() + 1) % CLASS_COUNT)))


@pytest.mark.parametrize(
    ("model_type", "message"),
    [
        (TwoHeads, r"any of model, other.*logits=\"model\""),
        (NoModules, r"Found no logits.*Return \{"),
        (RenumberedLabels, "other labels than the batch holds.*target="),
    ],
)
def test_ambiguous_step_raises_on_first_batch(model_type, message, tmp_path):
    model, trainer = model_type(), make_trainer(tmp_path, LabelNoiseMonitor())
    with pytest.raises(InputError, match=message):
        trainer.fit(model, make_loader(DATASET), make_loader(DATASET))
    assert trainer.global_step == 0
    assert not any(module._forward_hooks for module in model.modules())
    assert not torch.overrides.has_torch_function([torch.zeros(1)])  # no loss interceptor is left active


def test_options_resolve_ambiguous_steps(tmp_path):
    assert_splits_match(fit_monitor(tmp_path, TwoHeads(), LabelNoiseMonitor(logits="model")).reports)
    assert_splits_match(
        fit_monitor(tmp_path, ReturnsLogits(), LabelNoiseMonitor(logits=lambda out: out["logits"], target=1)).reports
    )
    shifted = TensorDataset(DATASET.tensors[0], (DATASET.tensors[1] - 1) % CLASS_COUNT)
    assert_splits_match(
        fit_monitor(
            tmp_path, RenumberedLabels(), LabelNoiseMonitor(target=lambda b: (b[1] + 1) % CLASS_COUNT), shifted
        ).reports
    )
    with pytest.raises(InputError, match=r"logits must be .*'model'.*got 'haed'"):
        fit_monitor(tmp_path, FrozenModel(), LabelNoiseMonitor(logits="haed"))
    with pytest.raises(InputError, match="class_names has 2 names"):
        fit_monitor(tmp_path, FrozenModel(), LabelNoiseMonitor(class_names=["a", "b"]))


def test_one_monitor_per_head(tmp_path):
    class SeparateHeads(TwoHeads):
        def step(self, batch):
            return F.cross_entropy(self.model(batch[0]), batch[1]) + F.cross_entropy(self.other(batch[2]), batch[3])

    second, model = make_logit_dataset(seed=1), SeparateHeads()
    model.other = copy.deepcopy(model.model)
    monitors = LabelNoiseMonitor(name="color", target=1), LabelNoiseMonitor(name="shape", target=3)
    dataset = TensorDataset(*DATASET.tensors, *second.tensors)
    trainer = make_trainer(tmp_path, *monitors)
    trainer.fit(model, make_loader(dataset, shuffle=True), make_loader(dataset))
    for monitor, expected in zip(monitors, (DATASET, second), strict=True):
        assert_report_matches(monitor.reports["train"], expected)
        assert (tmp_path / "label_noise" / monitor.name / "val/issues.csv").exists()
        assert trainer.callback_metrics[f"label_noise/{monitor.name}/val/flagged"] == monitor.reports["val"].num_flagged


def test_unreadable_training_step_disables_split_if_run_validates(tmp_path):
    class UnreadableTrainingStep(FrozenModel):
        training_step = lambda self, batch, batch_idx: NoModules.step(self, batch)  # noqa: E731

    with pytest.warns(LabelNoiseWarning, match="skipping the train split") as caught:
        reports = fit_monitor(tmp_path, UnreadableTrainingStep()).reports
    assert len(get_monitor_warnings(caught)) == 1 and list(reports) == ["val"]
    with pytest.raises(InputError, match="Found no logits"):
        make_trainer(tmp_path, LabelNoiseMonitor()).fit(UnreadableTrainingStep(), make_loader(DATASET))
