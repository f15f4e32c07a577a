"""Weights, random streams, logged metrics and the user's loaders are the same with and without the monitor."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningDataModule, seed_everything
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
    default_collate,
)

from cj_lightning import LabelNoiseMonitor
from tests.callbacks.helpers import DATASET, FrozenModel, TrainableModel, make_loader, make_trainer


class AugmentedDataset(Dataset):
    """Draws from every global generator, from its own, and from a call counter."""

    def __init__(self):
        self.generator, self.call_count = np.random.default_rng(0), 0

    def __len__(self):
        return 96

    def __getitem__(self, index):
        self.call_count += 1
        logits, label = DATASET[index]
        noise = random.random() + np.random.rand() + self.generator.random() + self.call_count % 3
        return logits + 0.01 * noise * torch.randn_like(logits), label


class NoisyCollator:
    def __init__(self, is_sorting):
        self.is_sorting, self.scale, self.call_count = is_sorting, 0.1, 0

    def __call__(self, samples):
        self.call_count += 1
        if self.is_sorting:
            samples.sort(key=lambda sample: sample[0][0])
        logits, labels = default_collate(samples)
        return logits + self.scale / self.call_count * torch.randn_like(logits), labels


def make_random_loader(generator):
    dataset = generator.choice([AugmentedDataset(), Subset(AugmentedDataset(), generator.sample(range(96), 70))])
    options = generator.choice(
        [
            {"batch_size": 16},
            {"batch_size": 16, "shuffle": True, "drop_last": True},
            {"batch_size": 16, "shuffle": True, "generator": torch.Generator().manual_seed(1)},
            {"batch_size": 16, "sampler": WeightedRandomSampler(torch.ones(len(dataset)), 80)},
            {"batch_sampler": BatchSampler(RandomSampler(dataset), 24, False)},
            {"batch_size": None, "sampler": BatchSampler(RandomSampler(DATASET), 64, False)},
        ]
    )
    if options.get("batch_size", 1) is None:
        dataset = DATASET
    else:
        options["collate_fn"] = generator.choice([None, NoisyCollator(False), NoisyCollator(True)])
    if generator.random() < 0.3:
        options |= {"num_workers": 1, "multiprocessing_context": "fork", "persistent_workers": generator.random() < 0.7}
    return DataLoader(dataset, **options)


def describe_loader(loader):
    attributes = {name: type(value) for name, value in vars(loader).items() if name != "_iterator"}
    return type(loader), attributes, copy.copy(getattr(loader.collate_fn, "__dict__", None))


def run_random_configuration(seed, root, *callbacks):
    seed_everything(seed, workers=seed % 2 == 0, verbose=False)
    generator, observed = random.Random(seed), []
    train, val = make_random_loader(generator), make_random_loader(generator)
    if generator.random() < 0.5 and not getattr(train.collate_fn, "is_sorting", False):
        next(iter(train))

    class Model(TrainableModel):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.step(batch))

        def on_train_epoch_end(self):
            assert self.trainer.train_dataloader is train and self.trainer.val_dataloaders is val
            observed.append([describe_loader(train), describe_loader(val), self.trainer.callback_metrics["val_loss"]])
            if isinstance(train.collate_fn, NoisyCollator):
                train.collate_fn.scale = 0.3
            if isinstance(val.collate_fn, NoisyCollator):
                val.collate_fn = default_collate

    options = {
        "limit_train_batches": generator.choice([1.0, 3]),
        "num_sanity_val_steps": generator.choice([0, 2]),
        "val_check_interval": generator.choice([1.0, 2]),
        "reload_dataloaders_every_n_epochs": generator.choice([0, 1]),
    }
    trainer, model = make_trainer(root, *callbacks, **options), Model()
    trainer.fit(model, train, val)
    trainer.validate(model, val, verbose=False)
    states = [torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()]
    weights = [value.tolist() for value in model.state_dict().values()]
    return weights, states, observed, describe_loader(train), describe_loader(val), next(iter(train))[0].tolist()


@pytest.mark.parametrize("seed", range(6))
def test_random_loader_configurations(seed, tmp_path, monkeypatch):
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")  # restores what `seed_everything` sets
    monitor = LabelNoiseMonitor()
    assert run_random_configuration(seed, tmp_path, monitor) == run_random_configuration(seed, tmp_path)
    for split in ("train", "val"):
        samples = monitor.reports[split].samples
        assert samples["given_label"].tolist() == DATASET.tensors[1][samples["id"].tolist()].tolist()


def test_combined_loader_and_predict_after_fit(tmp_path):
    loader, model = make_loader(DATASET), FrozenModel()
    combined, trainer = (
        CombinedLoader([loader], "sequential"),
        make_trainer(tmp_path, LabelNoiseMonitor(), max_epochs=1),
    )
    model.predict_step = lambda batch, batch_idx: batch[0]
    trainer.fit(model, loader, combined)
    assert type(combined) is CombinedLoader and combined.flattened == combined.iterables == [loader]
    assert torch.equal(torch.cat(trainer.predict(model, trainer.val_dataloaders)), DATASET.tensors[0])


class PicklingDataModule(LightningDataModule):
    """Its bound collate function pickles the Trainer, as starting a worker without `fork` does."""

    def collate(self, samples):
        self.pickled_size = len(pickle.dumps(self.collate))
        return default_collate(samples)

    def train_dataloader(self):
        return make_loader(DATASET, 128, collate_fn=self.collate)


def test_trainer_stays_picklable(tmp_path):
    datamodule, monitor = PicklingDataModule(), LabelNoiseMonitor()
    make_trainer(tmp_path, monitor).fit(FrozenModel(), datamodule=datamodule)
    assert datamodule.pickled_size and monitor.reports["train"].num_samples == 203
