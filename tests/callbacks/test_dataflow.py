"""The monitor reports exactly what a step scores against its labels, or advises an option that does."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC

from cj_lightning import LabelNoiseMonitor, LabelNoiseWarning
from tests.callbacks.helpers import CLASS_COUNT, FrozenModel, make_loader, make_trainer
from tests.callbacks.step_cases import (
    IS_TOKEN,
    LABELS,
    LOGITS,
    MASKS,
    PIXEL_LOGITS,
    SAMPLE_COUNT,
    TAGS,
    TOKEN_LOGITS,
    assert_report_equals_audit,
    check_case,
    make_records,
    make_scores,
    make_tuples,
)
from tests.callbacks.test_public_steps import Classifier, make_identity_convolution

IS_TRAIN_NODE = torch.arange(SAMPLE_COUNT) % 3 > 0
NODE_SPLITS = {
    "train": (LOGITS, LABELS.masked_fill(~IS_TRAIN_NODE, -100)),
    "val": (LOGITS, LABELS.masked_fill(IS_TRAIN_NODE, -100)),
}


class Graph:
    """Keeps its fields in a private store, as a PyTorch Geometric graph does."""

    def __init__(self, **fields):
        self._store = SimpleNamespace(**fields)

    def __getattr__(self, name):
        return getattr(self.__dict__["_store"], name)

    def to_dict(self):
        return vars(self._store)


class NodeMasks(FrozenModel):
    expected = NODE_SPLITS

    def make_loaders(self):
        graph = Graph(x=LOGITS, y=LABELS, fit_nodes=IS_TRAIN_NODE, holdout=(~IS_TRAIN_NODE).nonzero()[:, 0])
        return [DataLoader([graph], collate_fn=lambda graphs: graphs[0])] * 2

    def training_step(self, graph, batch_idx):
        return F.nll_loss(self.model(graph.x[graph.fit_nodes]).log_softmax(1), graph.y[graph.fit_nodes])

    def validation_step(self, graph, batch_idx):
        is_correct = self.model(graph.x).argmax(1)[graph.holdout] == graph.y[graph.holdout]
        self.log("accuracy", is_correct.float().mean(), batch_size=1)


class NodesComparedInNumpy(NodeMasks):
    def validation_step(self, graph, batch_idx):
        self.stored = self.model(graph.x)[graph.holdout].numpy(), graph.y[graph.holdout].numpy()


class AllNodeSplitsInOneStep(NodeMasks):
    def make_loaders(self):
        graph = Graph(x=LOGITS, y=LABELS, fit_nodes=IS_TRAIN_NODE, val_mask=~IS_TRAIN_NODE)
        return [DataLoader([graph], collate_fn=lambda graphs: graphs[0])] * 2

    def validation_step(self, graph, batch_idx):
        logits = self.model(graph.x)
        return sum(F.cross_entropy(logits[mask], graph.y[mask]) for mask in (graph.fit_nodes, graph.val_mask))


class SampledNeighbors(FrozenModel):
    expected, writes_files = NODE_SPLITS, True

    def make_loaders(self):
        def sample_subgraph(seeds):
            nodes = torch.cat([torch.stack(seeds), torch.arange(20)])
            return Graph(x=LOGITS[nodes], y=LABELS[nodes], n_id=nodes, batch_size=len(seeds))

        splits = IS_TRAIN_NODE, ~IS_TRAIN_NODE
        return [DataLoader(mask.nonzero()[:, 0], 8, collate_fn=sample_subgraph) for mask in splits]

    def training_step(self, graph, batch_idx):
        return F.cross_entropy(self.model(graph.x)[: graph.batch_size], graph.y[: graph.batch_size])

    def validation_step(self, graph, batch_idx):
        self.stored = self.model(graph.x)


class SeedsSelectedByMask(SampledNeighbors):
    """A node is an ignored neighbor in earlier batches than the one in which it is a seed."""

    def training_step(self, graph, batch_idx):
        is_seed = torch.arange(len(graph.y)) < graph.to_dict().pop("batch_size")
        return F.cross_entropy(self.model(graph.x)[is_seed], graph.y[is_seed])


class AuxiliaryOutputFirst(Classifier):
    class Network(nn.Sequential):
        def forward(self, inputs):
            return self[1](inputs), self[0](inputs)

    def __init__(self):
        super().__init__()
        self.model = self.Network(self.model, nn.Linear(CLASS_COUNT, CLASS_COUNT))

    def step(self, batch):
        side_logits, logits = self.model(batch[0])
        loss = 0.4 * F.cross_entropy(side_logits, batch[1])
        loss += F.cross_entropy(logits, batch[1])
        return loss


class EqualHeads(Classifier):
    advised_options = ("logits",)

    def __init__(self):
        super().__init__()
        self.peer = nn.Linear(CLASS_COUNT, CLASS_COUNT)

    def step(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1]) + F.cross_entropy(self.peer(batch[0]), batch[1])


class EqualHeadsOneValidated(EqualHeads):
    advised_options = ()

    def validation_step(self, batch, batch_idx):
        return Classifier.step(self, batch)


class EqualLabelFields(Classifier):
    dataset = make_tuples(LOGITS, make_records(color=LABELS, size=LABELS % 2))
    advised_options = ("target",)

    def step(self, batch):
        logits, targets = self.model(batch[0]), batch[1]
        return F.cross_entropy(logits, targets["color"]) + F.cross_entropy(logits[:, :2], targets["size"])


class HeadPerColumn(EqualHeads):
    dataset = make_tuples(LOGITS, torch.stack([LABELS, LABELS.flip(0)], 1))

    def step(self, batch):
        heads = enumerate([self.model, self.peer])
        return sum(F.cross_entropy(head(batch[0]), batch[1][:, column]) for column, head in heads)


class LogitsOnlyInsideNetwork(Classifier):
    advised_options = ("logits",)

    class Network(nn.Sequential):
        def forward(self, inputs):
            return self[0](inputs) if self.training else self[0](inputs).argmax(1)

    def __init__(self):
        super().__init__()
        self.model = self.Network(checkpoint_wrapper(nn.Sequential(self.model)))

    def validation_step(self, batch, batch_idx):
        self.log("accuracy", (self.model(batch[0]) == batch[1]).float().mean())


class ValidationWithoutLogits(Classifier):
    expected, advised_options = {"train": Classifier.expected}, ("splits",)

    def validation_step(self, batch, batch_idx):
        return self.model.weight.norm()


class CropsAndMetrics(Classifier):
    def __init__(self):
        super().__init__()
        self.metrics = MetricCollection([MulticlassAUROC(CLASS_COUNT), MulticlassAccuracy(CLASS_COUNT)])

    def validation_step(self, batch, batch_idx):
        crops = torch.stack([0.5 * batch[0], 1.5 * batch[0]], 1)
        self.metrics.update(self.model(crops.flatten(0, 1)).view(16, 2, -1).mean(1).softmax(1), batch[1])


class FlipsAveragedAndStored(Classifier):
    def validation_step(self, batch, batch_idx):
        self.stored = (self.model(1.5 * batch[0]) + self.model(0.5 * batch[0].flip(1)).flip(1)) / 2


class FeaturesBeforeLogits(Classifier):
    class Network(nn.Sequential):
        def forward(self, inputs):
            return inputs.repeat(1, 3), inputs[:, :1], self[0](inputs)

    def __init__(self):
        super().__init__()
        self.model = self.Network(self.model)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.model(batch[0])[2], batch[1])

    def validation_step(self, batch, batch_idx):
        self.stored = self.model(batch[0])


class RepeatedLabels(Classifier):
    def step(self, batch):
        return F.cross_entropy(self.model(torch.cat([batch[0], -batch[0]])), torch.cat([batch[1], batch[1]]))


class SmallLossSelection(Classifier):
    """The rows that a selection by loss leaves out are those with wrong labels, so they must stay."""

    def step(self, batch):
        logits = self.model(batch[0])
        is_kept = logits.argmax(1) == batch[1]
        return F.cross_entropy(logits[is_kept], batch[1][is_kept])


class MaskedRowLosses(FrozenModel):
    dataset, expected = make_tuples(LOGITS, LABELS, IS_TRAIN_NODE.float()), NODE_SPLITS["train"]

    def step(self, batch):
        return (F.cross_entropy(self.model(batch[0]), batch[1], reduction="none") * batch[2]).sum() / batch[2].sum()


class PackedSequences(FrozenModel):
    dataset, expected = make_tuples(TOKEN_LOGITS, TAGS, IS_TOKEN.sum(1)), (TOKEN_LOGITS, TAGS.where(IS_TOKEN, -100))

    def training_step(self, batch, batch_idx):
        logits, tags, lengths = self.model(batch[0]), batch[1], batch[2]
        return sum(F.cross_entropy(logits[row, :length], tags[row, :length]) for row, length in enumerate(lengths))

    def validation_step(self, batch, batch_idx):
        packed = [pack_padded_sequence(each, batch[2], True, False).data for each in (self.model(batch[0]), batch[1])]
        return F.cross_entropy(*packed)


class RenumberedLabels(Classifier):
    dataset, writes_files = make_tuples(LOGITS, 10 * LABELS + 1), True

    def step(self, batch):
        return F.cross_entropy(self.model(batch[0]), (torch.arange(40) // 10)[batch[1]])


class ShiftedByPadding(FrozenModel):
    dataset = make_records(x=TOKEN_LOGITS.roll(-1, 1), labels=TAGS.masked_fill(~IS_TOKEN, -100))
    expected = TOKEN_LOGITS, TAGS.masked_fill(~IS_TOKEN | (torch.arange(6) == 0), -100)

    def step(self, batch):
        logits, labels = self.model(batch["x"]), F.pad(batch["labels"], (0, 1), value=-100)[..., 1:]
        return {"loss": F.cross_entropy(logits.view(-1, CLASS_COUNT), labels.reshape(-1)), "logits": logits}


class ReturnsSelectedRows(MaskedRowLosses):
    def step(self, batch):
        is_kept = batch[2] > 0
        return {"loss": self.model.weight.sum(), "logits": self.model(batch[0])[is_kept], "y": batch[1][is_kept]}


class EncoderMask(FrozenModel):
    dataset, expected = make_records(x=TOKEN_LOGITS, attention_mask=IS_TOKEN, labels=TAGS), (TOKEN_LOGITS, TAGS)

    def step(self, batch):
        return F.cross_entropy(self.model(batch["x"]).transpose(1, 2), batch["labels"])


class FlippedMasks(FrozenModel):
    dataset, expected = make_tuples(PIXEL_LOGITS, MASKS), (PIXEL_LOGITS, MASKS)

    def __init__(self):
        super().__init__()
        self.model = make_identity_convolution()

    def step(self, batch):
        return F.cross_entropy(self.model(batch[0].flip(-1).rot90(1, (2, 3))), batch[1].flip(-1).rot90(1, (1, 2)))


class UnknownAttributes(FrozenModel):
    SCORES, TARGETS = make_scores(SAMPLE_COUNT, CLASS_COUNT, class_count=2)
    SCORES, TARGETS = SCORES[..., 1] - SCORES[..., 0], TARGETS.float().masked_fill(~IS_TOKEN[:, 2:], torch.nan)
    dataset, expected = make_tuples(SCORES, TARGETS), (SCORES, TARGETS.nan_to_num(-100))

    def training_step(self, batch, batch_idx):
        is_known = batch[1] == batch[1]
        return F.binary_cross_entropy_with_logits(self.model(batch[0])[is_known], batch[1][is_known])

    def validation_step(self, batch, batch_idx):
        return F.binary_cross_entropy(self.model(batch[0]).sigmoid(), batch[1].nan_to_num(), ~batch[1].isnan() * 1.0)


class HandwrittenMaskedLoss(UnknownAttributes):
    dataset = make_tuples(UnknownAttributes.SCORES, UnknownAttributes.TARGETS.nan_to_num(-1))

    def training_step(self, batch, batch_idx):
        logits, labels = self.model(batch[0]), batch[1]
        return (-(labels * F.logsigmoid(logits) + (1 - labels) * F.logsigmoid(-logits)) * (labels >= 0)).sum()

    def validation_step(self, batch, batch_idx):
        losses = F.binary_cross_entropy_with_logits(self.model(batch[0]), batch[1].clamp(min=0), reduction="none")
        return (3 * losses * (batch[1] == 1) + losses * (batch[1] == 0)).mean()


class UndeclaredMask(EncoderMask):
    dataset = make_records(x=TOKEN_LOGITS, is_padding=~IS_TOKEN.flip(1), labels=TAGS * IS_TOKEN.flip(1))
    expected, advised_options = (TOKEN_LOGITS, TAGS.where(IS_TOKEN.flip(1), -100)), ("mask",)


class ForwardInOtherHook(Classifier):
    def on_validation_batch_start(self, batch, batch_idx):
        F.cross_entropy(self.model(-batch[0]), batch[1])


class RepeatedClassNames(Classifier):
    classes, writes_files = ("crane", "crane", "cat", "dog"), True


MODELS = [
    NodeMasks, NodesComparedInNumpy, AllNodeSplitsInOneStep, SampledNeighbors, SeedsSelectedByMask,
    AuxiliaryOutputFirst, EqualHeads, EqualHeadsOneValidated, EqualLabelFields, HeadPerColumn, LogitsOnlyInsideNetwork,
    ValidationWithoutLogits, CropsAndMetrics, FlipsAveragedAndStored, FeaturesBeforeLogits, RepeatedLabels,
    SmallLossSelection, MaskedRowLosses, PackedSequences, RenumberedLabels, ShiftedByPadding, ReturnsSelectedRows,
    EncoderMask, FlippedMasks, UnknownAttributes, HandwrittenMaskedLoss, UndeclaredMask, ForwardInOtherHook,
    RepeatedClassNames,
]  # fmt: skip


@pytest.mark.parametrize("model_type", MODELS)
def test_step_is_audited_as_scored(model_type, tmp_path):
    check_case(model_type, tmp_path)


def test_module_without_logits_advises_another(tmp_path):
    class Model(Classifier):
        advised_options = ("logits",)

        def __init__(self):
            super().__init__()
            self.unused = nn.Linear(CLASS_COUNT, CLASS_COUNT)

    check_case(Model, tmp_path, logits="unused")


def test_rule_for_segmentation_raises_on_first_batch(tmp_path):
    with pytest.raises(ValueError, match="rule='both' flags rows"):
        validate(FlippedMasks(), tmp_path, LabelNoiseMonitor(rule="both"))


def validate(model, root, *monitors):
    trainer = make_trainer(root, *monitors)
    return trainer.validate(model, make_loader(model.dataset, 16), verbose=False)


@pytest.mark.parametrize("name", ["model.0", "model._checkpoint_wrapped_module.0", "model.0[0]"])
def test_module_name_ignores_wrappers(name, tmp_path):
    model, monitor = Classifier(), LabelNoiseMonitor(logits=name)
    model.model = checkpoint_wrapper(nn.DataParallel(nn.Sequential(model.model, nn.Tanh())))
    validate(model, tmp_path, monitor)
    assert_report_equals_audit(monitor.reports["val"], LOGITS, LABELS)


@pytest.mark.parametrize("weight", [torch.eye(32, CLASS_COUNT).flip(0), torch.eye(CLASS_COUNT)[[1, 2, 0, 3]]])
def test_embeddings_are_withheld(weight, tmp_path):
    class Encoder(Classifier):
        def step(self, batch):
            self.stored = self.model(batch[0])

    model, monitor = Encoder(), LabelNoiseMonitor()
    model.model.weight.data = weight
    with pytest.warns(LabelNoiseWarning, match="an embedding, not logits"):
        validate(model, tmp_path, monitor)
    assert not monitor.reports


@pytest.mark.parametrize(
    "encode",
    [
        lambda model, tokens: model.encoder(tokens),
        lambda model, tokens: model.encoder.forward(tokens),
        lambda model, tokens: model.encoder.layers[0](tokens),
        lambda model, tokens: model.unregistered[0](tokens),
        lambda model, tokens: model.encoder.layers[0].self_attn(tokens, tokens, tokens, need_weights=False)[0],
    ],
)
def test_transformers_keep_their_fast_path(encode, tmp_path, monkeypatch):
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
            self.unregistered = [copy.deepcopy(self.encoder).eval()]

        def step(self, batch):
            return F.cross_entropy(self.model(batch[0]) + 0 * encode(self, batch[0][:, None]).mean(1), batch[1])

    calls = []
    for name in ("_transformer_encoder_layer_fwd", "_native_multi_head_attention"):
        kernel = getattr(torch, name)
        monkeypatch.setattr(torch, name, lambda *args, kernel=kernel: calls.append(kernel) or kernel(*args))
    monitors = LabelNoiseMonitor(name="first"), LabelNoiseMonitor(name="second")
    validate(Model(), tmp_path, *monitors)
    assert len(calls) == 3
    assert_report_equals_audit(monitors[1].reports["val"], LOGITS, LABELS)


def test_model_is_left_as_it_was_and_can_be_copied_in_a_step(tmp_path):
    class CopiesItself(Classifier):
        def step(self, batch):
            for duplicate in (copy.deepcopy(self.model), pickle.loads(pickle.dumps(self.model))):
                duplicate.weight.data.zero_()
                assert not duplicate(batch[0]).any()
            return super().step(batch)

    model, monitor = CopiesItself(), LabelNoiseMonitor()
    trainer = make_trainer(tmp_path, monitor, LabelNoiseMonitor(name="second"))
    attributes = set(vars(model.model))
    trainer.validate(model, make_loader(model.dataset, 16), verbose=False)
    assert set(vars(model.model)) == attributes and not {"forward", "log"} & set(vars(model))
    assert "validation_step" not in vars(trainer.strategy)
    assert_report_equals_audit(monitor.reports["val"], LOGITS, LABELS)


def test_compiled_function_in_step_keeps_its_graph(tmp_path):
    def list_graphs(*monitors):
        torch._dynamo.reset()
        graphs, model = [], Classifier()
        model.step = torch.compile(model.step, backend=lambda x, _: graphs.append(x) or x.forward, fullgraph=True)
        validate(model, tmp_path, *monitors)
        return [[node.target for node in each.graph.nodes if node.op == "call_function"] for each in graphs]

    monitor = LabelNoiseMonitor()
    assert list_graphs(monitor) == list_graphs()
    assert_report_equals_audit(monitor.reports["val"], LOGITS, LABELS)
