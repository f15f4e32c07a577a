"""Twenty kinds of step that occur in public LightningModules, each written anew at the smallest size.

A class's docstring names its kind. Its `expected` logits and labels must be what the monitor reports: with no option,
unless `advised_options` lists those that the monitor's refusal advises.
"""

from typing import ClassVar

import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.nn import functional as F
from torchmetrics import MeanAbsoluteError
from torchmetrics.classification import MulticlassAccuracy
from torchmetrics.functional import accuracy

from tests.callbacks.helpers import CLASS_COUNT, FrozenModel, make_identity_layer, make_loader
from tests.callbacks.step_cases import (
    IS_TOKEN,
    LABELS,
    LOGITS,
    MASKS,
    PIXEL_LOGITS,
    SAMPLE_COUNT,
    TAGS,
    TOKEN_LOGITS,
    check_case,
    make_records,
    make_scores,
    make_tuples,
)

PARITIES = torch.arange(SAMPLE_COUNT) % 2


class Classifier(FrozenModel):
    dataset, expected = make_tuples(LOGITS, LABELS), (LOGITS, LABELS)


def make_identity_convolution(channel_count=CLASS_COUNT):
    layer = nn.Conv2d(channel_count, channel_count, 1, bias=False)
    nn.init.dirac_(layer.weight)
    return layer


class DomainAdversarial(Classifier):
    """A class head and a down-weighted domain head behind a gradient reversal, each with labels and an accuracy."""

    dataset = make_tuples(LOGITS, LABELS, PARITIES)

    def __init__(self):
        super().__init__()
        self.class_head, self.domain_head = make_identity_layer(), nn.Linear(CLASS_COUNT, 2)
        self.class_accuracy, self.domain_accuracy = MulticlassAccuracy(CLASS_COUNT), MulticlassAccuracy(2)

    def step(self, batch):
        inputs, labels, domains = batch
        features = self.model(inputs)
        logits, domain_logits = self.class_head(features), self.domain_head(2 * features.detach() - features)
        self.class_accuracy(logits.argmax(1), labels), self.domain_accuracy(domain_logits.argmax(1), domains)
        return F.cross_entropy(logits, labels) + 0.3 * F.cross_entropy(domain_logits, domains)


class SourceAndTargetDomain(Classifier):
    """Each training batch pairs a labeled source batch with a target batch whose labels are unused."""

    def __init__(self):
        super().__init__()
        self.head, self.discriminator = make_identity_layer(), nn.Linear(CLASS_COUNT, 2)

    def make_loaders(self):
        source, target = make_loader(self.dataset, 16), make_loader(make_tuples(*make_scores(48, seed=1)), 16)
        return CombinedLoader([source, target]), source

    def training_step(self, batch, batch_idx):
        (source, labels), (target, _) = batch
        features = [self.model(source), self.model(target)]
        losses = [F.cross_entropy(self.discriminator(x), torch.full((16,), index)) for index, x in enumerate(features)]
        return F.cross_entropy(self.head(features[0]), labels) + 0.1 * sum(losses)

    def validation_step(self, batch, batch_idx):
        return F.cross_entropy(self.head(self.model(batch[0])), batch[1])


class ClassAndBox(Classifier):
    """Localization: one module returns logits and a box, and the box has as many coordinates as there are classes."""

    dataset = make_tuples(LOGITS, LABELS, LOGITS.flip(0).sigmoid())

    class Network(nn.Sequential):
        def forward(self, inputs):
            return self[0](inputs), self[1](inputs).sigmoid()

    def __init__(self):
        super().__init__()
        self.model = self.Network(self.model, nn.Linear(CLASS_COUNT, 4))
        self.accuracy, self.box_error = MulticlassAccuracy(CLASS_COUNT), MeanAbsoluteError()

    def step(self, batch):
        logits, boxes = self.model(batch[0])
        self.accuracy(logits, batch[1]), self.box_error(boxes, batch[2])
        return F.cross_entropy(logits, batch[1]) + F.mse_loss(boxes, batch[2])


class OnlineProbe(Classifier):
    """Self-supervised training on (index, views, label), with a linear probe on each view's detached features."""

    dataset = make_tuples(range(SAMPLE_COUNT), make_tuples(LOGITS, LOGITS.flip(1)), LABELS)

    def __init__(self):
        super().__init__()
        self.probe, self.projector = make_identity_layer(), nn.Linear(CLASS_COUNT, 16)

    def forward(self, inputs):
        features = self.model(inputs)
        return {"logits": self.probe(features.detach()), "z": self.projector(features)}

    def step(self, batch):
        _, views, labels = batch
        outputs = [self(view) for view in views]
        correlation = outputs[0]["z"].T @ outputs[1]["z"] / len(labels)
        probe_loss = sum(F.cross_entropy(each["logits"], labels, ignore_index=-1) for each in outputs) / 2
        return (correlation - torch.eye(16)).square().sum() + probe_loss


class FocalLossBuiltInStep(Classifier):
    """A handwritten focal loss in a module that each step creates, on one of several outputs of `self.forward`."""

    dataset = make_records(image=LOGITS, label=LABELS)

    class FocalLoss(nn.Module):
        def forward(self, logits, labels):
            log_probability = logits.log_softmax(1).gather(1, labels.view(-1, 1))
            return (-0.35 * (1 - log_probability.exp()) ** 2 * log_probability).mean()

    def forward(self, batch):
        return self.model(batch["image"]), batch["image"].tanh(), None

    def step(self, batch):
        return self.FocalLoss()(self.forward(batch)[0], batch["label"])


class SemiSupervisedSegmentation(FrozenModel):
    """Dice on labeled batches, pseudo-labels on all batches, and overlapping weighted windows in validation."""

    dataset = make_records(image=PIXEL_LOGITS, label=MASKS[:, None].float())
    expected: ClassVar = {"train": (PIXEL_LOGITS[:32], MASKS[:32]), "val": (PIXEL_LOGITS, MASKS)}

    def __init__(self):
        super().__init__()
        self.model = make_identity_convolution()

    def make_loaders(self):
        return make_loader(self.dataset[:32] + make_records(image=PIXEL_LOGITS[32:]), 16), make_loader(self.dataset, 16)

    def compute_dice_loss(self, logits, labels):
        probs, one_hot = logits.softmax(1), torch.zeros_like(logits).scatter_(1, labels.long(), 1)
        return (1 - 2 * (probs * one_hot).sum((2, 3)) / (probs.sum((2, 3)) + one_hot.sum((2, 3)))).mean()

    def training_step(self, batch, batch_idx):
        logits = self.model(batch["image"])
        loss = self.compute_dice_loss(logits, batch["label"]) if "label" in batch else 0
        confidence, pseudo_labels = logits.softmax(1).max(1)
        is_confident = confidence.mean((1, 2)) > 0.9
        return loss + F.cross_entropy(self.model(batch["image"][is_confident] / 2), pseudo_labels[is_confident])

    def validation_step(self, batch, batch_idx):
        total, weights = torch.zeros_like(batch["image"]), torch.zeros(8, 1)
        for rows in (slice(0, 4), slice(2, 6), slice(4, 8)):
            total[:, :, rows] += 0.5 * self.model(batch["image"][:, :, rows])
            weights[rows] += 0.5
        self.log("loss", self.compute_dice_loss(total / weights, batch["label"]))


class AdversarialTraining(Classifier):
    """An attack inside the step, manual optimization, and validation on clean and attacked inputs."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    @torch.enable_grad()
    def attack(self, inputs, labels):
        inputs = inputs.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(self.model(inputs), labels.clone()), inputs)
        return (inputs + gradient.sign()).detach()

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.step((self.attack(*batch), batch[1])))
        self.optimizers().step()

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.step(batch) + self.step((self.attack(*batch), batch[1])))


class SeveralTeachers(Classifier):
    """Distillation from the mean of several teachers, which run before the student."""

    def __init__(self):
        super().__init__()
        self.teachers = nn.ModuleList(nn.Linear(CLASS_COUNT, CLASS_COUNT) for _ in range(2))

    def step(self, batch):
        with torch.no_grad():
            soft_labels = (torch.stack([teacher(batch[0]) for teacher in self.teachers]).mean(0) / 2).softmax(1)
        logits = self.model(batch[0])
        divergence = F.kl_div((logits / 2).log_softmax(1), soft_labels, reduction="batchmean")
        return F.cross_entropy(logits, batch[1]) + 0.04 * divergence


class CenterLoss(Classifier):
    """A center loss masks a (samples, classes) matrix of distances with the labels, next to the cross-entropy."""

    class Centers(nn.Linear):
        def forward(self, features, labels):
            is_own_center = labels[:, None].expand(-1, CLASS_COUNT).eq(torch.arange(CLASS_COUNT))
            return (torch.cdist(features, self.weight).square() * is_own_center.float()).sum() / len(labels)

    def __init__(self):
        super().__init__()
        self.head, self.centers = make_identity_layer(), self.Centers(CLASS_COUNT, CLASS_COUNT)

    def step(self, batch):
        features = self.model(batch[0])
        logits = self.head(features)
        return 0.001 * self.centers(features, batch[1]) + F.cross_entropy(logits, batch[1], label_smoothing=0.1)


class MarginOnStridedLabels(Classifier):
    """Additive-margin softmax on graphs whose nodes all carry the graph's label, counted from 1."""

    dataset = make_records(x=LOGITS[:, None].expand(-1, 3, -1), y=(LABELS + 1)[:, None].expand(-1, 3))

    class MarginHead(nn.Module):
        def forward(self, features, weight, labels):
            similarities = F.linear(features, weight)
            return similarities - torch.zeros_like(similarities).scatter_(1, labels[:, None], 0.35)

    def __init__(self):
        super().__init__()
        self.head = self.MarginHead()

    def make_loaders(self):
        def concatenate_graphs(graphs):
            return {key: torch.cat([graph[key] for graph in graphs]) for key in graphs[0]}

        return [make_loader(self.dataset, 16, collate_fn=concatenate_graphs)] * 2

    def step(self, batch):
        features, labels = self.model(batch["x"]).unflatten(0, (-1, 3)).mean(1), batch["y"][0::3] - 1
        logits = self.head(features, self.model.weight, labels)
        return {"loss": F.cross_entropy(logits, labels), "preds": logits.detach().softmax(1), "y": labels}


class CharacterSlots(FrozenModel):
    """License plates: a character per slot, a down-weighted layout class, and an accuracy over only some slots."""

    dataset = make_records(image=TOKEN_LOGITS, slots=TAGS, layout=PARITIES)
    expected = TOKEN_LOGITS, TAGS.masked_fill(TAGS == 0, -100)

    class Network(nn.Sequential):
        def forward(self, inputs):
            return {"slot_logits": self[0](inputs), "layout_logits": self[1](inputs.mean(1))}

    def __init__(self):
        super().__init__()
        self.model = self.Network(self.model, nn.Linear(CLASS_COUNT, 2))
        self.slot_criterion = nn.CrossEntropyLoss(ignore_index=0, label_smoothing=0.05)

    def step(self, batch):
        outputs, slots = self.model(batch["image"]), batch["slots"]
        loss = self.slot_criterion(outputs["slot_logits"].reshape(-1, CLASS_COUNT), slots.reshape(-1))
        loss = loss + 0.2 * F.cross_entropy(outputs["layout_logits"], batch["layout"])
        self.log("accuracy", (outputs["slot_logits"].argmax(-1)[slots > 1] == slots[slots > 1]).float().mean())
        return loss


class MaskedLanguageModel(FrozenModel):
    """Masked tokens, with a sentence-order loss on one element of the same logits."""

    expected = TOKEN_LOGITS, TAGS.masked_fill(~IS_TOKEN.flip(1), -100)
    dataset = make_records(input_ids=TOKEN_LOGITS, labels=expected[1], swap=PARITIES.float())

    def step(self, batch):
        logits = self.model(batch["input_ids"]).permute(0, 2, 1)
        order_loss = F.binary_cross_entropy(logits[:, 0, 0].sigmoid(), batch["swap"])
        return order_loss + F.cross_entropy(logits, batch["labels"])


class UpsampledSegmentation(FrozenModel):
    """The network takes the masks, computes its own loss, and returns logits at half their resolution."""

    expected = (
        F.interpolate(PIXEL_LOGITS, scale_factor=2, mode="bilinear"),
        MASKS.repeat_interleave(2, 1).repeat(1, 1, 2),
    )
    dataset = make_records(pixel_values=PIXEL_LOGITS, labels=expected[1])

    class Network(nn.Sequential):
        def forward(self, pixel_values, labels):
            logits = self[0](pixel_values)
            upsampled = F.interpolate(logits, labels.shape[-2:], mode="bilinear")
            return nn.CrossEntropyLoss(ignore_index=255)(upsampled, labels), logits

    def __init__(self):
        super().__init__()
        self.model = self.Network(make_identity_convolution())

    def step(self, batch):
        loss, logits = self.model(**batch)
        F.interpolate(logits, batch["labels"].shape[-2:], mode="bilinear").argmax(1).numpy()
        return {"loss": loss}


class BinaryDice(FrozenModel):
    """One channel, a Dice loss on flattened images, and counts of true positives as the step's output."""

    expected = PIXEL_LOGITS[:, :1] - 2.5, (MASKS == 0).float()[:, None]
    dataset = make_records(image=expected[0], mask=expected[1])

    def __init__(self):
        super().__init__()
        self.model = make_identity_convolution(1)

    def step(self, batch):
        logits, masks = self.model(batch["image"]), batch["mask"]
        probs, flat_masks = F.logsigmoid(logits).exp().view(16, 1, -1), masks.view(16, 1, -1)
        loss = 1 - 2 * (probs * flat_masks).sum() / (probs + flat_masks).sum()
        return {"loss": loss, "tp": ((logits.sigmoid() > 0.5).float().long() * masks.long()).sum((2, 3))}


class ConditionalRandomField(FrozenModel):
    """A tagger that returns its CRF's loss in training, and lists of decoded tags in validation."""

    dataset = make_records(x=TOKEN_LOGITS, input_ids=IS_TOKEN * (TAGS + 1), labels=TAGS * IS_TOKEN)
    expected = TOKEN_LOGITS, TAGS.masked_fill(~IS_TOKEN, -100)

    class Field(nn.Module):
        def forward(self, emissions, tags, mask):
            emissions, tags, mask = (each.transpose(0, 1) for each in (emissions, tags, mask))
            score = sum(emissions[i, torch.arange(16), tags[i]] * mask[i] for i in range(len(tags)))
            return (score - (emissions.logsumexp(2) * mask).sum(0)).mean()

    def __init__(self):
        super().__init__()
        self.crf = self.Field()

    def forward(self, batch):
        emissions, mask = self.model(batch["x"]), batch["input_ids"] != 0
        return -self.crf(emissions, batch["labels"], mask) if self.training else emissions.argmax(2).tolist()

    def step(self, batch):
        output = self(batch)
        return output if self.training else None


class LabelsInLastColumn(Classifier):
    """The batch is one matrix of points, whose last column holds labels from -1."""

    dataset = torch.cat([LOGITS, LABELS[:, None] - 1], 1)

    def step(self, batch):
        return F.cross_entropy(self.model(batch[:, :-1]), (batch[:, -1] + 1).to(torch.long))


class TimeMajorTagger(FrozenModel):
    """Logits of shape (time, batch, class), as many time steps as samples, and a metric on transposed predictions."""

    dataset, expected = make_tuples(TOKEN_LOGITS, TAGS), (TOKEN_LOGITS, TAGS)

    def make_loaders(self):
        return [make_loader(self.dataset, 6)] * 2

    def forward(self, inputs):
        return self.model(inputs.transpose(0, 1)), self.model.weight.norm()

    def step(self, batch):
        logits, penalty = self(batch[0])
        self.log("accuracy", accuracy(logits.argmax(-1).transpose(0, 1), batch[1], "multiclass", num_classes=4))
        return F.cross_entropy(logits.transpose(0, 1).reshape(-1, CLASS_COUNT), batch[1].reshape(-1)) + 0.1 * penalty


class SharpnessAwareMinimization(Classifier):
    """Two forward and backward passes per step, the second with perturbed weights."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(loss := self.step(batch))
        self.model.weight.data.neg_()
        self.manual_backward(self.step(batch))
        self.model.weight.data.neg_()
        self.optimizers().step()
        return loss


class TeacherForcing(FrozenModel):
    """A translation model that receives its target without the last token, and is scored on it without the first."""

    dataset = make_tuples(TOKEN_LOGITS, TAGS * IS_TOKEN, ~IS_TOKEN.flip(0), ~IS_TOKEN)
    expected = TOKEN_LOGITS, TAGS.masked_fill(~IS_TOKEN | (TAGS == 0) | (torch.arange(6) == 0), -100)

    class Translator(nn.Sequential):
        def forward(self, source, target, source_padding, target_padding):
            return self[0](source[:, 1:] + 0 * self[1](target) * target_padding[..., None])

    def __init__(self):
        super().__init__()
        self.model = self.Translator(self.model, nn.Embedding(CLASS_COUNT, CLASS_COUNT))

    def step(self, batch):
        source, target, source_padding, target_padding = batch
        logits = self.model(source, target[:, :-1], source_padding, target_padding[:, :-1])
        return F.cross_entropy(logits.flatten(0, 1), target[:, 1:].flatten(), ignore_index=0)


class OrdinalRegression(FrozenModel):
    """Conditional ordinal regression: K - 1 logits, each for exceeding a rank that the sample has reached."""

    THRESHOLD_LOGITS = LOGITS[:, 1:].flip(1).logcumsumexp(1).flip(1) - LOGITS[:, :-1]
    STEPS = (LABELS[:, None] - torch.arange(3)).clamp(max=1)
    dataset, expected = make_tuples(THRESHOLD_LOGITS, LABELS), (THRESHOLD_LOGITS, STEPS.masked_fill(STEPS < 0, -100))
    advised_options = ("ignore_index", "logits", "target", "task")

    def __init__(self):
        super().__init__()
        self.model, self.error = nn.Linear(3, 3, bias=False), MeanAbsoluteError()
        nn.init.eye_(self.model.weight)

    def step(self, batch):
        logits, labels, loss = self.model(batch[0]), batch[1], 0
        for rank in range(3):
            scores, exceeds = logits[labels >= rank, rank], (labels[labels >= rank] > rank).long()
            loss = loss - (F.logsigmoid(scores) * exceeds + (F.logsigmoid(scores) - scores) * (1 - exceeds)).sum()
        self.error((logits.sigmoid().cumprod(1) > 0.5).sum(1), labels)
        return loss


MODELS = [
    DomainAdversarial, SourceAndTargetDomain, ClassAndBox, OnlineProbe, FocalLossBuiltInStep,
    SemiSupervisedSegmentation, AdversarialTraining, SeveralTeachers, CenterLoss, MarginOnStridedLabels, CharacterSlots,
    MaskedLanguageModel, UpsampledSegmentation, BinaryDice, ConditionalRandomField, LabelsInLastColumn, TimeMajorTagger,
    SharpnessAwareMinimization, TeacherForcing, OrdinalRegression,
]  # fmt: skip


@pytest.mark.parametrize("model_type", MODELS)
def test_public_step_is_audited(model_type, tmp_path):
    check_case(model_type, tmp_path)
