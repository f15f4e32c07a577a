"""`audit_model`: the choice of layer, ids, the calling conventions, and the model's state."""

import copy

import lightning as L
import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler

from cj_lightning import audit, audit_model

ROW_COUNT, WIDTH, CLASS_COUNT = 300, 64, 4


def make_data(seed=0):
    """Inputs, labels of which every seventh is wrong, and the mask of those."""
    true, is_wrong = torch.arange(ROW_COUNT) % CLASS_COUNT, torch.arange(ROW_COUNT) % 7 == 0
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(ROW_COUNT, WIDTH, generator=generator) + 1.5 * (torch.arange(WIDTH) % 4 == true[:, None])
    shifts = torch.randint(1, CLASS_COUNT, (ROW_COUNT,), generator=generator)
    return inputs, (true + is_wrong * shifts) % CLASS_COUNT, is_wrong.numpy()


def make_accurate_network():
    network = nn.Linear(WIDTH, CLASS_COUNT, bias=False)
    network.weight.data = 0.3 * (torch.arange(WIDTH) % 4 == torch.arange(CLASS_COUNT)[:, None])
    return network


@pytest.fixture(scope="module")
def memorizing_model():
    torch.manual_seed(0)
    inputs, labels, _ = make_data()
    layers = nn.Linear(WIDTH, 64), nn.BatchNorm1d(64), nn.ReLU(inplace=True), nn.Dropout(0.01), nn.Linear(64, 4)
    model = nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(80):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    assert (model(inputs).argmax(1) == labels).all()
    return model


def test_memorized_labels_are_judged_from_an_earlier_layer(memorizing_model):
    inputs, labels, is_wrong = make_data()
    report = audit_model(memorizing_model, DataLoader(TensorDataset(inputs, labels), 64, shuffle=True))
    assert f1_score(is_wrong, report.samples["flagged"]) > 0.9
    assert report.noise_rate == pytest.approx(is_wrong.mean(), abs=0.03)
    assert report.layer == report.summary()["layer"] != "output"
    assert f"judged from the layer {report.layer!r}" in repr(report)


def test_held_out_labels_are_judged_as_by_audit():
    inputs, labels, _ = make_data(seed=1)
    inputs[299], network = inputs[0], make_accurate_network()
    report = audit_model(network, DataLoader(TensorDataset(inputs, labels), 64))
    expected = audit(network(inputs), labels)
    assert report.layer == "output" and report.issues["id"].tolist() == expected.issues["id"].tolist()
    assert report.duplicates["duplicate_id"].tolist() == [299]


@pytest.mark.parametrize("has_noise", [True, False])
def test_weak_early_layer_does_not_overrule_an_accurate_output(has_noise):
    """The input barely shows the class. Without wrong labels, the output may have memorized them."""
    true, generator = torch.arange(ROW_COUNT) % CLASS_COUNT, torch.Generator().manual_seed(0)
    inputs = torch.randn(ROW_COUNT, 8, generator=generator) + 0.7 * torch.eye(8)[true]
    labels = make_data()[1] if has_noise else true
    loader = DataLoader(TensorDataset(inputs, labels, 5 * torch.eye(CLASS_COUNT)[true]), 300)
    report = audit_model(nn.Identity(), loader, forward=lambda batch: batch[2], target=1)
    assert report.layer == "output" if has_noise else "may have memorized" in report.withheld_reason


def test_layer_option_overrides_the_choice(memorizing_model):
    loader = DataLoader(TensorDataset(*make_data()[:2]), 300)
    assert audit_model(memorizing_model, loader, layer="output").noise_rate < 0.01
    assert audit_model(memorizing_model, loader, layer="0").layer == "0"
    with pytest.raises(ValueError, match="layer must be"):
        audit_model(memorizing_model, loader, layer="head")


@pytest.mark.parametrize("fails", [False, True])
def test_model_and_generators_are_unchanged(memorizing_model, fails):
    model = copy.deepcopy(memorizing_model).train()
    model[3].eval()
    state, rng_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    inputs, labels, _ = make_data()
    loader = DataLoader(TensorDataset(inputs[:, fails:], labels), 64, shuffle=True)
    if fails:
        with pytest.raises(RuntimeError, match="Pass forward="):
            audit_model(model, loader)
    else:
        audit_model(model, loader, layer="2")
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [module.training for module in model.modules()] == [True, True, True, True, False, True]
    assert not any(module._forward_hooks for module in model.modules())
    assert torch.equal(torch.get_rng_state(), rng_state)


def sort_and_collate(items):
    return torch.utils.data.default_collate(sorted(items, key=lambda item: float(item[0][0])))


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True, "collate_fn": sort_and_collate},
        {"sampler": WeightedRandomSampler(torch.ones(200), 2000, generator=torch.Generator().manual_seed(0))},
    ],
    ids=["sorting collate_fn", "sampler with replacement"],
)
def test_ids_index_the_underlying_dataset(options):
    inputs, labels, is_wrong = make_data()
    dataset = TensorDataset(inputs, labels, torch.arange(ROW_COUNT))
    dataset.classes = list("abcd")
    indexed = Subset(dataset, range(100, 300))
    report = audit_model(make_accurate_network(), DataLoader(indexed, 64, **options), layer="output")
    assert report.samples["id"].tolist() == list(range(100, 300))
    assert report.issues["id"].isin(np.flatnonzero(is_wrong)).mean() > 0.9
    assert report.class_names == list("abcd") and "fingerprint" in report.issues


class ModuleWithoutForward(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.loss = make_accurate_network(), nn.CrossEntropyLoss()


class SequenceClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding.from_pretrained(make_data()[0]), make_accurate_network()

    def forward(self, input_ids=None, attention_mask=None, labels=None):
        hidden = (self.embedding(input_ids) * attention_mask[..., None]).sum(1)
        return {"hidden": hidden, "logits": self.head(hidden)}


@pytest.mark.parametrize("kind", ["no forward", "mapping", "tokens", "compiled", "forward option", "list of batches"])
def test_calling_conventions(kind):
    inputs, labels, is_wrong = make_data()
    model, items, options = make_accurate_network(), TensorDataset(inputs, labels), {}
    if kind == "no forward":
        model = ModuleWithoutForward()
    elif kind == "compiled":
        model = torch.compile(nn.Sequential(nn.Identity(), model), backend="eager")
    elif kind == "mapping":
        items = [{"weight": 1.0, "path": f"{i}.png", "image": inputs[i], "label": labels[i]} for i in range(ROW_COUNT)]
    elif kind == "tokens":
        model, options, mask = SequenceClassifier(), {"layer": "embedding"}, torch.tensor([1, 0])
        items = [
            {"input_ids": torch.tensor([i, 299 - i]), "attention_mask": mask, "labels": labels[i]} for i in range(300)
        ]
    elif kind == "forward option":
        items, options = TensorDataset(labels, -inputs), {"forward": lambda batch: model(-batch[1]), "target": 0}
    loader = DataLoader(items, 64)
    if kind == "list of batches":
        loader, options = list(DataLoader(TensorDataset(inputs, labels, torch.arange(ROW_COUNT)), 64)), {"ids": 2}
    report = audit_model(model, loader, **options)
    assert f1_score(is_wrong, report.samples["flagged"]) > 0.9
    assert ("path" in report.samples) == (kind == "mapping")


@pytest.mark.parametrize(
    ("model", "columns", "message"),
    [
        (nn.Identity(), (torch.randn(20, 3, 5), torch.zeros(20, 5).long()), "For tokens or pixels"),
        (nn.Identity(), (torch.randn(20, 3), torch.ones(20, 3)), "one label per sample"),
        (nn.Identity(), (torch.randn(20, 3), torch.zeros(20).long(), torch.ones(20).long()), "Pass target"),
        (L.LightningModule(), (torch.randn(20, 3), torch.zeros(20).long()), "defines no forward"),
    ],
)
def test_unsupported_input_raises_value_error(model, columns, message):
    with pytest.raises(ValueError, match=message):
        audit_model(model, DataLoader(TensorDataset(*columns), 10))
